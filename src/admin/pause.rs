//! Stops and restarts releasing, on every worker.

use std::time::Duration;

use super::{Operator, log_entries};
use crate::Result;
use crate::domain::Time;
use crate::domain::pause::{Clock, Pause};
use crate::storage::log;
use crate::storage::{Store, state};

/// A release transaction holds the same row from its last check for a pause until its commit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Pauses releases. Returns the time at which they resume, or `None` if `length` is `None`.
pub async fn pause(store: &Store, length: Option<Duration>, by: Operator) -> Result<Option<Time>> {
    let db = &store.db;
    db.write(async |conn| {
        state::lock(conn, LOCK_TIMEOUT).await?;
        let clock = state::read_clock(conn).await?.start_pause(length);
        let until = clock.pause.and_then(|pause| pause.until);
        state::save(conn, clock).await?;
        let entry = log_entries::make_pause_entry(by, until);
        log::append(conn, clock.now, vec![entry]).await?;
        Ok(until)
    })
    .await
}

/// Resumes releases. Returns the end of the grace period, or `None` if they were not paused.
pub async fn resume(store: &Store, grace: Duration, by: Operator) -> Result<Option<Time>> {
    let db = &store.db;
    db.write(async |conn| {
        state::lock(conn, LOCK_TIMEOUT).await?;
        let clock = state::read_clock(conn).await?;
        let Some(pause) = clock.pause.filter(|_| clock.is_paused()) else { return Ok(None) };
        state::save(conn, Clock { pause: Some(Pause { until: Some(clock.now), grace, ..pause }), ..clock }).await?;
        let entry = log_entries::make_resume_entry(by, clock.now + grace);
        log::append(conn, clock.now, vec![entry]).await?;
        Ok(Some(clock.now + grace))
    })
    .await
}
