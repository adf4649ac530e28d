//! One mapping on one database: its tables, and the state that its stages share.

pub mod activity;
mod handle;
pub mod schedule;
mod status;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::Config;
use crate::processor::OrderProcessor;
use crate::retry::Retry;
use crate::storage::Store;
pub use handle::PipelineHandle;
use schedule::SchedulePoller;
pub use status::WorkerStatus;

pub struct Pipeline {
    pub config: Arc<Config>,
    pub store: Arc<Store>,
    pub status: Arc<WorkerStatus>,
    pub processor: OrderProcessor,
    pub poller: SchedulePoller,
    pub stop: CancellationToken,
}

impl Pipeline {
    /// For an operation that releasing depends on: readiness fails while it keeps failing.
    pub fn start_retry(&self, operation: &'static str) -> Retry {
        Retry::with_registry(&self.status.failures, operation)
    }
}
