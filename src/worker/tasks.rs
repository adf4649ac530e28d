//! A set of one pipeline's tasks.

use tokio::task::{JoinError, JoinSet};
use tracing::Instrument;

use crate::Result;

/// Its tasks log in the span in which they were spawned. Dropping it aborts them.
#[derive(Default)]
pub struct TaskSet(JoinSet<Result<()>>);

impl TaskSet {
    pub fn spawn(&mut self, task: impl Future<Output = Result<()>> + Send + 'static) {
        self.0.spawn(task.in_current_span());
    }

    pub async fn join_next(&mut self) -> Option<Result<Result<()>, JoinError>> {
        self.0.join_next().await
    }

    /// Does not propagate a task's panic, which would end the other pipelines.
    pub async fn join_all(mut self) {
        while self.join_next().await.is_some() {}
    }
}
