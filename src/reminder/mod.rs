//! Finds the orders whose reminder is due. It writes no timer and locks no order, so it cannot move a release.
//!
//! A scan reads every order whose deadline is within the longest offset, and so sees each new or changed deadline.
//! Scans are throttled like the sweep. Each therefore also plans the reminders that become due before the next one.

mod queue;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::db::STATEMENT_TIMEOUT;
use crate::domain::reminder::find_next_time;
use crate::domain::timer::{DEAD_LETTER_TIMEOUT, Lane};
use crate::domain::{OrderId, Time};
use crate::mapping::sweep::{Scanner, TimerFilter};
use crate::pipeline::Pipeline;
use crate::retry::Retry;
use crate::scheduler::order_source::OrderSource;
use crate::scheduler::sweep::{SCAN_TIMEOUT, SLEEP_FACTOR, build_order_filters, estimate_cost};
use crate::storage::timers::TimerRange;

const TICK_INTERVAL: Duration = Duration::from_secs(1);
const PAGE_SIZE: usize = 10_000;
const BATCH_SIZE: usize = 500;

/// Where a scan finds orders. Each source has its own loop, so that a slow or failing one does not delay the other.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Timers,
    /// The shop's table, for the orders that `Timers` does not return. The sweep creates their timers only at the deadline.
    Rows,
}

struct ReminderScheduler<'a> {
    pipeline: &'a Pipeline,
    scanner: Scanner<'a>,
    offsets: Vec<Duration>,
    /// The next reminder of each order, if it is due by `planned_until`. The order is read again at that time.
    planned: BTreeSet<(Time, OrderId)>,
    planned_until: Time,
}

pub async fn run(pipeline: Arc<Pipeline>, source: Source) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), Retry::new("queueing reminders"));
    let mut scheduler = ReminderScheduler {
        pipeline: &pipeline,
        scanner: Scanner::new(&pipeline.store.db, &pipeline.store.mapping, STATEMENT_TIMEOUT),
        offsets: pipeline.config.list_reminder_offsets(),
        planned: BTreeSet::new(),
        planned_until: Time::UNIX_EPOCH,
    };
    let (mut cost, mut next_scan_at) = (Duration::ZERO, Instant::now());
    loop {
        let now = schedules.wait_for_snapshot(|schedule| !schedule.snapshot.clock.is_paused()).await.estimate_now();
        let started_at = Instant::now();
        let result = if started_at < next_scan_at {
            scheduler.process_planned_orders(now).await
        } else {
            // The interval at most doubles, and the margin covers the duration of both scans.
            let result = scheduler.scan_orders(source, now, 3 * TICK_INTERVAL.max(cost * SLEEP_FACTOR)).await;
            let elapsed = started_at.elapsed();
            scheduler.scanner.timeout = (elapsed * 2).clamp(STATEMENT_TIMEOUT, SCAN_TIMEOUT);
            cost = estimate_cost(cost, elapsed);
            next_scan_at = Instant::now() + cost * SLEEP_FACTOR;
            result
        };
        retry.handle_result(result).await;
        tokio::time::sleep(TICK_INTERVAL).await;
    }
}

impl ReminderScheduler<'_> {
    /// An order that moves between two pages is found by the next scan.
    async fn scan_orders(&mut self, source: Source, now: Time, lookahead: Duration) -> Result<()> {
        let Pipeline { config, store, .. } = self.pipeline;
        (self.planned, self.planned_until) = (BTreeSet::new(), now + lookahead);
        let max_deadline = self.planned_until + self.offsets.iter().copied().max().unwrap_or_default();
        let max_run_at = max_deadline + config.release.grace.0 + DEAD_LETTER_TIMEOUT;
        let order_sources = match source {
            Source::Timers => {
                vec![OrderSource::Timers(TimerRange { lane: Lane::OnTime, state: None, after: now, until: max_run_at })]
            }
            Source::Rows => (build_order_filters(config, Some(now), max_deadline).into_iter())
                .map(|filter| OrderSource::Rows(filter, TimerFilter::NotRunBy(max_run_at)))
                .collect(),
        };
        for order_source in order_sources {
            for page_start in (0..).step_by(PAGE_SIZE) {
                let ids =
                    order_source.read_page(&store.db, &mut self.scanner, page_start..page_start + PAGE_SIZE).await?;
                self.process_orders(&ids).await?;
                if ids.len() < PAGE_SIZE {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn process_planned_orders(&mut self, now: Time) -> Result<()> {
        let ids: Vec<_> = self.planned.extract_if(.., |(time, _)| *time <= now).map(|(_, id)| id).collect();
        self.process_orders(&ids).await
    }

    /// Queues the reminders of `ids` that are due, and plans their next ones.
    async fn process_orders(&mut self, ids: &[OrderId]) -> Result<()> {
        for batch in ids.chunks(BATCH_SIZE) {
            self.pipeline.processor.barrier.wait_for_backlog().await?;
            let orders = self.pipeline.processor.find_expiring_orders(batch.to_vec()).await?;
            queue::queue_due_reminders(self.pipeline, &self.offsets, &orders).await?;
            for order in orders {
                let next_time = find_next_time(&self.offsets, order.expires_at, order.clock.now);
                self.planned
                    .extend(next_time.filter(|time| *time <= self.planned_until).map(|time| (time, order.row.id)));
            }
        }
        Ok(())
    }
}
