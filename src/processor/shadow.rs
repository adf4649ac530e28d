//! The alternative to the release transactions in shadow mode. It reads the shop's tables, and locks none of their rows.
//!
//! A log entry is written with the change of its order's timer, by compare-and-swap, so each is written once.

use std::collections::HashMap;

use super::{EvaluatedOrder, OrderProcessor, OrderRequests};
use crate::db::Conn;
use crate::domain::OrderId;
use crate::domain::event::Cause;
use crate::domain::policy::{Decision, ReleaseFailure};
use crate::domain::shadow::{self, OrderStatus};
use crate::domain::timer::State;
use crate::mapping::orders::{self, OrderLookup};
use crate::release::{DueOrder, Release};
use crate::storage::log::{self, Entry, Kind};
use crate::storage::shadow::ObservedDetail;
use crate::{Error, Fault, Result};

impl OrderProcessor {
    pub(super) async fn process_in_shadow<'a>(&self, orders: &[OrderRequests<'a>]) -> Result<Vec<EvaluatedOrder<'a>>> {
        let mut orders = self.read_and_evaluate(orders).await?;
        if orders.iter().any(|order| order.reading.clock.shadow_since.is_none()) {
            return Err(Error::Unavailable("a live worker has ended shadow mode".into()));
        }
        orders.iter_mut().for_each(keep_recorded_decision);
        if self.policy.deletes_orders {
            orders.iter_mut().for_each(settle_deleted_order);
        }
        let entries = self.read_log_entries(&mut orders).await?;
        let mut decided_ids = Vec::new();
        for order in orders.iter_mut().filter(|order| order.is_due()) {
            let now = order.reading.clock.now;
            order.decision = Decision::Wait(order.timer.with_schedule(shadow::schedule_check(now, now)));
            decided_ids.push(order.get_id());
        }
        self.store_decisions_with_entries(&mut orders, &entries).await?;

        decided_ids.sort_unstable();
        let is_recorded =
            |order: &&EvaluatedOrder<'_>| order.is_stored && decided_ids.binary_search(&order.get_id()).is_ok();
        let recorded: Vec<_> = orders.iter().filter(is_recorded).collect();
        self.metrics.shadow_decisions.inc_by(recorded.len() as u64);
        if let Some(first) = recorded.first() {
            tracing::info!(orders = recorded.len(), first = first.get_id().as_str(), "would release");
        }
        Ok(orders)
    }

    /// An order whose entry cannot be read is isolated by bisection. If it is due, it fails as its release would.
    async fn read_log_entries<'a>(&self, orders: &mut [EvaluatedOrder<'a>]) -> Result<HashMap<&'a OrderId, Entry>> {
        let (mut entries, mut parts) = (HashMap::new(), vec![orders]);
        while let Some(part) = parts.pop() {
            let read_entries = self.store.db.read(async |conn| {
                let decisions = self.read_decision_entries(conn, part).await?;
                Ok(decisions.into_iter().chain(self.read_observed_entries(conn, part).await?))
            });
            match (read_entries.await, part) {
                (Ok(part_entries), _) => entries.extend(part_entries),
                (Err(error), _) if error.fault() != Fault::Rows => return Err(error),
                (Err(error), [order]) => {
                    if let Decision::Release(due) = order.decision {
                        let failure = ReleaseFailure::Failed(error.to_string());
                        order.decision =
                            self.policy.evaluate_failure(&failure, &order.timer, due, order.reading.clock.now);
                    }
                }
                (Err(_), part) => parts.extend(part.chunks_mut(part.len().div_ceil(2))),
            }
        }
        Ok(entries)
    }

    async fn read_decision_entries<'a>(
        &self,
        conn: &mut Conn<'_>,
        orders: &[EvaluatedOrder<'a>],
    ) -> Result<Vec<(&'a OrderId, Entry)>> {
        let (mut ids, mut due_orders) = (Vec::new(), Vec::new());
        for order in orders {
            if let (Decision::Release(due_at), OrderLookup::Row(row)) = (&order.decision, &order.lookup) {
                let (trigger, timer) = (order.get_trigger().as_str(), Some(&order.timer));
                due_orders.push(DueOrder { row, cause: Cause::Expired, trigger, due_at: Some(*due_at), timer });
                ids.push(order.get_id());
            }
        }
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let release = Release::read(conn, &self.store.mapping, &due_orders).await?;
        Ok(ids.into_iter().zip(release.make_shadow_entries(conn).await?).collect())
    }

    /// Records how the shop settled each order that has a decision, and each that it cancelled before one.
    async fn read_observed_entries<'a>(
        &self,
        conn: &mut Conn<'_>,
        orders: &[EvaluatedOrder<'a>],
    ) -> Result<Vec<(&'a OrderId, Entry)>> {
        let is_settled =
            |order: &&EvaluatedOrder<'_>| matches!(order.decision, Decision::Settled(_)) && order.stored.is_some();
        let settled: Vec<_> = orders.iter().filter(is_settled).collect();
        let lookups: Vec<_> = settled.iter().map(|order| &order.lookup).collect();
        let statuses = orders::read_statuses(conn, &self.store.mapping, &lookups).await?;
        // A timer can outlast an observation, or be created again by a late message.
        let ids: Vec<_> = settled.iter().map(|order| order.get_id()).collect();
        let has_entries = log::has_shadow_entries(conn, &ids).await?;
        let to_entry = |((order, status), has_entry): ((&EvaluatedOrder<'a>, OrderStatus), bool)| {
            let unpaid_at = shadow::get_last_unpaid_time(&order.timer.schedule);
            let is_cancelled_first = status.is_cancellation(self.policy.deletes_orders)
                && order.decision.get_timer().is_none()
                && !has_entry;
            let entry = || Entry::new(order.get_id(), Kind::Observed, &ObservedDetail { status, unpaid_at });
            (unpaid_at.is_some() || is_cancelled_first).then(|| (order.get_id(), entry()))
        };
        Ok(settled.into_iter().zip(statuses).zip(has_entries).filter_map(to_entry).collect())
    }
}

/// A live worker would have released the order, so no later hold, pause, grace or deadline changes its decision.
fn keep_recorded_decision(order: &mut EvaluatedOrder<'_>) {
    let Some(decided_at) = shadow::get_decision_time(&order.timer.schedule) else { return };
    order.decision = match (&order.lookup, &order.decision) {
        (OrderLookup::Missing, _) => Decision::Settled(None),
        (_, Decision::Settled(_)) => return,
        _ => Decision::Wait(order.timer.with_schedule(shadow::schedule_check(decided_at, order.reading.clock.now))),
    };
}

/// With `orders.delete` the shop cancels by deleting too, and no log entry explains the missing row of a due order.
fn settle_deleted_order(order: &mut EvaluatedOrder<'_>) {
    let state = order.decision.get_timer().map(|timer| timer.schedule.state);
    if matches!(state, Some(State::Missing | State::Orphaned)) {
        order.decision = Decision::Settled(None);
    }
}
