//! Applies the flow controller: the limits and delays of the stages that feed the processor.

use std::sync::{MutexGuard, PoisonError};
use std::time::Instant;

use futures_util::stream::{self, FuturesUnordered};
use futures_util::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::flow_control::{BatchLimits, DeferrableWork, FlowController, Observation};
use super::{EvaluationRequest, EvaluationResult, LockTimeoutPolicy, OrderProcessor};
use crate::Result;

impl OrderProcessor {
    pub fn get_max_limits(&self) -> BatchLimits {
        self.lock_flow_controller().get_max_limits()
    }

    pub fn get_limits(&self) -> BatchLimits {
        self.lock_flow_controller().plan_batches(Instant::now())
    }

    pub fn record_observation(&self, observation: Observation) {
        self.lock_flow_controller().record_observation(observation, Instant::now());
    }

    /// Returns when no backlog defers `work`, or at `deadline`.
    pub async fn wait_for_backlog(&self, work: DeferrableWork, deadline: Instant) {
        let get_deferral = |now| self.lock_flow_controller().get_deferral(work, now).filter(|_| now < deadline);
        while let Some(until) = get_deferral(Instant::now()) {
            tokio::time::sleep_until(until.min(deadline).into()).await;
        }
    }

    pub(super) fn lock_flow_controller(&self) -> MutexGuard<'_, FlowController> {
        self.flow_controller.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Processes any number of requests, and yields each batch's results as it ends. After `stop` it starts no batch.
    pub fn process_all(
        &self,
        requests: &[EvaluationRequest],
        lock_timeout: LockTimeoutPolicy,
        stop: &CancellationToken,
    ) -> impl Stream<Item = Result<Vec<EvaluationResult>>> + Send {
        stream::unfold((requests, FuturesUnordered::new()), move |(mut remaining, mut in_flight)| async move {
            let BatchLimits { size, concurrency } = self.get_limits();
            while !remaining.is_empty() && !stop.is_cancelled() && in_flight.len() < concurrency {
                let (batch, later) = remaining.split_at(size.min(remaining.len()));
                in_flight.push(self.process_batch(batch, lock_timeout));
                remaining = later;
            }
            Some((in_flight.next().await?, (remaining, in_flight)))
        })
    }
}
