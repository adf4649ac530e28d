//! Evaluates a batch of orders, and carries out the decisions.
//!
//! A prefilter without locks handles every order that is not to be released. The rest are evaluated again under
//! their locks, in as few transactions as contention and failures allow. In a backlog of due orders, the locks come first.

pub mod barrier;
mod batches;
mod evaluation;
mod expiring;
mod fast_path;
pub mod flow_control;
mod policy;
mod prefilter;
mod record;
mod recovery;
mod recovery_action;
mod request;
mod scheduled;
mod shadow;
mod transaction;

use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use expiring::ExpiringOrder;
pub use policy::{make_command_policy, make_worker_policy};
pub use recovery::LockTimeoutPolicy;
pub use request::{EvaluationRequest, EvaluationResult, MessageSignal};
pub use scheduled::ScheduledOrder;

use crate::Result;
use crate::domain::OrderId;
use crate::domain::policy::ExpiryPolicy;
use crate::domain::trigger::Trigger;
use crate::storage::Store;
use crate::telemetry::metrics::Metrics;
use barrier::IngestBarrier;
use evaluation::{EvaluatedOrder, OrderRequests};
use flow_control::{FlowController, MappingProfile, Observation};

pub struct OrderProcessor {
    store: Arc<Store>,
    policy: ExpiryPolicy,
    metrics: Arc<Metrics>,
    pub barrier: IngestBarrier,
    /// Whether a due order is only recorded, and not released.
    pub is_shadow: bool,
    /// Serializes the last step of this worker's release transactions, as the state row does among workers.
    stock_lock: tokio::sync::Mutex<()>,
    flow_controller: Mutex<FlowController>,
}

impl OrderProcessor {
    pub fn new(store: Arc<Store>, policy: ExpiryPolicy, metrics: Arc<Metrics>, barrier: IngestBarrier) -> Self {
        let profile = MappingProfile {
            is_batchable: store.mapping.is_batchable,
            has_order_statements: !store.mapping.also.is_empty(),
            has_counters: !store.mapping.restores.is_empty(),
        };
        Self {
            store,
            policy,
            metrics,
            barrier,
            is_shadow: false,
            stock_lock: Default::default(),
            flow_controller: Mutex::new(FlowController::new(profile, Instant::now())),
        }
    }

    pub fn get_policy(&self) -> &ExpiryPolicy {
        &self.policy
    }

    /// Returns one result for each order. After an error it is safe to call again.
    pub async fn process_batch(
        &self,
        requests: &[EvaluationRequest],
        lock_timeout: LockTimeoutPolicy,
    ) -> Result<Vec<EvaluationResult>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        self.barrier.wait_for_ingest(requests).await?;
        self.record_observation(Observation::BatchStarted { order_count: requests.len() });
        let requests = sort_by_id(requests);
        let mut orders = group_by_id(&requests);
        if self.is_shadow {
            return Ok(self.process_in_shadow(&orders).await?.into_iter().map(EvaluatedOrder::into_result).collect());
        }

        let mut evaluated = Vec::new();
        if self.lock_flow_controller().should_skip_prefilter(orders.len(), Instant::now()) {
            (evaluated, orders) = self.release_without_prefilter(orders).await?;
        }
        let (candidates, others) = self.prefilter_orders(&orders).await?;
        evaluated.extend(others);
        evaluated.extend(self.release_orders(candidates, lock_timeout).await?);
        let released_count = evaluated.iter().filter(|order| order.is_due()).count();
        self.record_observation(Observation::BatchFinished { order_count: evaluated.len(), released_count });
        Ok(evaluated.into_iter().map(EvaluatedOrder::into_result).collect())
    }

    /// Evaluates `ids` without locks or writes, and returns the results of `convert`, sorted by id.
    async fn inspect_orders<T>(
        &self,
        ids: Vec<OrderId>,
        convert: impl Fn(EvaluatedOrder<'_>) -> Option<T>,
    ) -> Result<Vec<T>> {
        let requests: Vec<_> = ids.into_iter().map(|id| EvaluationRequest::new(id, Trigger::Sweep)).collect();
        let requests = sort_by_id(&requests);
        Ok(self.read_and_evaluate(&group_by_id(&requests)).await?.into_iter().filter_map(convert).collect())
    }

    /// The decisions that `process_batch` would make first. It writes nothing.
    pub async fn preview_batch(&self, requests: &[EvaluationRequest]) -> Result<Vec<EvaluationResult>> {
        let requests = sort_by_id(requests);
        let evaluated = self.read_and_evaluate(&group_by_id(&requests)).await?;
        Ok(evaluated.into_iter().map(EvaluatedOrder::into_result).collect())
    }
}

fn sort_by_id(requests: &[EvaluationRequest]) -> Vec<&EvaluationRequest> {
    let mut requests: Vec<_> = requests.iter().collect();
    requests.sort_by_key(|request| &request.id);
    requests
}

fn group_by_id<'a>(sorted: &'a [&'a EvaluationRequest]) -> Vec<OrderRequests<'a>> {
    sorted.chunk_by(|a, b| a.id == b.id).collect()
}
