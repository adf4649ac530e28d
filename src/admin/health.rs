//! Whether a pipeline of this process needs an operator's attention.

use std::time::Duration;

use serde::Serialize;

use super::status::{self, Status};
use crate::error::with_timeout;
use crate::pipeline::PipelineHandle;

/// Short, because a list of all pipelines waits for the slowest.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize)]
pub struct PipelineHealth {
    pub pipeline: String,
    /// Empty if the pipeline needs no attention.
    pub problems: Vec<String>,
    /// `None` if the database does not answer.
    pub status: Option<Status>,
}

/// Reads all `pipelines` concurrently, and returns them in the same order.
pub async fn read_all(pipelines: &[PipelineHandle]) -> Vec<PipelineHealth> {
    futures_util::future::join_all(pipelines.iter().map(read_health)).await
}

async fn read_health(pipeline: &PipelineHandle) -> PipelineHealth {
    let mut status = match pipeline.status.get_store() {
        Some(store) => with_timeout(DATABASE_TIMEOUT, "database", status::read_counts(&store)).await.ok(),
        None => None,
    };
    let mut problems = pipeline.status.list_unready_causes(status.is_some());
    if pipeline.status.metrics.payment_check_up.get() == 0 {
        problems.push("the payment check is failing".into());
    }
    if let Some(status) = &mut status {
        status.stopped_reason = pipeline.status.list_stopped_reasons().pop_first();
        problems.extend(list_problems(status));
    }
    PipelineHealth { pipeline: pipeline.label.clone(), problems, status }
}

fn list_problems(status: &Status) -> impl Iterator<Item = String> {
    let counts = [
        ("overdue orders", status.overdue),
        ("parked entries", status.parked),
        ("implausible deadlines", status.implausible_deadlines),
    ];
    let counts = counts.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| format!("{name}: {count}"));
    let failing = status.destinations.iter().filter(|(_, backlog)| backlog.last_error.is_some());
    let failing = failing.map(|(destination, _)| format!("delivery to {} is failing", destination.get_name()));
    status.paused.then(|| "releasing is paused".to_owned()).into_iter().chain(counts).chain(failing)
}
