//! Retries with backoff, rate-limits the log, and records which operations keep failing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::domain::timer::compute_backoff;
use crate::{Error, Fault, Result};

const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// A failure may change its cause, as when a connection is reset and the next times out. That shows in the log within this time.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// An operation counts as failing once its consecutive failures span this time.
const MIN_FAILURE_DURATION: Duration = Duration::from_secs(3);
/// An operation that is not attempted again, because it has no more work, stops counting after this time.
/// It exceeds the statement timeout plus `MAX_BACKOFF`.
const FAILURE_TTL: Duration = Duration::from_secs(30);

/// The operations of one pipeline that are failing, by `Retry::id`. While one keeps failing, releasing is stopped.
#[derive(Clone, Default)]
pub struct FailureRegistry(Arc<Mutex<BTreeMap<u64, Failure>>>);

struct Failure {
    first_at: Instant,
    last_at: Instant,
    message: String,
}

pub struct Retry {
    id: u64,
    operation: &'static str,
    failure_count: u32,
    logged_at: Option<Instant>,
    failures: FailureRegistry,
}

impl Retry {
    /// For an operation whose failure does not stop releasing.
    pub fn new(operation: &'static str) -> Self {
        Self::with_registry(&FailureRegistry::default(), operation)
    }

    pub fn with_registry(failures: &FailureRegistry, operation: &'static str) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            operation,
            failure_count: 0,
            logged_at: None,
            failures: failures.clone(),
        }
    }

    /// Records `error`, and waits for the backoff.
    pub async fn back_off(&mut self, error: &Error) {
        let is_expected_contention = error.fault() == Fault::Contention && self.failure_count < 3;
        if !is_expected_contention && self.logged_at.is_none_or(|logged_at| logged_at.elapsed() > LOG_INTERVAL) {
            tracing::warn!(error = error.to_string(), "{} failed, and will be tried again", self.operation);
            self.logged_at = Some(Instant::now());
        }
        self.record_failure(error);
        let delay = compute_backoff(self.failure_count, MAX_BACKOFF);
        self.failure_count = self.failure_count.saturating_add(1);
        // The jitter keeps workers that failed together from retrying together.
        tokio::time::sleep(delay.mul_f64(0.25 + fastrand::f64() / 2.0)).await;
    }

    pub fn record_success(&mut self) {
        if self.logged_at.take().is_some() {
            tracing::info!("{} has recovered", self.operation);
        }
        self.clear_failure();
    }

    /// Returns the value of a successful `result`. After a failure, waits for the backoff and returns `None`.
    pub async fn handle_result<T>(&mut self, result: Result<T>) -> Option<T> {
        match &result {
            Ok(_) => self.record_success(),
            Err(error) => self.back_off(error).await,
        }
        result.ok()
    }

    pub async fn run_until_success<T, F: Future<Output = Result<T>>>(mut self, mut attempt: impl FnMut() -> F) -> T {
        loop {
            if let Some(value) = self.handle_result(attempt().await).await {
                return value;
            }
        }
    }

    fn record_failure(&self, error: &Error) {
        let (mut failures, now) = (self.failures.lock(), Instant::now());
        let previous = failures.get(&self.id).filter(|failure| failure.last_at.elapsed() < FAILURE_TTL);
        let first_at = previous.map_or(now, |failure| failure.first_at);
        let message = format!("{} keeps failing: {error}", self.operation);
        failures.insert(self.id, Failure { first_at, last_at: now, message });
    }

    fn clear_failure(&mut self) {
        if std::mem::take(&mut self.failure_count) > 0 {
            self.failures.lock().remove(&self.id);
        }
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        self.clear_failure();
    }
}

impl FailureRegistry {
    /// Names each operation that keeps failing, with its latest error.
    pub fn list_persistent_failures(&self) -> Vec<String> {
        let is_persistent = |failure: &&Failure| {
            failure.last_at - failure.first_at >= MIN_FAILURE_DURATION && failure.last_at.elapsed() < FAILURE_TTL
        };
        self.lock().values().filter(is_persistent).map(|failure| failure.message.clone()).collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u64, Failure>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
