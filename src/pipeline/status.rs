//! The state of a worker that its HTTP endpoints report.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use super::activity::Activity;
use crate::retry::FailureRegistry;
use crate::storage::Store;
use crate::telemetry::metrics::Metrics;

pub struct WorkerStatus {
    pub activity: Activity,
    pub metrics: Arc<Metrics>,
    pub failures: FailureRegistry,
    store: RwLock<Option<Arc<Store>>>,
    subscribed: AtomicBool,
    stopped_reason: RwLock<Option<String>>,
}

impl WorkerStatus {
    pub fn new(activity: Activity) -> Self {
        let (metrics, failures, store, subscribed, stopped_reason) = Default::default();
        Self { activity, metrics, failures, store, subscribed, stopped_reason }
    }

    /// Returns `None` until the database has been reached and the mapping validated.
    pub fn get_store(&self) -> Option<Arc<Store>> {
        self.store.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_store(&self, store: Arc<Store>) {
        *self.store.write().unwrap_or_else(PoisonError::into_inner) = Some(store);
    }

    /// Records what the supervisor has found to prevent releasing. Returns whether that has changed.
    pub fn set_stopped_reason(&self, reason: Option<String>) -> bool {
        let mut current = self.stopped_reason.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, reason) != *current
    }

    /// The supervisor's reason, and each stage that keeps failing. A pause is not among them.
    pub fn list_stopped_reasons(&self) -> BTreeSet<String> {
        let reason = self.stopped_reason.read().unwrap_or_else(PoisonError::into_inner).clone();
        reason.into_iter().chain(self.failures.list_persistent_failures()).collect()
    }

    /// Why the pipeline is not ready. Empty if it is.
    pub fn list_unready_causes(&self, is_database_up: bool) -> Vec<String> {
        let reasons = self.list_stopped_reasons().into_iter().map(|reason| format!("releasing is stopped: {reason}"));
        let connection_cause = match is_database_up {
            true => (!self.is_subscribed()).then_some("not subscribed to the broker"),
            false => Some("the database does not answer"),
        };
        reasons.chain(connection_cause.map(String::from)).collect()
    }

    /// Whether the worker is consuming its queues, or needs no broker.
    pub fn is_subscribed(&self) -> bool {
        self.subscribed.load(Ordering::Relaxed)
    }

    /// Returns the previous value.
    pub fn set_subscribed(&self, is_subscribed: bool) -> bool {
        self.subscribed.swap(is_subscribed, Ordering::Relaxed)
    }
}
