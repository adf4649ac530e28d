//! Finds the rows on which the mapping's SQL raises an error, and parks them so that the sweep's query can skip them.

use serde_json::json;

use super::TIMER_BATCH_SIZE;
use crate::Result;
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::timer::{Schedule, State, Timer, UNREADABLE_ROW};
use crate::domain::trigger::Trigger;
use crate::mapping::orders::OrderLookup;
use crate::mapping::sweep::{Scanner, is_row_error};
use crate::pipeline::Pipeline;
use crate::processor::EvaluationRequest;
use crate::storage::log::{Entry, Kind};
use crate::storage::timers::{self, TimerChange};

pub async fn park_all(pipeline: &Pipeline, scanner: &Scanner<'_>, now: Time) -> Result<()> {
    let (mut after, mut only_unpaid) = (None, true);
    loop {
        let ids = match scanner.list_ids(after.as_deref(), only_unpaid, TIMER_BATCH_SIZE).await {
            // It is `orders.unpaid` that raises the error, so any row may be the cause.
            Err(error) if only_unpaid && is_row_error(&error) => {
                only_unpaid = false;
                continue;
            }
            ids => ids?,
        };
        let Some(last) = ids.last() else { return Ok(()) };
        after = Some(last.clone());
        let requests: Vec<_> = ids.into_iter().map(|id| EvaluationRequest::new(id, Trigger::Sweep)).collect();
        for result in pipeline.processor.preview_batch(&requests).await? {
            if let OrderLookup::Unreadable(error) = &result.lookup {
                park_order(pipeline, &result.id, &format!("{UNREADABLE_ROW}: {error}"), now).await?;
            }
        }
    }
}

/// An order that is being retried or is parked already is left as it is.
async fn park_order(pipeline: &Pipeline, id: &OrderId, reason: &str, now: Time) -> Result<()> {
    let db = &pipeline.store.db;
    let stored = timers::read(&mut db.connect().await?, &[id], None).await?.remove(0);
    let timer = stored.clone().unwrap_or_else(|| Timer::new(now));
    if matches!(timer.schedule.state, State::Waiting | State::Unannounced) {
        let parked = timer.with_schedule(Schedule::new(State::Parked, now, Some(now), Some(reason)));
        let log_entry = Some(Entry::new(id, Kind::Parked, &json!({ "reason": reason })));
        timers::compare_and_swap(
            db,
            &[TimerChange { id, expected: stored.as_ref(), new: Some(&parked), log_entry }],
            now,
        )
        .await?;
        tracing::warn!(orders = 1, first = id.as_str(), reason, "parked");
    }
    Ok(())
}
