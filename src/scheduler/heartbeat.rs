//! Records that a worker is running, and the grace that follows a gap in that record.

use std::sync::Arc;
use std::time::Duration;

use crate::domain::{format_rfc3339, get_duration_between};
use crate::pipeline::Pipeline;
use crate::pipeline::activity::MAX_FACTOR;
use crate::pipeline::schedule::PolledSchedule;
use crate::storage::{shadow, state, timers};
use crate::{Config, Result};

const INTERVAL: Duration = Duration::from_secs(5);
/// Release transactions hold the same row for their last step.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub fn get_max_interval(config: &Config) -> Duration {
    config.release.outage_threshold.0 / 4
}

/// A worker counts as stopped once its heartbeat is this old: twice its longest interval, with any pipeline count.
pub fn get_timeout(config: &Config) -> Duration {
    2 * get_max_interval(config).clamp(INTERVAL, INTERVAL * MAX_FACTOR as u32)
}

/// The workers share one heartbeat, and the first to find it stale renews it. A live worker's heartbeat ends shadow
/// mode, and a shadow worker then fails.
pub async fn run(pipeline: Arc<Pipeline>) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), pipeline.start_retry("recording the heartbeat"));
    let is_due = |schedule: &PolledSchedule| {
        let clock = schedule.snapshot.clock;
        let interval = pipeline.status.activity.scale_interval(INTERVAL).min(get_max_interval(&pipeline.config));
        clock.heartbeat_at.is_none_or(|last| {
            get_duration_between(last, clock.now).max(get_duration_between(clock.now, last)) >= interval
        })
    };
    let is_shadow = pipeline.config.is_shadow();
    let has_other_mode = |schedule: &PolledSchedule| schedule.snapshot.clock.shadow_since.is_some() != is_shadow;
    loop {
        let schedule = schedules.wait_for_snapshot(|schedule| is_due(schedule) || has_other_mode(schedule)).await;
        if is_shadow && has_other_mode(&schedule) {
            return Err(shadow::make_live_worker_error());
        }
        retry.handle_result(record_heartbeat(&pipeline).await).await;
    }
}

async fn record_heartbeat(pipeline: &Pipeline) -> Result<()> {
    let policy = pipeline.processor.get_policy().outage;
    let (before, after) = pipeline
        .store
        .db
        .write(async |conn| {
            state::lock(conn, LOCK_TIMEOUT).await?;
            let before = state::read_clock(conn).await?;
            let mut after = before.record_heartbeat(policy);
            if !pipeline.config.is_shadow() && after.shadow_since.take().is_some() {
                shadow::schedule_shadowed_orders(conn, after.now).await?;
            }
            state::save(conn, after).await?;
            if before.has_stepped_back(policy) {
                timers::rebase_on_clock(conn, after.now, policy.threshold).await?;
            }
            Ok((before, after))
        })
        .await?;
    if before.shadow_since != after.shadow_since {
        tracing::info!("shadow mode has ended. The orders that it would have released are due, if still unpaid");
        pipeline.poller.request_poll();
    }
    if let Some(grace) = after.grace.filter(|_| after.grace != before.grace) {
        tracing::warn!(
            last_heartbeat = before.heartbeat_at.map(format_rfc3339),
            until = format_rfc3339(grace.ends_at),
            "no worker was running, or the database's clock has stepped. Orders that are due wait for delayed payments"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timeout_is_twice_the_longest_idle_interval() {
        for (threshold, expected_seconds) in [("4s", 10), ("1m", 30), ("1h", 80)] {
            let config = Config::from_toml(&format!("release.outage_threshold = '{threshold}'")).unwrap();
            assert_eq!(get_timeout(&config).as_secs(), expected_seconds);
        }
    }
}
