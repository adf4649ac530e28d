//! The alternative to a release in shadow mode: a log entry with what it would restore. It takes no lock.

use serde::Serialize;

use super::Release;
use super::record::Items;
use crate::Result;
use crate::db::Conn;
use crate::domain::format_rfc3339;
use crate::domain::redis::RedisChange;
use crate::mapping::stock;
use crate::storage::log::{Entry, Kind};

#[derive(Serialize)]
struct DecisionDetail<'a> {
    trigger: &'a str,
    due_at: Option<String>,
    restored: &'a Items<'a>,
    shortfall: &'a Items<'a>,
    redis: Vec<RedisChangeDetail<'a>>,
}

#[derive(Serialize)]
struct RedisChangeDetail<'a> {
    action: &'a str,
    command: &'a str,
    key: &'a str,
    element: Option<&'a str>,
    quantity: Option<i64>,
}

impl Release<'_> {
    /// Returns one entry for each order. A line counts as restored in full if its stock row exists.
    pub async fn make_shadow_entries(&self, conn: &mut Conn<'_>) -> Result<Vec<Entry>> {
        let mut quantities = Vec::new();
        for reservations in &self.reservations {
            let table = &reservations.restore.table;
            let found = stock::find_primary_keys(conn, table, &table.key, &Vec::from_iter(&reservations.rows)).await?;
            let lines = reservations.lines.iter();
            quantities.push(lines.map(|(line, row)| found[(*row)?].as_ref().map(|_| line.quantity)).collect());
        }
        let reports = self.build_reports(&quantities);
        let entries = self.orders.iter().zip(&reports).zip(&self.redis_changes).map(|((order, report), changes)| {
            let detail = DecisionDetail {
                trigger: order.trigger,
                due_at: order.due_at.map(format_rfc3339),
                restored: &report.restored,
                shortfall: &report.shortfall,
                redis: changes.iter().map(RedisChangeDetail::new).collect(),
            };
            Entry::new(&order.row.id, Kind::WouldRelease, &detail)
        });
        Ok(entries.collect())
    }
}

impl<'a> RedisChangeDetail<'a> {
    fn new(change: &'a RedisChange<'a>) -> Self {
        Self {
            action: change.action,
            command: change.command.as_str(),
            key: &change.key,
            element: change.element.as_deref(),
            quantity: change.command.is_increment().then_some(change.quantity),
        }
    }
}
