//! The timers table. Facts are merged in `domain`, and a write replaces a whole row.

mod queries;
mod row;
mod swap;

use std::time::Duration;

pub use queries::{
    DueTimerLock, TimerRange, count_by_state, count_upcoming, find_due, find_expired_orphans, find_in_range,
    find_parked,
};
pub use swap::{TimerChange, compare_and_swap, modify};

use crate::Result;
use crate::db::{Cells, Conn, Join, LockWait, POSITION, Params, format_cell};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::deadline::DeadlineFacts;
use crate::domain::timer::{Lane, Timer};
use row::{COLUMNS, read_timer, to_cells};

pub const TABLE: &str = "timers";

/// Returns one entry for each id. To wait for their locks, `ids` must be sorted.
pub async fn read(conn: &mut Conn<'_>, ids: &[&OrderId], lock: Option<LockWait>) -> Result<Vec<Option<Timer>>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let mut params = conn.params();
    let join = join_ids(&mut params, ids);
    let sql = format!("SELECT {POSITION}, {} FROM {}", COLUMNS.join(", "), conn.dialect.build_join(&join));
    let rows = match lock {
        Some(wait) => conn.fetch_locked(&sql, params, &join, wait, false).await?,
        None => conn.fetch(sql, params).await?,
    };
    let mut timers = vec![None; ids.len()];
    for row in rows {
        timers[row.get_bound_index()?] = Some(read_timer(&row)?);
    }
    Ok(timers)
}

/// Replaces timers that the transaction has locked.
pub async fn update(conn: &mut Conn<'_>, timers: &[(&OrderId, &Timer)]) -> Result<()> {
    if timers.is_empty() {
        return Ok(());
    }
    let mut params = conn.params();
    let join = Join::from_worker_table(&mut params, TABLE, "order_id", to_cells(timers));
    let assignments: Vec<_> =
        COLUMNS.iter().zip(1..).map(|(column, index)| format!("{column} = {}", format_cell(index))).collect();
    conn.execute(conn.dialect.build_update(&join, &assignments.join(", ")), params).await.map(drop)
}

/// Locks one timer, creating it if necessary, and merges `facts` into it. It waits for other transactions.
pub async fn lock_and_add_facts(conn: &mut Conn<'_>, id: &OrderId, facts: DeadlineFacts, run_by: Time) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let rows = params.select_rows(to_cells(&[(id, &Timer::new(run_by))]));
    let upsert = conn.dialect.build_on_conflict("order_id", &format!("version = {table}.version + 1"));
    conn.execute(format!("INSERT INTO {table} (order_id, {}) {rows} {upsert}", COLUMNS.join(", ")), params).await?;
    let mut timer =
        read(conn, &[id], Some(LockWait::SessionDefault)).await?.remove(0).expect("the transaction has written it");
    timer.add_facts(facts, run_by);
    update(conn, &[(id, &timer)]).await
}

/// Stores an extension in the order's timer. It waits for other transactions.
pub async fn extend(conn: &mut Conn<'_>, id: &OrderId, until: Time) -> Result<()> {
    lock_and_add_facts(conn, id, DeadlineFacts { not_before: Some(until), ..Default::default() }, until).await
}

/// Moves the running extensions among the log entries with an id below `end_id` from the log to their timers.
pub async fn move_extensions(conn: &mut Conn<'_>, end_id: i64, now: Time) -> Result<()> {
    for (entry_id, order_id, until) in super::log::find_extensions(conn, end_id, now).await? {
        extend(conn, &order_id, until).await?;
        super::log::delete_entry(conn, entry_id).await?;
    }
    Ok(())
}

/// Deletes timers that the transaction has locked.
pub async fn remove(conn: &mut Conn<'_>, ids: &[&OrderId]) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let mut params = conn.params();
    conn.execute(conn.dialect.build_delete(&join_ids(&mut params, ids)), params).await.map(drop)
}

/// Keeps other workers from sending these locked orders to the payment check before `until`.
pub async fn lease(conn: &mut Conn<'_>, ids: &[&OrderId], until: Time) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let mut params = conn.params();
    let mut join = join_ids(&mut params, ids);
    join.on = format!("{} AND lane = {}", join.on, Lane::PaymentCheck as i64);
    let set = format!("next_look_at = {}, version = version + 1", params.time(until));
    conn.execute(conn.dialect.build_update(&join, &set), params).await.map(drop)
}

/// After the clock has been set back to `now`: corrects the timers that were written while it was ahead.
/// An `announced_at` more than `margin` in the future is reset to `now`, and its window restarts.
pub async fn rebase_on_clock(conn: &mut Conn<'_>, now: Time, margin: Duration) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let (now, future) = (now.timestamp_micros(), (now + margin).timestamp_micros());
    let is_future = format!("announced_at > {future}");
    for (assignments, condition) in [
        (format!("next_look_at = {now}"), format!("next_look_at > {future} AND (state <> 'waiting' OR {is_future})")),
        (
            format!(
                "due_at = {now} + longest_window, earliest_due_at = {now} + longest_window, announced_at = {now}, published_after = NULL"
            ),
            format!("{is_future} AND longest_window IS NOT NULL"),
        ),
    ] {
        let sql = format!("UPDATE {table} SET {assignments}, version = version + 1 WHERE {condition}");
        conn.execute(sql, conn.params()).await?;
    }
    Ok(())
}

fn join_ids(params: &mut Params, ids: &[&OrderId]) -> Join {
    Join::from_worker_table(params, TABLE, "order_id", vec![Cells::keys(ids.iter().map(|id| id.as_str()))])
}
