//! The log table: releases, extensions and operator actions, by order.

use serde::{Deserialize, Serialize};

use super::parse_stored_name;
use crate::Result;
use crate::db::{Cells, Conn, Join, POSITION, Params, Row};
use crate::domain::order::{OrderHistory, PreviousRelease};
use crate::domain::{OrderId, Time, format_rfc3339};

pub const TABLE: &str = "log";
/// The order id under which operators' actions are listed.
pub const OPERATOR: &str = "";
const MAX_DELETED_ENTRIES: i64 = 5000;

/// The names are stored in the `kind` column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr, strum::EnumString, strum::Display)]
#[serde(into = "&str")]
pub enum Kind {
    #[strum(serialize = "released")]
    Released,
    /// A release restored less than the order's quantity.
    #[strum(serialize = "shortfall")]
    Shortfall,
    /// A released order was paid with its stock: by `pay --revive`, or after the shop reopened it.
    #[strum(serialize = "revived")]
    Revived,
    #[strum(serialize = "extended")]
    Extended,
    /// The payment check answered.
    #[strum(serialize = "answered")]
    Answered,
    #[strum(serialize = "parked")]
    Parked,
    #[strum(serialize = "replayed")]
    Replayed,
    #[strum(serialize = "dropped")]
    Dropped,
    #[strum(serialize = "paused")]
    Paused,
    #[strum(serialize = "resumed")]
    Resumed,
    /// An operator ran the `sweep` command.
    #[strum(serialize = "swept")]
    Swept,
    /// Shadow mode would have released the order.
    #[strum(serialize = "would_release")]
    WouldRelease,
    /// Shadow mode found that the shop has settled the order.
    #[strum(serialize = "observed")]
    Observed,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    order_id: String,
    kind: Kind,
    detail: String,
}

#[derive(Debug, Serialize)]
pub struct StoredEntry {
    #[serde(skip)]
    pub id: i64,
    pub at: Time,
    pub order_id: String,
    pub kind: Kind,
    pub detail: Box<serde_json::value::RawValue>,
}

/// The fields of a detail that evaluations depend on.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail {
    row_deadline: Option<Time>,
    unannounced: bool,
    until: Option<Time>,
    restored_in_redis: bool,
}

impl Entry {
    pub fn new(order_id: &str, kind: Kind, detail: &impl Serialize) -> Self {
        Self { order_id: order_id.into(), kind, detail: serde_json::to_string(detail).expect("a detail serializes") }
    }

    pub fn from_extension(order_id: &str, until: Time) -> Self {
        Self::new(order_id, Kind::Extended, &serde_json::json!({ "until": format_rfc3339(until) }))
    }
}

pub async fn append(conn: &mut Conn<'_>, now: Time, entries: Vec<Entry>) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    if entries.is_empty() {
        return Ok(());
    }
    let mut params = conn.params();
    let rows = params.select_rows(vec![
        Cells::time(entries.iter().map(|_| now)),
        Cells::keys(entries.iter().map(|entry| entry.order_id.as_str())),
        Cells::Keys(entries.iter().map(|entry| entry.kind.to_string()).collect()),
        Cells::text(entries.into_iter().map(|entry| entry.detail)),
    ]);
    conn.execute(format!("INSERT INTO {table} (at, order_id, kind, detail) {rows}"), params).await.map(drop)
}

/// Returns one entry for each id.
pub async fn find_histories(conn: &mut Conn<'_>, ids: &[&OrderId]) -> Result<Vec<OrderHistory>> {
    let mut histories = vec![OrderHistory::default(); ids.len()];
    if ids.is_empty() {
        return Ok(histories);
    }
    let mut params = conn.params();
    let join = build_order_join(conn, &mut params, ids);
    let sql = format!(
        "SELECT {POSITION}, at, kind, detail FROM {join} \
         WHERE kind IN ('released', 'revived', 'replayed', 'extended') ORDER BY id + 0"
    );
    for row in conn.fetch(sql, params).await? {
        let Detail { row_deadline, unannounced, until, .. } = parse_detail(row.text(3)?);
        let history = &mut histories[row.get_bound_index()?];
        match parse_stored_name("kind", row.text(2)?)? {
            Kind::Released => {
                let release = PreviousRelease { released_at: row.time(1)?, row_deadline, was_unannounced: unannounced };
                *history = OrderHistory { previous_release: Some(release), extended_until: None };
            }
            Kind::Extended => history.extended_until = history.extended_until.max(until),
            _ => history.previous_release = None,
        }
    }
    Ok(histories)
}

/// Returns whether each of `ids` has an entry of shadow mode.
pub async fn has_shadow_entries(conn: &mut Conn<'_>, ids: &[&OrderId]) -> Result<Vec<bool>> {
    let mut has_entry = vec![false; ids.len()];
    if ids.is_empty() {
        return Ok(has_entry);
    }
    let mut params = conn.params();
    let join = build_order_join(conn, &mut params, ids);
    let sql = format!("SELECT {POSITION} FROM {join} WHERE kind IN ('would_release', 'observed')");
    for row in conn.fetch(sql, params).await? {
        has_entry[row.get_bound_index()?] = true;
    }
    Ok(has_entry)
}

fn build_order_join(conn: &Conn<'_>, params: &mut Params, ids: &[&OrderId]) -> String {
    // The log grows faster during a first backlog than its statistics are updated.
    let index_hint = conn.dialect.build_index_hint(&conn.namespace.qualify("log_order"));
    conn.dialect.build_join(&Join {
        table: conn.namespace.qualify(TABLE) + &index_hint,
        is_primary_key: false,
        ..Join::from_worker_table(params, TABLE, "order_id", vec![Cells::keys(ids.iter().map(|id| id.as_str()))])
    })
}

/// The entry id, order and end of each extension that runs beyond `now`, among the entries with an id below `end_id`.
pub async fn find_extensions(conn: &mut Conn<'_>, end_id: i64, now: Time) -> Result<Vec<(i64, OrderId, Time)>> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let sql =
        format!("SELECT order_id, detail, id FROM {table} WHERE id < {} AND kind = 'extended'", params.int(end_id));
    let mut extensions = Vec::new();
    for row in conn.fetch(sql, params).await? {
        if let Some(until) = parse_detail(row.text(1)?).until.filter(|until| *until > now) {
            extensions.push((row.int(2)?, OrderId::from_stored(row.text(0)?), until));
        }
    }
    Ok(extensions)
}

pub async fn delete_entry(conn: &mut Conn<'_>, id: i64) -> Result<()> {
    let (table, mut params) = (conn.namespace.qualify(TABLE), conn.params());
    conn.execute(format!("DELETE FROM {table} WHERE id = {}", params.int(id)), params).await.map(drop)
}

/// Whether the order's latest release restored anything in Redis, or `None` if the log has no release of it.
pub async fn find_restored_in_redis(conn: &mut Conn<'_>, order_id: &str) -> Result<Option<bool>> {
    let mut params = conn.params();
    let filter = format!("order_id = {} AND kind = 'released' ORDER BY id + 0", params.text(order_id));
    let entries = select_entries(conn, &filter, params, 1).await?;
    Ok(entries.first().map(|entry| parse_detail(entry.detail.get()).restored_in_redis))
}

fn parse_detail(json: &str) -> Detail {
    serde_json::from_str(json).unwrap_or_default()
}

/// An order's latest entries, newest first.
pub async fn find_by_order(conn: &mut Conn<'_>, order_id: &str, limit: usize) -> Result<Vec<StoredEntry>> {
    let mut params = conn.params();
    // `id + 0` keeps the planner from scanning the whole log backwards by its primary key.
    let filter = format!("order_id = {} ORDER BY id + 0", params.text(order_id));
    select_entries(conn, &filter, params, limit).await
}

/// Returns up to `limit` entries with an id below `id`, newest first.
pub async fn find_before(conn: &mut Conn<'_>, id: i64, limit: usize) -> Result<Vec<StoredEntry>> {
    let mut params = conn.params();
    let filter = format!("id < {} ORDER BY id", params.int(id));
    select_entries(conn, &filter, params, limit).await
}

async fn select_entries(conn: &mut Conn<'_>, filter: &str, params: Params, limit: usize) -> Result<Vec<StoredEntry>> {
    let table = conn.namespace.qualify(TABLE);
    let sql = format!("SELECT id, at, order_id, kind, detail FROM {table} WHERE {filter} DESC LIMIT {limit}");
    let parse_entry = |row: &Row| {
        let detail = serde_json::value::RawValue::from_string(row.text(4)?.into()).unwrap_or_default();
        Ok(StoredEntry {
            id: row.int(0)?,
            at: row.time(1)?,
            order_id: row.text(2)?.into(),
            kind: parse_stored_name("kind", row.text(3)?)?,
            detail,
        })
    };
    conn.fetch(sql, params).await?.iter().map(parse_entry).collect()
}

/// The id that ends the next range to delete, or `None` if no entry is older than `cutoff`.
pub async fn find_expired_range(conn: &mut Conn<'_>, cutoff: Time) -> Result<Option<i64>> {
    let table = conn.namespace.qualify(TABLE);
    let oldest = conn.fetch(format!("SELECT id, at FROM {table} ORDER BY id LIMIT 1"), conn.params()).await?;
    match oldest.first() {
        Some(row) if row.time(1)? < cutoff => Ok(Some(row.int(0)? + MAX_DELETED_ENTRIES)),
        _ => Ok(None),
    }
}

/// Deletes the entries with an id below `end_id` that are older than `cutoff`.
pub async fn delete_range(conn: &mut Conn<'_>, end_id: i64, cutoff: Time) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let (end_id, cutoff) = (params.int(end_id), params.time(cutoff));
    conn.execute(format!("DELETE FROM {table} WHERE id < {end_id} AND at < {cutoff}"), params).await.map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn kinds_have_stable_names() {
        for (kind, name) in [
            (Kind::Released, "released"),
            (Kind::Shortfall, "shortfall"),
            (Kind::Revived, "revived"),
            (Kind::Extended, "extended"),
            (Kind::Answered, "answered"),
            (Kind::Parked, "parked"),
            (Kind::Replayed, "replayed"),
            (Kind::Dropped, "dropped"),
            (Kind::Paused, "paused"),
            (Kind::Resumed, "resumed"),
            (Kind::Swept, "swept"),
            (Kind::WouldRelease, "would_release"),
            (Kind::Observed, "observed"),
        ] {
            assert_eq!((&*kind.to_string(), name.parse(), json!(kind)), (name, Ok(kind), json!(name)));
        }
    }

    #[test]
    fn the_detail_fields_that_evaluations_read_are_stable() {
        let time = Time::UNIX_EPOCH;
        let extension = Entry::from_extension("A1", time);
        assert_eq!(extension.detail, r#"{"until":"1970-01-01T00:00:00.000Z"}"#);
        assert_eq!(parse_detail(&extension.detail).until, Some(time));
        let release = parse_detail(r#"{"cause":"expired","row_deadline":"1970-01-01T00:00:00Z","unannounced":true}"#);
        assert_eq!((release.row_deadline, release.unannounced), (Some(time), true));
    }
}
