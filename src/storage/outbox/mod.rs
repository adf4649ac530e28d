//! Entries that a destination has not accepted yet: one table per destination, and one row per release transaction.
//!
//! `claimed_until` is 0 in a new row, the end of the claim or of the backoff in an attempted row, and null in a parked row.

pub mod backlog;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::db::{Cells, Conn, Join, LockWait, Params, Row, format_cell};
use crate::domain::Time;
use crate::domain::destination::Destination;
use crate::{Error, Result};

pub const MAX_CLAIMED_ROWS: usize = 200;
/// As the `due_at` of [`claim_rows`], selects only the rows that have never been claimed.
pub const NEVER_CLAIMED: Time = Time::UNIX_EPOCH;

/// The undelivered entries of one release transaction.
#[derive(Debug, PartialEq, Eq)]
pub struct OutboxRow<E> {
    pub id: i64,
    /// The time of the release.
    pub created_at: Time,
    /// How many attempts to deliver the row have failed.
    pub attempt_count: u32,
    pub entries: Vec<E>,
}

/// The unqualified name of the table. A format-1 worker publishes every row of `outbox` to the broker.
pub const fn get_table(destination: Destination) -> &'static str {
    match destination {
        Destination::Amqp => "outbox",
        Destination::Webhook => "outbox_webhook",
        Destination::Redis => "outbox_redis",
        Destination::AmqpReminders => "remind_amqp",
        Destination::WebhookReminders => "remind_webhook",
    }
}

/// Inserts one row, unless `entries` is empty.
pub async fn insert_row<E: Serialize>(
    conn: &mut Conn<'_>,
    destination: Destination,
    now: Time,
    entries: &[E],
) -> Result<()> {
    if entries.is_empty() {
        return Ok(());
    }
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    let values = format!("{}, {}", params.time(now), bind_entries(&mut params, entries).join(", "));
    conn.execute(format!("INSERT INTO {table} (at, size, events) VALUES ({values})"), params).await.map(drop)
}

/// Inserts a row that no worker claims until its `claimed_until` is set.
pub async fn insert_parked_row<E: Serialize>(
    conn: &mut Conn<'_>,
    destination: Destination,
    created_at: Time,
    entries: &[E],
    reason: &str,
) -> Result<()> {
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    let sql = format!(
        "INSERT INTO {table} (at, size, events, last_error, claimed_until) VALUES ({}, {}, {}, NULL)",
        params.time(created_at),
        bind_entries(&mut params, entries).join(", "),
        params.text(reason),
    );
    conn.execute(sql, params).await.map(drop)
}

/// Claims rows that are due at `due_at` until `claimed_until`, up to about `max_entries` entries.
pub async fn claim_rows<E: DeserializeOwned>(
    conn: &mut Conn<'_>,
    destination: Destination,
    due_at: Time,
    claimed_until: Time,
    max_entries: usize,
) -> Result<Vec<OutboxRow<E>>> {
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    // New rows go first, so that retries cannot starve them. The table of format 1 has no index for that order.
    let order = if destination == Destination::Amqp { "id" } else { "claimed_until, id" };
    let due_at = params.time(due_at);
    let build_select =
        |limit| format!("SELECT id, size FROM {table} WHERE claimed_until <= {due_at} ORDER BY {order} LIMIT {limit}");
    let (mut ids, mut entry_count) = (Vec::new(), 0);
    for row in conn.lock_first_rows(build_select, params, (get_table(destination), "id"), MAX_CLAIMED_ROWS).await? {
        if entry_count < max_entries {
            ids.push(row.int(0)?);
            entry_count += row.int(1)? as usize;
        }
    }
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    set_claimed_until(conn, destination, &ids, claimed_until).await?;

    let mut params = conn.params();
    let join = join_ids(&mut params, destination, &ids, []);
    let sql = format!("SELECT id, at, attempt_count, events FROM {}", conn.dialect.build_join(&join));
    let parse_row = |row: &Row| {
        let id = row.int(0)?;
        let entries = parse_entries(row.text(3)?, &table, id)?;
        Ok(OutboxRow {
            id,
            created_at: row.time(1)?,
            attempt_count: row.get_optional_int(2)?.unwrap_or(0) as u32,
            entries,
        })
    };
    conn.fetch(sql, params).await?.iter().map(parse_row).collect()
}

/// Locks the rows with these `ids`, and returns those that no other worker has claimed since.
pub async fn lock_claimed_rows(
    conn: &mut Conn<'_>,
    destination: Destination,
    ids: &[i64],
    claimed_until: Time,
) -> Result<Vec<i64>> {
    let mut params = conn.params();
    let join = join_ids(&mut params, destination, ids, []);
    let sql = format!(
        "SELECT id FROM {} WHERE claimed_until = {}",
        conn.dialect.build_join(&join),
        params.time(claimed_until)
    );
    let rows =
        conn.fetch(conn.dialect.build_locking_read(&sql, &join.table, LockWait::SessionDefault, false), params).await?;
    rows.iter().map(|row| row.int(0)).collect()
}

/// No worker claims the rows with these `ids` before `claimed_until`.
pub async fn set_claimed_until(
    conn: &mut Conn<'_>,
    destination: Destination,
    ids: &[i64],
    claimed_until: Time,
) -> Result<()> {
    let mut params = conn.params();
    let join = join_ids(&mut params, destination, ids, []);
    let set = format!("claimed_until = {}", params.time(claimed_until));
    conn.execute(conn.dialect.build_update(&join, &set), params).await.map(drop)
}

/// Deletes `rows`, each given as its id and release time. After a restart, MySQL 5.7 reuses the ids of deleted rows.
pub async fn delete_rows(conn: &mut Conn<'_>, destination: Destination, rows: &[(i64, Time)]) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let (ids, times): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
    let mut params = conn.params();
    let mut join = join_ids(&mut params, destination, &ids, [Cells::time(times)]);
    join.on = format!("{} AND at = {}", join.on, format_cell(1));
    conn.execute(conn.dialect.build_delete(&join), params).await.map(drop)
}

/// Replaces the stored entries of the row `id`.
pub async fn update_entries<E: Serialize>(
    conn: &mut Conn<'_>,
    destination: Destination,
    id: i64,
    entries: &[E],
) -> Result<()> {
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    let [size, events] = bind_entries(&mut params, entries);
    let sql = format!("UPDATE {table} SET size = {size}, events = {events} WHERE id = {}", params.int(id));
    conn.execute(sql, params).await.map(drop)
}

/// A failed attempt to deliver the row `id`.
pub struct Failure {
    pub id: i64,
    pub attempt_count: u32,
    pub retry_at: Time,
    pub error: String,
}

pub async fn record_failures(conn: &mut Conn<'_>, destination: Destination, failures: &[Failure]) -> Result<()> {
    if failures.is_empty() {
        return Ok(());
    }
    let ids: Vec<_> = failures.iter().map(|failure| failure.id).collect();
    let columns = [
        Cells::int(failures.iter().map(|failure| i64::from(failure.attempt_count))),
        Cells::time(failures.iter().map(|failure| failure.retry_at)),
        Cells::text(failures.iter().map(|failure| failure.error.clone())),
    ];
    let mut params = conn.params();
    let join = join_ids(&mut params, destination, &ids, columns);
    let set = format!(
        "attempt_count = {}, claimed_until = {}, last_error = {}",
        format_cell(1),
        format_cell(2),
        format_cell(3)
    );
    conn.execute(conn.dialect.build_update(&join, &set), params).await.map(drop)
}

/// Returns the id, the release time and the reason of up to `limit` parked rows, newest first.
pub async fn list_parked_rows(
    conn: &mut Conn<'_>,
    destination: Destination,
    limit: usize,
) -> Result<Vec<(i64, Time, String)>> {
    let table = conn.namespace.qualify(get_table(destination));
    let sql =
        format!("SELECT id, at, last_error FROM {table} WHERE claimed_until IS NULL ORDER BY id DESC LIMIT {limit}");
    let rows = conn.fetch(sql, conn.params()).await?;
    rows.iter().map(|row| Ok((row.int(0)?, row.time(1)?, row.text(2)?.to_owned()))).collect()
}

/// Deletes the row `id` if it is parked, and returns its release time and its entries.
pub async fn remove_parked_row<E: DeserializeOwned>(
    conn: &mut Conn<'_>,
    destination: Destination,
    id: i64,
) -> Result<Option<(Time, Vec<E>)>> {
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    let sql = format!("SELECT at, events FROM {table} WHERE id = {} AND claimed_until IS NULL", params.int(id));
    let rows =
        conn.fetch(conn.dialect.build_locking_read(&sql, &table, LockWait::SessionDefault, false), params).await?;
    let Some(row) = rows.first() else { return Ok(None) };
    let entries = parse_entries(row.text(1)?, &table, id)?;
    delete_rows(conn, destination, &[(id, row.time(0)?)]).await?;
    Ok(Some((row.time(0)?, entries)))
}

/// Counts the undelivered entries that are not parked.
pub async fn count_entries(conn: &mut Conn<'_>, destination: Destination) -> Result<i64> {
    let table = conn.namespace.qualify(get_table(destination));
    let sql = format!("SELECT {} FROM {table} WHERE claimed_until IS NOT NULL", conn.dialect.as_integer("SUM(size)"));
    conn.fetch_one(sql, conn.params()).await?.int(0)
}

/// Builds the query for the time at which the next row of `destination` can be claimed.
pub fn build_next_claim_query(conn: &Conn<'_>, destination: Destination) -> String {
    format!("SELECT MIN(claimed_until) FROM {}", conn.namespace.qualify(get_table(destination)))
}

pub async fn read_next_claim(conn: &mut Conn<'_>, destination: Destination) -> Result<Option<Time>> {
    conn.fetch_one(build_next_claim_query(conn, destination), conn.params()).await?.get_optional_time(0)
}

/// Parses the column `events` of the row `id`.
fn parse_entries<E: DeserializeOwned>(json: &str, table: &str, id: i64) -> Result<Vec<E>> {
    serde_json::from_str(json).map_err(|error| Error::Data(format!("{table}, row {id}: {error}")))
}

/// Binds the values of the columns `size` and `events`.
fn bind_entries<E: Serialize>(params: &mut Params, entries: &[E]) -> [String; 2] {
    [params.int(entries.len() as i64), params.text(&*serde_json::to_string(entries).expect("entries serialize"))]
}

/// Joins the rows with these `ids`. `columns` are bound as the cells from index 1 on.
fn join_ids<const N: usize>(params: &mut Params, destination: Destination, ids: &[i64], columns: [Cells; N]) -> Join {
    let rows = params.bind_rows([Cells::int(ids.iter().copied())].into_iter().chain(columns).collect());
    let table = params.namespace.qualify(get_table(destination));
    Join { rows, on: format!("{table}.id = {}", format_cell(0)), table, is_primary_key: true }
}
