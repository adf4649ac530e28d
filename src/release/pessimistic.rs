//! Locks the stock first. It can therefore leave out blocked orders, and restore less than an order reserved.

use super::record::{self, RestoreReport};
use super::reservations::{LockedRows, RowState};
use super::{AlsoRunner, DirectRunner, Release, RestoredQuantities, StockRow};
use crate::Result;
use crate::db::{Conn, LockWait};
use crate::domain::Time;
use crate::domain::contention::BlockedOrder;
use crate::domain::event::OutboxEvent;
use crate::domain::redis::{RedisEntry, merge_changes};
use crate::mapping::stock;

/// A release that has locked the stock rows that it could.
pub struct LockedRelease<'a> {
    release: Release<'a>,
    /// One for each restore section.
    locked_rows: Vec<LockedRows>,
    /// For each order, whether another transaction holds one of its stock rows.
    pub(super) is_blocked: Vec<bool>,
}

pub struct AppliedRelease<'a> {
    release: Release<'a>,
    /// The orders that were released.
    indexes: Vec<usize>,
    quantities: RestoredQuantities,
}

impl<'a> Release<'a> {
    pub async fn lock_stock(self, conn: &mut Conn<'_>, wait: LockWait) -> Result<LockedRelease<'a>> {
        let (mut locked_rows, mut is_blocked) = (Vec::new(), vec![false; self.orders.len()]);
        for reservations in &self.reservations {
            let rows = reservations.lock(conn, wait).await?;
            for (line, row) in &reservations.lines {
                is_blocked[line.order] |= row.is_some_and(|row| rows.states[row] == RowState::Busy);
            }
            locked_rows.push(rows);
        }
        Ok(LockedRelease { release: self, locked_rows, is_blocked })
    }
}

impl<'a> LockedRelease<'a> {
    /// Whether another transaction held a stock row, however briefly.
    pub fn is_lock_contended(&self) -> bool {
        self.locked_rows.iter().any(|rows| rows.is_lock_contended)
    }

    /// For each order that is blocked, the stock rows that it needs.
    pub fn list_blocked_orders(&self) -> Vec<Option<BlockedOrder<StockRow>>> {
        let create_entry =
            |is_blocked: &bool| is_blocked.then(|| BlockedOrder { contended_rows: Vec::new(), other_rows: Vec::new() });
        let mut orders: Vec<_> = self.is_blocked.iter().map(create_entry).collect();
        for (section, (reservations, rows)) in self.release.reservations.iter().zip(&self.locked_rows).enumerate() {
            for (line, row) in &reservations.lines {
                if let (Some(order), Some(row)) = (&mut orders[line.order], *row) {
                    let keys = if rows.states[row] == RowState::Busy {
                        &mut order.contended_rows
                    } else {
                        &mut order.other_rows
                    };
                    keys.push((section, reservations.rows[row].clone()));
                }
            }
        }
        orders
    }

    /// Releases the orders that are not blocked. Returns `None`, with nothing written, if it cancels none.
    /// With `is_conditional`, the cancelling statement checks again that its one order is unpaid.
    pub async fn apply(
        self,
        conn: &mut Conn<'_>,
        now: Time,
        is_conditional: bool,
    ) -> Result<Option<AppliedRelease<'a>>> {
        let applied = self.write_shop_tables(conn, now, is_conditional, &mut DirectRunner).await?;
        if let Some(AppliedRelease { release, indexes, quantities }) = &applied {
            release.write_records(conn, indexes, quantities, now).await?;
        }
        Ok(applied)
    }

    /// [`Self::apply`] without the log and the outbox. A caller other than that one must roll back.
    pub async fn write_shop_tables(
        mut self,
        conn: &mut Conn<'_>,
        now: Time,
        is_conditional: bool,
        also_runner: &mut impl AlsoRunner,
    ) -> Result<Option<AppliedRelease<'a>>> {
        let indexes: Vec<_> = (0..self.is_blocked.len()).filter(|index| !self.is_blocked[*index]).collect();
        if !self.release.cancel_orders(conn, &indexes, now, is_conditional, also_runner).await? {
            return Ok(None);
        }
        let quantities = self.update_counters(conn, now).await?;
        Ok(Some(AppliedRelease { release: self.release, indexes, quantities }))
    }

    /// Restores the lines of the orders that are not blocked, one section after another.
    pub(super) async fn update_counters(&mut self, conn: &mut Conn<'_>, now: Time) -> Result<RestoredQuantities> {
        let (mapping, mut quantities) = (self.release.mapping, Vec::new());
        for (reservations, rows) in self.release.reservations.iter().zip(&mut self.locked_rows) {
            if !mapping.is_batchable {
                // An earlier step may have changed the rows since they were locked.
                *rows = reservations.lock(conn, LockWait::SessionDefault).await?;
            }
            let lines = reservations.lines.iter();
            let amounts =
                lines.map(|(line, row)| rows.restore_quantity(line, row.filter(|_| !self.is_blocked[line.order])));
            quantities.push(amounts.collect());
            let deltas: Vec<_> = rows.list_deltas().collect();
            stock::apply_deltas(conn, mapping, reservations.restore, &deltas, now).await?;
        }
        Ok(quantities)
    }
}

impl AppliedRelease<'_> {
    /// What was and was not restored, for each order.
    pub fn build_reports(&self) -> Vec<RestoreReport<'_>> {
        self.release.build_reports(&self.quantities)
    }

    /// The event of the order at `index`, with a new id.
    pub fn build_event(&self, index: usize, now: Time) -> OutboxEvent {
        let (Release { mapping, orders, .. }, event_id) = (&self.release, uuid::Uuid::new_v4().to_string());
        record::build_event(mapping, &orders[index], &self.build_reports()[index], &event_id, now)
    }

    /// The Redis commands of all released orders, without ids.
    pub fn build_redis_entries(&self) -> Vec<RedisEntry> {
        merge_changes(self.indexes.iter().flat_map(|index| &self.release.redis_changes[*index]), String::new)
    }
}
