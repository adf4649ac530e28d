//! Schedules orders whose deadline is near, in case no message came. It releases nothing itself.

mod excluded_orders;
mod unreadable_rows;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use excluded_orders::{ExcludedOrders, count_excluded_orders, report_excluded_orders};

use crate::db::STATEMENT_TIMEOUT;
use crate::domain::deadline::DeadlineFacts;
use crate::domain::timer::{DEAD_LETTER_TIMEOUT, Timer};
use crate::domain::{Time, get_duration_between};
use crate::mapping::sweep::{OrderFilter, Scanner, TimerFilter, is_row_error};
use crate::pipeline::Pipeline;
use crate::pipeline::schedule::PolledSchedule;
use crate::storage::state::{self, SweepProgress};
use crate::storage::{Store, timers};
use crate::{Config, Result};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// An idle pipeline among many finds a deadline that is nearer than this up to this late.
const MAX_IDLE_INTERVAL: Duration = Duration::from_secs(3);
/// The sweep sleeps this many times as long as its query took, to stay a small share of the database's time.
pub const SLEEP_FACTOR: u32 = 20;
const PAGE_SIZE: usize = 10_000;
/// The number of timers that are stored at a time.
const TIMER_BATCH_SIZE: usize = 1000;
/// How far the stored progress may lag. It is much smaller than `PLAUSIBILITY_MARGIN`.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);
/// The longest that a query over all of a shop's orders may take.
pub const SCAN_TIMEOUT: Duration = Duration::from_mins(10);

/// Which orders a sweep covers. Each has its own interval.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Current,
    /// New orders whose deadline precedes the installation. This query must read all the old orders too.
    Backdated,
}

pub async fn run(pipeline: Arc<Pipeline>, scope: Scope) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), pipeline.start_retry("the sweep"));
    let mut scanner = Scanner::new(&pipeline.store.db, &pipeline.store.mapping, STATEMENT_TIMEOUT);
    let (mut interval, mut cost) = (MIN_INTERVAL, Duration::ZERO);
    let interval_multiplier = if scope == Scope::Backdated { 3 } else { 1 };
    let activity = &pipeline.status.activity;
    let idle_interval = activity.get_idle_interval(MIN_INTERVAL).min(MAX_IDLE_INTERVAL);
    let mut schedule = schedules.wait_for_snapshot(|_| true).await;
    loop {
        let (started_at, lookahead) = (Instant::now(), interval.max(idle_interval) + MIN_INTERVAL);
        let mut outcome = sweep_once(&pipeline, &mut scanner, scope, schedule, lookahead).await;
        if outcome.as_ref().is_err_and(is_row_error) {
            outcome = async {
                unreadable_rows::park_all(&pipeline, &scanner, schedule.estimate_now()).await?;
                scanner.reset_guard();
                sweep_once(&pipeline, &mut scanner, scope, schedule, lookahead).await
            }
            .await;
        }
        pipeline.status.metrics.sweep_failures.inc_by(outcome.is_err().into());
        match retry.handle_result(outcome).await {
            Some((has_more, query_time)) => {
                scanner.timeout = STATEMENT_TIMEOUT.max(query_time * 4);
                cost = estimate_cost(cost, query_time);
                let min_interval = activity.scale_interval(MIN_INTERVAL).min(MAX_IDLE_INTERVAL);
                interval = if has_more { cost } else { min_interval.max(cost * SLEEP_FACTOR) * interval_multiplier };
                tokio::time::sleep(interval).await;
            }
            // The timeout doubles, so that a slow query can complete.
            None if started_at.elapsed() >= scanner.timeout => scanner.timeout = SCAN_TIMEOUT.min(scanner.timeout * 2),
            None => {}
        }
        schedule = schedules.get_latest().unwrap_or(schedule);
    }
}

/// The estimate at most doubles, so that one stall of the database does not stop the sweep for minutes.
pub fn estimate_cost(cost: Duration, query_time: Duration) -> Duration {
    query_time.min((cost * 2).max(MIN_INTERVAL / SLEEP_FACTOR))
}

/// Returns whether there are more orders than one page holds, and how long the database took to find them.
async fn sweep_once(
    pipeline: &Pipeline,
    scanner: &mut Scanner<'_>,
    scope: Scope,
    schedule: PolledSchedule,
    lookahead: Duration,
) -> Result<(bool, Duration)> {
    let Pipeline { config, store, .. } = pipeline;
    let (grace, now, stored_progress) =
        (config.release.grace.0, schedule.estimate_now(), schedule.snapshot.sweep_progress);
    let delay = if config.broker.enabled { DEAD_LETTER_TIMEOUT } else { Duration::ZERO };
    let start = get_sweep_start(store, schedule.snapshot.installed_at);
    let filters = match scope {
        Scope::Current => build_order_filters(config, start, now + lookahead - grace),
        Scope::Backdated => {
            start.filter(|_| config.has_mapped_deadline()).map(OrderFilter::Backdated).into_iter().collect()
        }
    };

    let (started_at, mut has_more, mut found) = (Instant::now(), false, BTreeMap::new());
    for filter in filters {
        let swept_through = match filter {
            OrderFilter::Aged { age, .. } => stored_progress.created.map(|created| created + age),
            _ => stored_progress.deadline,
        };
        let page = scanner.find_orders(filter, TimerFilter::NotRunBy(now + lookahead + delay), PAGE_SIZE).await?;
        has_more |= page.len() == PAGE_SIZE;
        found.extend(page.into_iter().filter_map(|(id, deadline)| Some((id, (deadline?, swept_through)))));
    }
    let query_time = started_at.elapsed();

    for chunk in Vec::from_iter(found).chunks(TIMER_BATCH_SIZE) {
        let ids: Vec<_> = chunk.iter().map(|(id, _)| id).collect();
        let schedule_order = |index: usize, stored: Option<&Timer>| {
            let (deadline, swept_through) = chunk[index].1;
            let run_by = deadline + grace + delay;
            let mut timer = stored.cloned().unwrap_or_else(|| Timer::new(run_by));
            let swept_through = swept_through.filter(|_| stored.is_none());
            timer.add_facts(DeadlineFacts::from_sweep(deadline, swept_through, schedule.estimate_now()), run_by);
            Some(timer)
        };
        // An order whose timer is not stored now is found again.
        timers::modify(&store.db, &ids, now, schedule_order).await?;
        pipeline.poller.request_poll();
    }
    if scope == Scope::Current && !has_more {
        save_progress(pipeline, stored_progress, now - grace).await?;
    }
    Ok((has_more, query_time))
}

async fn save_progress(pipeline: &Pipeline, stored: SweepProgress, swept_through: Time) -> Result<()> {
    let Pipeline { config, store, .. } = pipeline;
    let progress = SweepProgress {
        deadline: config.has_mapped_deadline().then_some(swept_through),
        created: config.sweep.unannounced_after.map(|age| swept_through - age.0),
    };
    let is_current = |stored: Option<Time>, new: Option<Time>| match (stored, new) {
        (Some(stored), Some(new)) => {
            get_duration_between(stored, new).max(get_duration_between(new, stored)) < PROGRESS_INTERVAL
        }
        _ => stored == new,
    };
    if is_current(stored.deadline, progress.deadline) && is_current(stored.created, progress.created) {
        return Ok(());
    }
    store.db.write(async |conn| state::save_sweep_progress(conn, progress).await).await?;
    pipeline.poller.request_poll();
    Ok(())
}

/// The selections that together give every order whose deadline is after `after` and no later than `until`.
pub fn build_order_filters(config: &Config, after: Option<Time>, until: Time) -> Vec<OrderFilter> {
    let deadline = config.has_mapped_deadline().then_some(OrderFilter::Deadline { after, until });
    let aged = config.sweep.unannounced_after.map(|age| OrderFilter::Aged { age: age.0, after, until });
    deadline.into_iter().chain(aged).collect()
}

/// In a shop's own tables, the sweep leaves out orders that were overdue before the installation.
pub fn get_sweep_start(store: &Store, installed_at: Time) -> Option<Time> {
    (!store.mapping.is_built_in).then_some(installed_at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_slows_the_sweep_little_and_a_slow_query_slows_it_fully() {
        let slow = Duration::from_secs(15);
        let get_cost_after = |query_count| (0..query_count).fold(Duration::ZERO, |cost, _| estimate_cost(cost, slow));
        assert_eq!(get_cost_after(3) * SLEEP_FACTOR, Duration::from_secs(4));
        assert_eq!(get_cost_after(10), slow);
        assert_eq!(estimate_cost(slow, Duration::from_millis(2)), Duration::from_millis(2));
    }
}
