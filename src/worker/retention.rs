//! Stores this worker's release statistics, and deletes what has outlived its retention.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use crate::Result;
use crate::domain::Time;
use crate::pipeline::Pipeline;
use crate::retry::Retry;
use crate::storage::tallies::ReleaseStats;
use crate::storage::timers::{self, TimerChange};
use crate::storage::{log, reminders, tallies, unreadable};

const STATS_INTERVAL: Duration = Duration::from_secs(1);
const DELETION_INTERVAL: Duration = Duration::from_secs(10);
const MAX_DELETED_ROWS: usize = 5000;

pub async fn run(pipeline: Arc<Pipeline>, releasing_stopped: CancellationToken) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), Retry::new("applying the retention"));
    let (mut unstored, activity) = (ReleaseStats::default(), &pipeline.status.activity);
    let mut deleted_at: Option<Instant> = None;
    while let Some(schedule) = releasing_stopped.run_until_cancelled(schedules.wait_for_snapshot(|_| true)).await {
        let mut outcome = store_release_stats(&pipeline, &mut unstored, schedule.estimate_now()).await;
        // During an outage grace the clock may be ahead, which would make every row seem expired.
        let clock = schedule.snapshot.clock.record_heartbeat(pipeline.processor.get_policy().outage);
        let is_in_grace = clock.grace.is_some_and(|grace| clock.now < grace.ends_at);
        if outcome.is_ok()
            && !is_in_grace
            && deleted_at.is_none_or(|deleted_at| deleted_at.elapsed() > activity.scale_interval(DELETION_INTERVAL))
        {
            outcome = delete_expired(&pipeline, schedule.estimate_now())
                .await
                .map(|has_more| deleted_at = (!has_more).then(Instant::now));
        }
        retry.handle_result(outcome).await;
        releasing_stopped.run_until_cancelled(tokio::time::sleep(activity.scale_interval(STATS_INTERVAL))).await;
    }
    if let Some(schedule) = schedules.get_latest() {
        retry.handle_result(store_release_stats(&pipeline, &mut unstored, schedule.estimate_now()).await).await;
    }
    Ok(())
}

/// After an error, `unstored` keeps the statistics for the next call.
async fn store_release_stats(pipeline: &Pipeline, unstored: &mut ReleaseStats, now: Time) -> Result<()> {
    unstored.merge(pipeline.status.metrics.take_release_stats());
    if unstored.released > 0 {
        tallies::add(&mut pipeline.store.db.connect().await?, now, *unstored).await?;
        *unstored = ReleaseStats::default();
    }
    Ok(())
}

/// Deletes a bounded number of rows, and returns whether there may be more.
async fn delete_expired(pipeline: &Pipeline, now: Time) -> Result<bool> {
    let (db, retention) = (&pipeline.store.db, &pipeline.config.retention);
    let (cutoff, max_count) = (now - retention.strays.0, retention.max_strays);
    let (mut orphans, messages, log_end_id) = db
        .write(async |conn| {
            let orphans = timers::find_expired_orphans(conn, cutoff, max_count, MAX_DELETED_ROWS).await?;
            let messages = unreadable::find_expired(conn, cutoff, max_count, MAX_DELETED_ROWS).await?;
            unreadable::remove(conn, &messages.iter().map(String::as_str).collect::<Vec<_>>()).await?;
            tallies::delete_before(conn, now - retention.log.0).await?;
            let log_end_id = log::find_expired_range(conn, now - retention.log.0).await?;
            if let Some(end_id) = log_end_id {
                timers::move_extensions(conn, end_id, now).await?;
                log::delete_range(conn, end_id, now - retention.log.0).await?;
            }
            Ok((orphans, messages, log_end_id))
        })
        .await?;

    // A timer that a new message has changed since it was read stays.
    orphans.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    let deletions =
        orphans.iter().map(|(id, timer)| TimerChange { id, expected: Some(timer), new: None, log_entry: None });
    let applied = timers::compare_and_swap(db, &deletions.collect::<Vec<_>>(), now).await?;
    let id_count = applied.into_iter().filter(|is_applied| *is_applied).count();
    if id_count + messages.len() > 0 {
        tracing::warn!(
            ids = id_count,
            messages = messages.len(),
            "deleted unknown ids and unreadable messages beyond retention.strays or retention.max_strays"
        );
    }
    let has_more_expired_reminders = pipeline.config.has_reminders()
        && db.write(async |conn| reminders::delete_before(conn, now - retention.log.0, MAX_DELETED_ROWS).await).await?;
    Ok(has_more_expired_reminders || !orphans.is_empty() || !messages.is_empty() || log_end_id.is_some())
}
