//! Reads the database's clock and what is due next, and wakes the other stages with it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::heartbeat;
use crate::Result;
use crate::domain::get_duration_between;
use crate::pipeline::Pipeline;
use crate::pipeline::activity::ACTIVITY_PERIOD;
use crate::pipeline::schedule::PolledSchedule;
use crate::storage::state;

/// What other workers write is seen within this time.
const MAX_INTERVAL: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_millis(20);

pub async fn run(pipeline: Arc<Pipeline>) -> Result<()> {
    let Pipeline { config, store, status, poller, .. } = &*pipeline;
    let max_interval = MAX_INTERVAL.min(heartbeat::get_max_interval(config));
    loop {
        let read_snapshot =
            || async { state::read_snapshot(&mut store.db.connect().await?, &store.mapping.destinations).await };
        let snapshot = pipeline.start_retry("reading the timers").run_until_success(read_snapshot).await;
        let (read_at, now) = (Instant::now(), snapshot.clock.now);
        if snapshot.next_runs.into_iter().chain(snapshot.next_claims).flatten().any(|next| next < now + ACTIVITY_PERIOD)
        {
            status.activity.record_activity();
        }
        poller.sender.send_replace(Some(PolledSchedule { snapshot, read_at }));

        // A lane that is due already requests a poll when it has done its work.
        let times = snapshot.next_runs.into_iter().chain(snapshot.next_claims).flatten().filter(|next| *next > now);
        let interval = times.map(|next| get_duration_between(now, next)).fold(max_interval, Duration::min);
        let _ = tokio::time::timeout_at((read_at + interval).into(), poller.poll_request.notified()).await;
        if read_at.elapsed() < MIN_INTERVAL {
            tokio::time::sleep_until((read_at + MIN_INTERVAL).into()).await;
        }
    }
}
