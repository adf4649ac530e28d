//! The release of locked orders: `cancel`, `also`, `delete`, then each restore section, with the log and the events.
//!
//! Both strategies write the shop's tables in that order. They differ in when they lock the stock rows: `optimistic`
//! last, `pessimistic` first. Each step consumes the previous one's value, so the compiler checks their order.

mod also;
mod optimistic;
mod pessimistic;
mod record;
pub mod reservations;
mod shadow;

use rust_decimal::Decimal;

use crate::db::Conn;
use crate::domain::Time;
use crate::domain::event::Cause;
use crate::domain::redis::RedisChange;
use crate::domain::timer::Timer;
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderRow};
use crate::mapping::table::Key;
use crate::{Error, Result};
pub use also::{AlsoRunner, DirectRunner};
use record::RestoreReport;
use reservations::Reservations;

/// An order that is locked, and unpaid under that lock.
pub struct DueOrder<'a> {
    pub row: &'a OrderRow,
    pub cause: Cause,
    /// What led to the release, and when it became due, for the log.
    pub trigger: &'static str,
    pub due_at: Option<Time>,
    /// `None` if it has no timer and no message.
    pub timer: Option<&'a Timer>,
}

/// The index of a restore section, and the primary key of a row of its table.
pub type StockRow = (usize, Key);

/// For each restore section and each of its lines, the restored quantity, or `None` if the line has no stock row.
type RestoredQuantities = Vec<Vec<Option<Decimal>>>;

pub struct Release<'a> {
    mapping: &'a Mapping,
    orders: &'a [DueOrder<'a>],
    /// One for each restore section.
    reservations: Vec<Reservations<'a>>,
    /// One list for each order.
    redis_changes: Vec<Vec<RedisChange<'a>>>,
}

impl<'a> Release<'a> {
    /// Reads what the orders have reserved.
    pub async fn read(conn: &mut Conn<'_>, mapping: &'a Mapping, orders: &'a [DueOrder<'a>]) -> Result<Self> {
        let ids: Vec<_> = orders.iter().map(|order| &order.row.id).collect();
        let mut reservations = Vec::new();
        for restore in &mapping.restores {
            reservations.push(Reservations::read(conn, restore, &ids).await?);
        }
        let mut redis_changes = vec![Vec::new(); orders.len()];
        for action in &mapping.redis_actions {
            for (index, change) in action.read_changes(conn, &ids).await? {
                redis_changes[index].push(change);
            }
        }
        Ok(Self { mapping, orders, reservations, redis_changes })
    }

    pub fn list_reservations(&self) -> &[Reservations<'a>] {
        &self.reservations
    }

    /// Runs `cancel`, `also` and `delete` for the orders at `indexes`. Returns false if it cancelled none.
    async fn cancel_orders(
        &self,
        conn: &mut Conn<'_>,
        indexes: &[usize],
        now: Time,
        is_conditional: bool,
        also_runner: &mut impl AlsoRunner,
    ) -> Result<bool> {
        let mapping = self.mapping;
        let rows: Vec<_> = indexes.iter().map(|index| self.orders[*index].row).collect();
        if rows.is_empty() || !change_status(conn, mapping, &rows, is_conditional, now).await? {
            return Ok(false);
        }
        for row in rows {
            for also in row.list_also_statements(mapping) {
                also_runner.run_statement(conn, mapping, also, row, now).await?;
            }
            if mapping.deletes_orders() {
                delete_order(conn, mapping, row).await?;
            }
        }
        Ok(true)
    }

    /// Writes the log entries and the events of the orders at `indexes`.
    async fn write_records(
        &self,
        conn: &mut Conn<'_>,
        indexes: &[usize],
        quantities: &RestoredQuantities,
        now: Time,
    ) -> Result<()> {
        let reports = self.build_reports(quantities);
        let released: Vec<_> = indexes.iter().map(|index| (&self.orders[*index], &reports[*index])).collect();
        record::write(conn, self.mapping, &released, now).await
    }

    /// Returns one report for each order.
    fn build_reports(&self, quantities: &RestoredQuantities) -> Vec<RestoreReport<'_>> {
        let mut reports: Vec<_> = self.redis_changes.iter().map(|changes| RestoreReport::new(changes)).collect();
        for (reservations, quantities) in self.reservations.iter().zip(quantities) {
            for ((line, _), quantity) in reservations.lines.iter().zip(quantities) {
                reports[line.order].add_line(reservations, line, *quantity);
            }
        }
        reports
    }
}

/// Fails unless it deletes exactly one row, because only then may the order's stock be restored.
async fn delete_order(conn: &mut Conn<'_>, mapping: &Mapping, row: &OrderRow) -> Result<()> {
    let mut params = conn.params();
    match conn.execute(orders::build_delete_sql(&mut params, mapping, Some(row)), params).await? {
        1 => Ok(()),
        row_count => Err(Error::Data(format!(
            "orders.delete deleted {row_count} rows instead of 1. Check orders.also, and the table's triggers"
        ))),
    }
}

/// Fails unless each order's status changes exactly once, because only then may its stock be restored.
async fn change_status(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    rows: &[&OrderRow],
    is_conditional: bool,
    now: Time,
) -> Result<bool> {
    let Some(cancel) = &mapping.cancel else { return Ok(true) };
    let mut params = conn.params();
    let changed =
        conn.execute(orders::build_cancel_sql(&mut params, mapping, cancel, rows, is_conditional, now), params).await?;
    if is_conditional && changed == 0 {
        return Ok(false);
    }
    if changed != rows.len() as u64 {
        return Err(Error::Data(format!("orders.cancel changed {changed} rows instead of {}", rows.len())));
    }
    if !mapping.is_built_in && !orders::filter_by_condition(conn, mapping, rows, &mapping.unpaid).await?.is_empty() {
        return Err(Error::Data(
            "the order still meets orders.unpaid after orders.cancel, so it could be released twice".into(),
        ));
    }
    Ok(true)
}
