//! Recent releases and upcoming deadlines, across all workers. Nothing here scans the log.

use std::time::Duration;

use serde::Deserialize;

use super::status::{self, Status};
use crate::Result;
use crate::domain::Time;
use crate::domain::pause::Clock;
use crate::storage::log::{self, OPERATOR, StoredEntry};
use crate::storage::tallies::{self, ReleaseStats};
use crate::storage::{Store, state, timers};

/// The period that an overview covers, both before and after now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Range {
    #[default]
    Hour,
    Day,
}

impl Range {
    /// Returns the length of a step and the number of steps.
    pub fn get_steps(self) -> (Duration, u32) {
        match self {
            Self::Hour => (Duration::from_mins(1), 60),
            Self::Day => (Duration::from_mins(30), 48),
        }
    }
}

#[derive(Debug)]
pub struct Overview {
    pub status: Status,
    /// When the first step of `past` starts.
    pub start: Time,
    /// The releases of each step. The last step is still under way.
    pub past: Vec<ReleaseStats>,
    /// The timers that fire in each step from now.
    pub upcoming: Vec<i64>,
}

pub async fn read(store: &Store, range: Range) -> Result<Overview> {
    let status = status::read(store).await?;
    let (step, step_count) = range.get_steps();
    let into_step = status.now.timestamp_micros() as u64 % step.as_micros() as u64;
    let start = status.now - Duration::from_micros(into_step) - step * (step_count - 1);

    let conn = &mut store.db.connect().await?;
    let mut past = vec![ReleaseStats::default(); step_count as usize];
    for (minute, stats) in tallies::find_since(conn, start).await? {
        let index = (minute - tallies::get_minute_index(start)) as u64 * 60 / step.as_secs();
        if let Some(sum) = past.get_mut(index as usize) {
            sum.merge(stats);
        }
    }
    let upcoming = timers::count_upcoming(conn, status.now, step, step_count).await?;
    Ok(Overview { status, start, past, upcoming })
}

/// Reads the database's time and the pause. It is cheaper than [`status::read`], which counts timers.
pub async fn read_clock(store: &Store) -> Result<Clock> {
    state::read_clock(&mut store.db.connect().await?).await
}

/// Returns the latest `limit` log entries of any order, newest first.
pub async fn list_order_entries(store: &Store, limit: usize) -> Result<Vec<StoredEntry>> {
    // An action on parked entries also logs a summary under `OPERATOR`, which is filtered out.
    let entries = log::find_before(&mut store.db.connect().await?, i64::MAX, limit * 2).await?;
    Ok(entries.into_iter().filter(|entry| entry.order_id != OPERATOR).take(limit).collect())
}

/// Returns the latest `limit` operator actions, newest first.
pub async fn list_operator_entries(store: &Store, limit: usize) -> Result<Vec<StoredEntry>> {
    log::find_by_order(&mut store.db.connect().await?, OPERATOR, limit).await
}
