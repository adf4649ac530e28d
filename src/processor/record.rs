//! Records a batch's decisions: timers, log entries, metrics and the process log.

use std::collections::HashMap;

use serde_json::json;

use super::{EvaluatedOrder, OrderProcessor};
use crate::Result;
use crate::domain::OrderId;
use crate::domain::policy::{Decision, IMPLAUSIBLE};
use crate::domain::timer::Timer;
use crate::mapping::orders::{self, OrderLookup};
use crate::storage::log::{self, Entry, Kind};
use crate::storage::timers::{self, TimerChange};

impl OrderProcessor {
    /// Stores decisions other than to release, and sets `is_stored` of each order.
    pub(super) async fn store_decisions(&self, orders: &mut [EvaluatedOrder<'_>]) -> Result<()> {
        self.store_decisions_with_entries(orders, &HashMap::new()).await
    }

    /// Also appends an order's entry in `entries` to the log, if its timer is changed.
    pub(super) async fn store_decisions_with_entries(
        &self,
        orders: &mut [EvaluatedOrder<'_>],
        entries: &HashMap<&OrderId, Entry>,
    ) -> Result<()> {
        let Some(now) = orders.iter().map(|order| order.reading.clock.now).max() else { return Ok(()) };
        self.log_paid_reopened_orders(orders).await?;
        orders.sort_by_key(|order| order.get_id());
        let is_changed = |order: &EvaluatedOrder<'_>| order.decision.get_timer() != order.stored.as_ref();
        let changes: Vec<_> =
            orders.iter().filter(|order| is_changed(order)).map(|order| to_timer_change(order, entries)).collect();
        let applied = timers::compare_and_swap(&self.store.db, &changes, now).await?;
        for (order, is_applied) in orders.iter_mut().filter(|order| is_changed(order)).zip(applied) {
            let is_covered = |timer: &Timer| order.stored.as_ref().is_some_and(|stored| timer.is_covered_by(stored));
            let is_redundant =
                order.decision.get_timer().is_none_or(is_covered) && !entries.contains_key(order.get_id());
            order.is_stored = is_applied || is_redundant;
        }
        self.report_decisions(orders.iter().filter(|order| order.is_stored));
        Ok(())
    }

    /// Records that a released order was announced again and then paid, so that `audit` sees no late payment.
    async fn log_paid_reopened_orders(&self, orders: &[EvaluatedOrder<'_>]) -> Result<()> {
        let mapping = &self.store.mapping;
        let is_reopened = |order: &&EvaluatedOrder<'_>| {
            matches!(order.decision, Decision::Settled(_))
                && order.previous_release.is_some_and(|release| release.is_older_than_announcement(&order.timer.facts))
        };
        let rows: Vec<_> = orders.iter().filter(is_reopened).filter_map(|order| order.lookup.as_row()).collect();
        let Some(paid) = mapping.paid.as_ref().filter(|_| !rows.is_empty() && !mapping.deletes_orders()) else {
            return Ok(());
        };
        let db = &self.store.db;
        db.write(async |conn| {
            let paid = orders::filter_by_condition(conn, mapping, &rows, paid).await?;
            let to_entry = |index: usize| Entry::new(&rows[index].id, Kind::Revived, &json!({ "reopened": true }));
            log::append(conn, orders[0].reading.clock.now, paid.into_iter().map(to_entry).collect()).await
        })
        .await
    }

    /// Counts and logs decisions that have been committed.
    pub(super) fn report_decisions<'a>(&self, orders: impl Iterator<Item = &'a EvaluatedOrder<'a>> + Clone) {
        self.metrics.record_decisions(
            orders.clone().map(|order| (order.get_trigger(), &order.decision, order.reading.clock.now)),
        );
        for order in orders.clone() {
            tracing::debug!(
                order_id = order.get_id().as_str(),
                trigger = order.get_trigger().as_str(),
                verdict = order.decision.as_str(),
                "evaluated"
            );
        }
        let find_first = |is_included: &dyn Fn(&EvaluatedOrder<'_>) -> bool| {
            let mut included = orders.clone().filter(|order| is_included(order));
            included.next().map(|first| (first, 1 + included.count()))
        };
        if let Some((first, count)) = find_first(&|order| order.is_due()) {
            tracing::info!(
                orders = count,
                first = first.get_id().as_str(),
                trigger = first.get_trigger().as_str(),
                "released"
            );
        }
        if let Some((first, count)) = find_first(&|order| matches!(order.decision, Decision::Park(_))) {
            tracing::warn!(
                orders = count,
                first = first.get_id().as_str(),
                reason = get_reason(first.decision.get_timer()),
                "parked"
            );
        }
        let has_become_implausible = |order: &EvaluatedOrder<'_>| {
            get_reason(order.decision.get_timer()) == Some(IMPLAUSIBLE)
                && get_reason(order.stored.as_ref()) != Some(IMPLAUSIBLE)
        };
        if let Some((first, count)) = find_first(&has_become_implausible) {
            tracing::warn!(
                orders = count,
                first = first.get_id().as_str(),
                "an order is not released yet, because {IMPLAUSIBLE}"
            );
        }
    }
}

fn get_reason(timer: Option<&Timer>) -> Option<&str> {
    timer?.schedule.reason.as_deref()
}

fn to_timer_change<'a>(order: &'a EvaluatedOrder<'_>, entries: &HashMap<&OrderId, Entry>) -> TimerChange<'a> {
    let new = order.decision.get_timer();
    // An id that matches no order is not logged, so that a flood of them stays bounded.
    let is_logged = matches!(order.decision, Decision::Park(_)) && !matches!(order.lookup, OrderLookup::Missing);
    let log_entry = is_logged.then(|| Entry::new(order.get_id(), Kind::Parked, &json!({ "reason": get_reason(new) })));
    let log_entry = log_entry.or_else(|| entries.get(order.get_id()).cloned());
    TimerChange { id: order.get_id(), expected: order.stored.as_ref(), new, log_entry }
}
