//! The reminders table: one row for each order, deadline and offset whose reminder has been queued.
//!
//! These are not log entries, because a format-1 program fails on a kind of entry that it does not know.

use std::time::Duration;

use serde::Serialize;

use crate::Result;
use crate::db::{Cells, Conn, Join, POSITION};
use crate::domain::{OrderId, Time, format_rfc3339};

pub const TABLE: &str = "reminders";

#[derive(Debug, Clone, Serialize)]
pub struct Reminder {
    /// When it was queued.
    pub at: Time,
    pub expires_at: Time,
    #[serde(rename = "remind_before_seconds", serialize_with = "serialize_seconds")]
    pub offset: Duration,
    pub event_id: String,
}

impl std::fmt::Display for Reminder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (offset, expires_at) = (humantime::format_duration(self.offset), format_rfc3339(self.expires_at));
        write!(f, "Queued the {offset} reminder for the deadline {expires_at}")
    }
}

/// Returns the reminders of each id, oldest first.
pub async fn read(conn: &mut Conn<'_>, ids: &[&OrderId]) -> Result<Vec<Vec<Reminder>>> {
    let mut params = conn.params();
    let keys = vec![Cells::keys(ids.iter().map(|id| id.as_str()))];
    let join = conn.dialect.build_join(&Join::from_worker_table(&mut params, TABLE, "order_id", keys));
    let sql = format!("SELECT {POSITION}, at, expires_at, remind_before, event_id FROM {join} ORDER BY at");
    let mut reminders = vec![Vec::new(); ids.len()];
    for row in conn.fetch(sql, params).await? {
        reminders[row.get_bound_index()?].push(Reminder {
            at: row.time(1)?,
            expires_at: row.time(2)?,
            offset: Duration::from_micros(row.int(3)? as u64),
            event_id: row.text(4)?.into(),
        });
    }
    Ok(reminders)
}

/// Returns for each reminder whether it was inserted. It was not if another worker has inserted the same order,
/// deadline and offset. `reminders` must be sorted by id.
pub async fn insert(conn: &mut Conn<'_>, reminders: &[(&OrderId, &Reminder)]) -> Result<Vec<bool>> {
    let (table, mut params) = (conn.namespace.qualify(TABLE), conn.params());
    let ids: Vec<_> = reminders.iter().map(|(id, _)| *id).collect();
    let values = || reminders.iter().map(|(_, reminder)| reminder);
    let rows = params.select_rows(vec![
        Cells::keys(ids.iter().map(|id| id.as_str())),
        Cells::time(values().map(|reminder| reminder.expires_at)),
        Cells::int(values().map(|reminder| reminder.offset.as_micros() as i64)),
        Cells::time(values().map(|reminder| reminder.at)),
        Cells::keys(values().map(|reminder| reminder.event_id.as_str())),
    ]);
    let into = format!("{table} (order_id, expires_at, remind_before, at, event_id) {rows}");
    conn.execute(conn.dialect.build_insert_ignore(&into), params).await?;
    let stored = read(conn, &ids).await?;
    Ok(values().zip(stored).map(|(new, stored)| stored.iter().any(|row| row.event_id == new.event_id)).collect())
}

/// Deletes about `limit` reminders for deadlines before `cutoff`, and returns whether there were any.
pub async fn delete_before(conn: &mut Conn<'_>, cutoff: Time, limit: usize) -> Result<bool> {
    let (table, mut params) = (conn.namespace.qualify(TABLE), conn.params());
    let oldest = format!(
        "SELECT expires_at FROM {table} WHERE expires_at < {} ORDER BY expires_at LIMIT {limit}",
        params.time(cutoff)
    );
    let Some(last) = conn.fetch(oldest, params).await?.pop() else { return Ok(false) };
    let mut params = conn.params();
    let sql = format!("DELETE FROM {table} WHERE expires_at <= {}", params.time(last.time(0)?));
    conn.execute(sql, params).await.map(|_| true)
}

fn serialize_seconds<S: serde::Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}
