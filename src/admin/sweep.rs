//! The `sweep` command: finds overdue orders and releases them.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use serde::Serialize;

use super::{Operator, log_entries};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::policy::ExpiryPolicy;
use crate::domain::trigger::Trigger;
use crate::mapping::sweep::{OrderFilter, Scanner, TimerFilter};
use crate::processor::barrier::IngestBarrier;
use crate::processor::{EvaluationRequest, LockTimeoutPolicy, OrderProcessor, make_command_policy};
use crate::scheduler::sweep::{SCAN_TIMEOUT, build_order_filters, get_sweep_start};
use crate::storage::log;
use crate::storage::tallies;
use crate::storage::{Store, migrations, state};
use crate::telemetry::metrics::Metrics;
use crate::{Config, Error, Result};

const PAGE_SIZE: usize = 100_000;
const PREVIEW_BATCH_SIZE: usize = 1000;

pub struct Sweep<'a> {
    store: Arc<Store>,
    config: &'a Config,
    filters: Vec<OrderFilter>,
    timers: TimerFilter,
    is_paused: bool,
    old_until: Option<Time>,
}

#[derive(Debug, Serialize)]
pub struct OverdueOrder {
    pub order_id: OrderId,
    pub deadline: Option<Time>,
    /// It was overdue before the worker was installed, so only `sweep --all` releases it.
    pub old: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct SweepResult {
    pub released: usize,
    /// The number that were paid meanwhile, or are on hold, locked, failing or awaiting the payment check. The worker
    /// retries those that are unpaid.
    pub left: usize,
}

impl<'a> Sweep<'a> {
    /// With `includes_old`, it includes the orders that were overdue before the worker was installed.
    pub async fn new(store: Arc<Store>, config: &'a Config, includes_old: bool) -> Result<Self> {
        let is_installed = migrations::is_installed(&mut store.db.connect().await?).await?;
        let (clock, installed) =
            state::read_clock_and_install_time(&mut store.db.connect().await?, is_installed).await?;
        let old_until = get_sweep_start(&store, installed.unwrap_or(clock.now));
        let timers = if is_installed { TimerFilter::IdleAt(clock.now) } else { TimerFilter::NotInstalled };
        let after = old_until.filter(|_| !includes_old);
        let filters = build_order_filters(config, after, clock.now - config.release.grace.0);
        if filters.is_empty() {
            return Err(Error::Config(
                "sweep requires orders.deadline or sweep.unannounced_after; neither is set".into(),
            ));
        }
        Ok(Self { store, config, filters, timers, is_paused: clock.is_paused(), old_until })
    }

    pub async fn count_orders(&self) -> Result<i64> {
        let (mut scanner, mut count) = (Scanner::new(&self.store.db, &self.store.mapping, SCAN_TIMEOUT), 0);
        for filter in &self.filters {
            count += scanner.count_orders(*filter, self.timers).await?;
        }
        Ok(count)
    }

    /// Returns the orders that `release_orders` would release or send to the payment check, if not paused. It changes
    /// nothing.
    pub async fn preview_orders(&self) -> Result<Vec<OverdueOrder>> {
        let mut overdue = self.find_overdue(u32::MAX as usize).await?;
        if !matches!(self.timers, TimerFilter::NotInstalled) && !self.is_paused {
            let policy =
                ExpiryPolicy { has_payment_check: false, ..make_command_policy(self.config, &self.store.mapping) };
            let (processor, mut due_ids) = (self.make_processor(policy, Arc::default()), HashSet::new());
            for page in overdue.chunks(PREVIEW_BATCH_SIZE) {
                let results = processor.preview_batch(&to_requests(page)).await?;
                due_ids
                    .extend(results.into_iter().filter(|result| result.decision.is_release()).map(|result| result.id));
            }
            overdue.retain(|order| due_ids.contains(&order.order_id));
        }
        Ok(overdue)
    }

    /// Up to `limit` orders of each selection.
    async fn find_overdue(&self, limit: usize) -> Result<Vec<OverdueOrder>> {
        let (mut scanner, mut overdue) = (Scanner::new(&self.store.db, &self.store.mapping, SCAN_TIMEOUT), Vec::new());
        for filter in &self.filters {
            let found = scanner.find_orders(*filter, self.timers, limit).await?;
            let to_overdue =
                |(order_id, deadline)| OverdueOrder { order_id, deadline, old: deadline <= self.old_until };
            overdue.extend(found.into_iter().map(to_overdue));
        }
        Ok(overdue)
    }

    fn make_processor(&self, policy: ExpiryPolicy, metrics: Arc<Metrics>) -> OrderProcessor {
        OrderProcessor::new(self.store.clone(), policy, metrics, IngestBarrier::new(false))
    }

    /// Evaluates every overdue order, and calls `on_progress` with the size of each batch.
    pub async fn release_orders(&self, by: Operator, on_progress: impl Fn(usize)) -> Result<SweepResult> {
        if self.is_paused {
            return Err(Error::Unavailable("releasing is paused. Run `order-release resume` first".into()));
        }
        let metrics = Arc::new(Metrics::default());
        let processor = self.make_processor(make_command_policy(self.config, &self.store.mapping), metrics.clone());
        let (mut totals, mut previous_first_id, stop_token) = (SweepResult::default(), None, Default::default());
        loop {
            let requests = to_requests(&self.find_overdue(PAGE_SIZE).await?);
            let mut batches = pin!(processor.process_all(&requests, LockTimeoutPolicy::Long, &stop_token));
            while let Some(results) = batches.next().await.transpose()? {
                let released_count = results.iter().filter(|result| result.decision.is_release()).count();
                totals.released += released_count;
                totals.left += results.len() - released_count;
                on_progress(results.len());
            }
            // Each evaluation ends with a release or a timer, so a page repeats only if its orders are not due.
            if requests.len() < PAGE_SIZE
                || previous_first_id.replace(requests[0].id.clone()).as_ref() == Some(&requests[0].id)
            {
                break;
            }
        }
        let db = &self.store.db;
        db.write(async |conn| {
            let now = state::read_clock(conn).await?.now;
            let entry = log_entries::make_sweep_entry(by, totals.released);
            log::append(conn, now, vec![entry]).await?;
            tallies::add(conn, now, metrics.take_release_stats()).await?;
            Ok(totals)
        })
        .await
    }
}

fn to_requests(orders: &[OverdueOrder]) -> Vec<EvaluationRequest> {
    orders.iter().map(|order| EvaluationRequest::new(order.order_id.clone(), Trigger::Sweep)).collect()
}
