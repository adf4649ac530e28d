//! Writes timers that were read without locks. A timer that another transaction holds delays only itself.

use std::time::Duration;

use super::row::{COLUMNS, to_cells};
use super::{TABLE, read, remove, update};
use crate::db::{Conn, Database, LockWait};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::timer::Timer;
use crate::storage::log::{self, Entry};
use crate::{Fault, Result};

/// The longest wait for another transaction's uncommitted insert of the same id, which no read can skip.
const INSERT_LOCK_TIMEOUT: Duration = Duration::from_millis(50);

pub struct TimerChange<'a> {
    pub id: &'a OrderId,
    pub expected: Option<&'a Timer>,
    /// `None` deletes the timer.
    pub new: Option<&'a Timer>,
    /// Appended to the log if the change is applied.
    pub log_entry: Option<Entry>,
}

/// Applies each change whose timer is unlocked and still as expected, and returns whether it did.
/// `changes` must be sorted by id.
pub async fn compare_and_swap(db: &Database, changes: &[TimerChange<'_>], now: Time) -> Result<Vec<bool>> {
    let mut applied = Vec::with_capacity(changes.len());
    let mut parts = vec![changes];
    while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
        let mut transaction = db.begin().await?;
        match swap_part(&mut transaction, part, now).await {
            Ok(Some(part_applied)) => {
                transaction.commit().await?;
                applied.extend(part_applied);
            }
            Err(error) if error.fault() != Fault::Contention => return Err(transaction.abort(error).await),
            conflict => {
                transaction.roll_back().await?;
                // The caller sees a committed insert when it reads again. Bisecting isolates the id of an uncommitted
                // one.
                if conflict.is_err() && part.len() > 1 {
                    parts.extend(part.chunks(part.len().div_ceil(2)).rev());
                } else {
                    applied.extend(part.iter().map(|_| false));
                }
            }
        }
    }
    Ok(applied)
}

/// Applies `change` to the timer of each id, or to `None` if it has none, and stores the result if there is one.
/// Returns whether that was stored. `ids` must be sorted.
pub async fn modify(
    db: &Database,
    ids: &[&OrderId],
    now: Time,
    change: impl Fn(usize, Option<&Timer>) -> Option<Timer>,
) -> Result<Vec<bool>> {
    let stored = db.read(async |conn| read(conn, ids, None).await).await?;
    let changed = stored.iter().enumerate().filter_map(|(index, timer)| Some((index, change(index, timer.as_ref())?)));
    let changed: Vec<_> = changed.collect();
    let changes = changed.iter().map(|(index, timer)| TimerChange {
        id: ids[*index],
        expected: stored[*index].as_ref(),
        new: Some(timer),
        log_entry: None,
    });
    let changes: Vec<_> = changes.collect();
    let mut is_stored = vec![true; ids.len()];
    for ((index, _), is_applied) in changed.iter().zip(compare_and_swap(db, &changes, now).await?) {
        is_stored[*index] = is_applied;
    }
    Ok(is_stored)
}

/// Returns `None` if another transaction has inserted one of the timers; the caller must then roll back.
async fn swap_part(conn: &mut Conn<'_>, changes: &[TimerChange<'_>], now: Time) -> Result<Option<Vec<bool>>> {
    let existing_ids: Vec<_> =
        changes.iter().filter(|change| change.expected.is_some()).map(|change| change.id).collect();
    let mut locked = read(conn, &existing_ids, Some(LockWait::SkipLocked)).await?.into_iter();
    let is_current =
        |change: &TimerChange<'_>| change.expected.is_none() || locked.next().flatten().as_ref() == change.expected;
    let applied: Vec<_> = changes.iter().map(is_current).collect();

    let (mut inserts, mut updates, mut deletes, mut entries) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (change, _) in changes.iter().zip(&applied).filter(|(_, is_applied)| **is_applied) {
        match (change.expected, change.new) {
            (None, Some(timer)) => inserts.push((change.id, timer)),
            (Some(_), Some(timer)) => updates.push((change.id, timer)),
            (Some(_), None) => deletes.push(change.id),
            (None, None) => {}
        }
        entries.extend(change.log_entry.clone());
    }
    if !insert(conn, &inserts).await? {
        return Ok(None);
    }
    update(conn, &updates).await?;
    remove(conn, &deletes).await?;
    log::append(conn, now, entries).await.map(|()| Some(applied))
}

/// Returns whether every id was new.
async fn insert(conn: &mut Conn<'_>, timers: &[(&OrderId, &Timer)]) -> Result<bool> {
    let table = conn.namespace.qualify(TABLE);
    if timers.is_empty() {
        return Ok(true);
    }
    // MySQL has a per-statement lock timeout only for reads. A locking read also waits for uncommitted inserts.
    if !conn.set_lock_timeout(INSERT_LOCK_TIMEOUT).await? {
        let ids: Vec<_> = timers.iter().map(|(id, _)| *id).collect();
        read(conn, &ids, Some(LockWait::Timeout(INSERT_LOCK_TIMEOUT))).await?;
    }
    let mut params = conn.params();
    let into = format!("{table} (order_id, {}) {}", COLUMNS.join(", "), params.select_rows(to_cells(timers)));
    Ok(conn.execute(conn.dialect.build_insert_ignore(&into), params).await? == timers.len() as u64)
}
