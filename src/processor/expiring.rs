//! Reads the deadlines of unpaid orders for reminders. It takes no lock and writes nothing.

use super::{EvaluatedOrder, OrderProcessor};
use crate::Result;
use crate::domain::order::OrderHistory;
use crate::domain::pause::Clock;
use crate::domain::reminder::compute_expires_at;
use crate::domain::{OrderId, Time};
use crate::mapping::orders::{OrderLookup, OrderRow};

/// An order that was unpaid at `clock.now`, which is before `expires_at`.
pub struct ExpiringOrder {
    pub row: OrderRow,
    pub expires_at: Time,
    pub clock: Clock,
}

impl OrderProcessor {
    /// Returns those of `ids` that are unpaid and have a deadline in the future, sorted by id.
    pub async fn find_expiring_orders(&self, ids: Vec<OrderId>) -> Result<Vec<ExpiringOrder>> {
        let to_expiring_order = |order: EvaluatedOrder<'_>| {
            let (OrderLookup::Row(row), clock) = (order.lookup, order.reading.clock) else { return None };
            let history =
                OrderHistory { previous_release: order.previous_release, extended_until: order.extended_until };
            let expires_at = compute_expires_at(&self.policy.deadlines, row.order, &order.timer, history, clock.now)?;
            Some(ExpiringOrder { row, expires_at, clock })
        };
        self.inspect_orders(ids, to_expiring_order).await
    }
}
