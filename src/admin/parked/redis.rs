//! Lists, replays and drops the parked rows of the Redis outbox.

use serde_json::json;

use super::{Action, ParkedEntry, ParkedKind};
use crate::Result;
use crate::admin::Operator;
use crate::db::Conn;
use crate::domain::destination::Destination;
use crate::domain::redis::RedisEntry;
use crate::domain::{OrderId, Time};
use crate::storage::log::{self, Entry, Kind};
use crate::storage::outbox;

/// Precedes the row's id in what an operator sees.
const ID_PREFIX: &str = "redis-";

pub async fn list_entries(conn: &mut Conn<'_>, limit: usize) -> Result<Vec<ParkedEntry>> {
    let to_entry = |(id, released_at, reason)| ParkedEntry {
        id: format!("{ID_PREFIX}{id}"),
        kind: ParkedKind::Redis,
        reason,
        parked_at: None,
        due_at: Some(released_at),
        body: None,
        body_bytes: None,
    };
    Ok(outbox::list_parked_rows(conn, Destination::Redis, limit).await?.into_iter().map(to_entry).collect())
}

/// Returns the `ids` that named a parked row. A replayed entry keeps its marker, and gets a new deadline.
pub async fn apply_action(
    conn: &mut Conn<'_>,
    action: Action,
    ids: &[OrderId],
    by: Operator,
    now: Time,
) -> Result<Vec<String>> {
    let mut handled_ids = Vec::new();
    for id in ids {
        let Some(row_id) = id.strip_prefix(ID_PREFIX).and_then(|digits| digits.parse().ok()) else { continue };
        let row = outbox::remove_parked_row::<RedisEntry>(conn, Destination::Redis, row_id).await?;
        let Some((released_at, mut entries)) = row else { continue };
        match action {
            Action::Replay => {
                entries.iter_mut().for_each(|entry| entry.deadline = None);
                outbox::insert_row(conn, Destination::Redis, released_at, &entries).await?;
            }
            Action::Drop => {
                let (order_ids, detail) =
                    (entries.iter().flat_map(|entry| &entry.order_ids), json!({ "by": by, "ids": [id.as_str()] }));
                log::append(
                    conn,
                    now,
                    order_ids.map(|order_id| Entry::new(order_id, Kind::Dropped, &detail)).collect(),
                )
                .await?;
            }
        }
        handled_ids.push(id.to_string());
    }
    Ok(handled_ids)
}
