//! Describes when orders will be released, for `order list`. It takes no lock and writes nothing.

use serde::Serialize;

use super::{EvaluatedOrder, OrderProcessor};
use crate::Result;
use crate::domain::policy::Decision;
use crate::domain::timer::State;
use crate::domain::{OrderId, Time};

#[derive(Debug, Serialize)]
pub struct ScheduledOrder {
    pub order_id: OrderId,
    /// The state of its timer, or `waiting` if it has none.
    pub state: State,
    /// Its deadline with `release.grace`, or the end of its extension if that is later.
    pub due_at: Option<Time>,
    /// Why it is not released at `due_at`.
    pub reason: Option<String>,
}

impl OrderProcessor {
    /// Returns those of `ids` that are not settled, sorted by id.
    pub async fn find_scheduled_orders(&self, ids: Vec<OrderId>) -> Result<Vec<ScheduledOrder>> {
        let to_scheduled_order = |order: EvaluatedOrder<'_>| {
            let (row, timer) = (order.lookup.as_row().map(|row| row.order).unwrap_or_default(), &order.timer);
            let deadline =
                self.policy.resolve_deadline(row, timer, order.previous_release, order.reading.clock.now).deadline;
            (!matches!(order.decision, Decision::Settled(_))).then(|| ScheduledOrder {
                order_id: order.get_id().clone(),
                state: timer.schedule.state,
                due_at: deadline.and_then(|deadline| Some(deadline.latest).max(timer.facts.not_before)),
                reason: order.decision.get_timer().unwrap_or(timer).schedule.reason.clone(),
            })
        };
        self.inspect_orders(ids, to_scheduled_order).await
    }
}
