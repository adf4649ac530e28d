//! Processes one lane's due timers.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;

use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::timer::Lane;
use crate::domain::trigger::Trigger;
use crate::pipeline::Pipeline;
use crate::processor::flow_control::{BatchLimits, Observation};
use crate::processor::{EvaluationRequest, LockTimeoutPolicy};
use crate::storage::timers::{self, DueTimerLock};
use crate::{Fault, Result};

/// How long locked timers are skipped, after two consecutive queries return the same first id.
const SKIP_LOCKED_PERIOD: Duration = Duration::from_secs(1);

/// Detects a timer that stays due because another transaction holds it, such as an open `extend`.
#[derive(Default)]
struct RepeatDetector {
    previous_first_id: Option<OrderId>,
    last_repeat_at: Option<Instant>,
}

pub async fn run(pipeline: Arc<Pipeline>, lane: Lane) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), pipeline.start_retry("processing timers"));
    let mut repeats = RepeatDetector::default();
    while let Some(schedule) =
        pipeline.stop.run_until_cancelled(schedules.wait_for_snapshot(|schedule| schedule.is_due(lane))).await
    {
        retry.handle_result(process_due_timers(&pipeline, lane, schedule.estimate_now(), &mut repeats).await).await;
        pipeline.poller.request_poll();
    }
    Ok(())
}

/// Nothing is claimed: if two workers process the same timer, the order's lock decides which acts.
async fn process_due_timers(pipeline: &Pipeline, lane: Lane, now: Time, repeats: &mut RepeatDetector) -> Result<()> {
    let BatchLimits { size, concurrency } = pipeline.processor.get_limits();
    let limit = if lane == Lane::OnTime { 4 * concurrency * size } else { size };
    let lock_timeout = if lane == Lane::Contended { LockTimeoutPolicy::Long } else { LockTimeoutPolicy::Short };
    let lock = if repeats.last_repeat_at.is_some_and(|time| time.elapsed() < SKIP_LOCKED_PERIOD) {
        DueTimerLock::OldestFirst
    } else {
        DueTimerLock::None
    };
    let mut ids = timers::find_due(&mut pipeline.store.db.connect().await?, lane, now, limit, lock).await?;
    if !ids.is_empty() && repeats.previous_first_id.replace(ids[0].clone()).as_ref() == ids.first() {
        repeats.last_repeat_at = Some(Instant::now());
    }
    // Adjacent ids share database pages.
    ids.sort_unstable();
    let requests: Vec<_> = ids.into_iter().map(|id| EvaluationRequest::new(id, Trigger::Timer)).collect();
    let (is_backlog, mut outcome) = (requests.len() > concurrency * size, Ok(()));
    let mut batches = pin!(pipeline.processor.process_all(&requests, lock_timeout, &pipeline.stop));
    while let Some(results) = batches.next().await {
        match results {
            Ok(results) => {
                let released_count = results.iter().filter(|result| result.decision.is_release()).count();
                if is_backlog && released_count * 2 > results.len() {
                    pipeline.processor.record_observation(Observation::TimerBacklog);
                }
            }
            Err(error) if error.fault() == Fault::Outage => return Err(error),
            Err(error) => outcome = Err(error),
        }
        // The next snapshot is then ready when these batches are done.
        pipeline.poller.request_poll();
    }
    outcome
}
