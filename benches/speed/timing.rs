//! Clocks, polling and percentiles.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// The timeout for any single wait. No step of a successful run takes this long.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(600);

/// Unix time in seconds, comparable with the timestamps of the worker's log and of the database.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

pub async fn sleep_until(time: f64) {
    if let Ok(remaining) = Duration::try_from_secs_f64(time - now()) {
        tokio::time::sleep(remaining).await;
    }
}

/// Returns the duration of `operation` in seconds.
pub async fn measure_seconds(operation: impl Future<Output = ()>) -> f64 {
    let started_at = Instant::now();
    operation.await;
    started_at.elapsed().as_secs_f64()
}

/// Polls `condition` every 10 ms and returns the Unix time at which it was first true. Panics after `STEP_TIMEOUT`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) -> f64 {
    let started_at = Instant::now();
    while !condition().await {
        assert!(started_at.elapsed() < STEP_TIMEOUT, "timed out after {STEP_TIMEOUT:?} waiting for {description}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    now()
}

/// The nearest-rank percentile for a `quantile` from 0 to 1.
pub fn compute_percentile(values: &[f64], quantile: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((quantile * sorted.len() as f64).ceil() as usize).saturating_sub(1)]
}

pub fn compute_median(values: &[f64]) -> f64 {
    compute_percentile(values, 0.5)
}
