//! Polling and timeout helpers, for conditions that must become true within [`TIMEOUT`].

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Only a failing test waits this long, so it allows for a heavily loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Repeats `attempt` until it returns `Ok`. Panics with its last error after [`TIMEOUT`].
async fn retry_until_ok<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => assert!(started.elapsed() < TIMEOUT, "timed out: {error}"),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub async fn wait_for_value<T>(description: &str, mut read: impl AsyncFnMut() -> Option<T>) -> T {
    retry_until_ok(async || read().await.ok_or_else(|| format!("waiting for {description}"))).await
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await;
}

pub async fn wait_until_equal<T, U>(description: &str, mut read: impl AsyncFnMut() -> T, expected: U)
where
    T: PartialEq<U> + Debug,
    U: Debug,
{
    retry_until_ok(async || match read().await {
        actual if actual == expected => Ok(()),
        actual => Err(format!("{description} is {actual:?}, expected {expected:?}")),
    })
    .await;
}

/// Awaits `future`, and panics after [`TIMEOUT`] so that a hang fails the test.
pub async fn with_timeout<T>(description: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("timed out: waiting for {description}"))
}
