//! Queries of the timers table by lane, state and time.

use std::ops::Range;
use std::time::Duration;

use super::TABLE;
use super::row::{COLUMNS, read_timer};
use crate::Result;
use crate::db::{Conn, Params, Row};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::policy::IMPLAUSIBLE;
use crate::domain::timer::{Lane, State, Timer};
use crate::storage::parse_stored_name;

#[derive(Debug)]
pub struct StateCount {
    pub state: State,
    pub count: i64,
    pub overdue_count: i64,
    /// The earliest time from which one of these timers is overdue.
    pub overdue_since: Option<Time>,
    /// The number whose order has an implausible row deadline.
    pub implausible_count: i64,
}

/// Whether `find_due` locks the timers, skipping those that are locked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DueTimerLock {
    None,
    OldestFirst,
    FewestAttemptsFirst,
}

/// The ids of up to `limit` timers in `lane` that are due.
pub async fn find_due(
    conn: &mut Conn<'_>,
    lane: Lane,
    now: Time,
    limit: usize,
    lock: DueTimerLock,
) -> Result<Vec<OrderId>> {
    let table = conn.namespace.qualify(TABLE);
    let order = if lock == DueTimerLock::FewestAttemptsFirst { "tries, next_look_at" } else { "next_look_at" };
    let mut params = conn.params();
    let (dialect, condition) =
        (conn.dialect, format!("lane = {} AND next_look_at <= {}", lane as i64, params.time(now)));
    let build_select = |limit| {
        format!("SELECT order_id FROM {table} WHERE {condition} ORDER BY {order} {}", dialect.build_limit(limit))
    };
    let rows = match lock {
        DueTimerLock::None => conn.fetch(build_select(limit), params).await?,
        _ => conn.lock_first_rows(build_select, params, (TABLE, "order_id"), limit).await?,
    };
    rows.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect()
}

/// The timers in `lane` with `after < next_run_at <= until`.
#[derive(Debug, Clone, Copy)]
pub struct TimerRange {
    pub lane: Lane,
    pub state: Option<State>,
    pub after: Time,
    pub until: Time,
}

/// The ids at the positions `page` of `range`, soonest first.
pub async fn find_in_range(conn: &mut Conn<'_>, range: TimerRange, page: Range<usize>) -> Result<Vec<OrderId>> {
    let (table, mut params) = (conn.namespace.qualify(TABLE), conn.params());
    let sql = format!(
        "SELECT order_id FROM {table} WHERE lane = {} AND next_look_at > {} AND next_look_at <= {}{} \
         ORDER BY next_look_at, order_id LIMIT {} OFFSET {}",
        range.lane as i64,
        params.time(range.after),
        params.time(range.until),
        range.state.map(|state| format!(" AND state = '{}'", <&str>::from(state))).unwrap_or_default(),
        page.len(),
        page.start,
    );
    conn.fetch(sql, params).await?.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect()
}

/// Returns up to `limit` parked timers: existing orders before orphans, each newest first.
pub async fn find_parked(conn: &mut Conn<'_>, limit: usize) -> Result<Vec<(OrderId, Timer)>> {
    select_parked(
        conn,
        &format!("state <> 'dropped' ORDER BY state, since DESC, order_id LIMIT {limit}"),
        conn.params(),
    )
    .await
}

/// Up to `limit` parked ids that match no order, and that are older than `cutoff` or beyond the newest `max_count`.
pub async fn find_expired_orphans(
    conn: &mut Conn<'_>,
    cutoff: Time,
    max_count: u32,
    limit: usize,
) -> Result<Vec<(OrderId, Timer)>> {
    let excess = format!("state = 'stray' ORDER BY since DESC LIMIT {limit} OFFSET {max_count}");
    let excess = select_parked(conn, &excess, conn.params()).await?;
    if !excess.is_empty() {
        return Ok(excess);
    }
    let mut params = conn.params();
    select_parked(conn, &format!("state = 'stray' AND since < {} LIMIT {limit}", params.time(cutoff)), params).await
}

async fn select_parked(conn: &mut Conn<'_>, filter: &str, params: Params) -> Result<Vec<(OrderId, Timer)>> {
    let table = conn.namespace.qualify(TABLE);
    let sql = format!(
        "SELECT order_id, {} FROM {table} WHERE lane = {} AND {filter}",
        COLUMNS.join(", "),
        Lane::Parked as i64
    );
    conn.fetch(sql, params)
        .await?
        .iter()
        .map(|row| Ok((OrderId::from_stored(row.text(0)?), read_timer(row)?)))
        .collect()
}

/// A timer counts as overdue if it has been due since before `cutoff`.
pub async fn count_by_state(conn: &mut Conn<'_>, cutoff: Time) -> Result<Vec<StateCount>> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let sql = format!(
        "SELECT state, COUNT(*), COUNT(CASE WHEN due < {} THEN 1 END), MIN(due), COUNT(CASE WHEN reason = {} THEN 1 END) \
         FROM (SELECT state, reason, COALESCE(since, next_look_at) AS due FROM {table}) AS t GROUP BY state",
        params.time(cutoff),
        params.text(IMPLAUSIBLE),
    );
    let read_count = |row: &Row| {
        Ok(StateCount {
            state: parse_stored_name("state", row.text(0)?)?,
            count: row.int(1)?,
            overdue_count: row.int(2)?,
            overdue_since: row.get_optional_time(3)?.filter(|since| *since < cutoff),
            implausible_count: row.int(4)?,
        })
    };
    conn.fetch(sql, params).await?.iter().map(read_count).collect()
}

/// The number of evaluations scheduled in each of `step_count` periods from `now`, for orders that have a deadline.
pub async fn count_upcoming(conn: &mut Conn<'_>, now: Time, step: Duration, step_count: u32) -> Result<Vec<i64>> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let period = format!("(next_look_at - {})", params.time(now));
    let sql = format!(
        "SELECT ahead - ahead % {0} AS start, COUNT(*) FROM (SELECT {period} AS ahead FROM {table} \
         WHERE lane = {1} AND next_look_at >= {2} AND next_look_at < {3} AND state <> 'unannounced') AS t \
         GROUP BY start",
        step.as_micros(),
        Lane::OnTime as i64,
        params.time(now),
        params.time(now + step * step_count),
    );
    let mut counts = vec![0; step_count as usize];
    for row in conn.fetch(sql, params).await? {
        counts[row.int(0)? as usize / step.as_micros() as usize] = row.int(1)?;
    }
    Ok(counts)
}
