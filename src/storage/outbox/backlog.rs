//! The read-only queries that report what a destination has not accepted.

use serde::{Deserialize, Serialize};

use super::{get_table, parse_entries};
use crate::Result;
use crate::db::Conn;
use crate::domain::destination::Destination;
use crate::domain::{Time, get_duration_between};

/// The undelivered entries of one destination.
#[derive(Debug, Clone, Serialize)]
pub struct Backlog {
    /// Entries that are not parked.
    pub pending: i64,
    pub oldest_pending_seconds: f64,
    /// The error of the oldest pending row that has failed.
    pub last_error: Option<String>,
    pub parked: i64,
}

/// A row with entries of one order.
#[derive(Debug, Serialize)]
pub struct PendingDelivery {
    pub destination: Destination,
    pub released_at: Time,
    pub parked: bool,
    /// The row's error, which may be that of another order in the same release transaction.
    pub last_error: Option<String>,
}

/// The fields in which an entry names its orders.
#[derive(Deserialize)]
#[serde(untagged)]
enum EntryOrders {
    Event { body: EventOrder },
    Merged { order_ids: Vec<String> },
}

#[derive(Deserialize)]
struct EventOrder {
    order_id: String,
}

pub async fn read_backlog(conn: &mut Conn<'_>, destination: Destination, now: Time) -> Result<Backlog> {
    let table = conn.namespace.qualify(get_table(destination));
    let sum_sizes = |condition| conn.dialect.as_integer(&format!("SUM(CASE WHEN {condition} THEN size ELSE 0 END)"));
    let is_pending = "claimed_until IS NOT NULL";
    let sql = format!(
        "SELECT {}, MIN(CASE WHEN {is_pending} THEN at END), \
         (SELECT last_error FROM {table} WHERE {is_pending} AND last_error IS NOT NULL ORDER BY id LIMIT 1), {} \
         FROM {table}",
        sum_sizes(is_pending),
        sum_sizes("claimed_until IS NULL"),
    );
    let row = conn.fetch_one(sql, conn.params()).await?;
    Ok(Backlog {
        pending: row.int(0)?,
        oldest_pending_seconds: get_duration_between(row.get_optional_time(1)?.unwrap_or(now), now).as_secs_f64(),
        last_error: row.get_optional_text(2)?.map(str::to_owned),
        parked: row.int(3)?,
    })
}

/// Finds the rows with entries of the release of `order_id` at `released_at`.
pub async fn find_pending_deliveries(
    conn: &mut Conn<'_>,
    destination: Destination,
    order_id: &str,
    released_at: Time,
) -> Result<Vec<PendingDelivery>> {
    let (table, mut params) = (conn.namespace.qualify(get_table(destination)), conn.params());
    let sql = format!(
        "SELECT events, claimed_until, last_error, id FROM {table} WHERE at = {} ORDER BY id",
        params.time(released_at)
    );
    let contains_order_id = |entry: &EntryOrders| match entry {
        EntryOrders::Event { body } => body.order_id == order_id,
        EntryOrders::Merged { order_ids } => order_ids.iter().any(|id| id == order_id),
    };
    let mut deliveries = Vec::new();
    for row in conn.fetch(sql, params).await? {
        let entries: Vec<EntryOrders> = parse_entries(row.text(0)?, &table, row.int(3)?)?;
        if entries.iter().any(contains_order_id) {
            let (parked, last_error) = (row.get_optional_int(1)?.is_none(), row.get_optional_text(2)?);
            deliveries.push(PendingDelivery {
                destination,
                released_at,
                parked,
                last_error: last_error.map(Into::into),
            });
        }
    }
    Ok(deliveries)
}

impl std::fmt::Display for PendingDelivery {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let state = if self.parked { "is parked" } else { "is pending" };
        write!(f, "Delivery to {} {state}", self.destination.get_name())?;
        self.last_error.iter().try_for_each(|error| write!(f, ": {error}"))
    }
}
