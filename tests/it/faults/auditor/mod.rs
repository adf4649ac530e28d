//! Checks the workload's history against snapshots of the database and Redis. It shares no code with the worker.

mod redis;

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use super::history::{
    Channel, Event, History, INITIAL_STOCK, Order, SKU_COUNT, format_order_id, format_sku, parse_order_index,
};
use super::redis::RedisSnapshot;
use super::snapshot::{Change, DatabaseSnapshot, Reopening, Row};

#[derive(Default)]
pub struct Audit {
    /// The failing cases of each violated invariant.
    pub violations: BTreeMap<&'static str, Vec<String>>,
    /// The number of orders with each outcome.
    outcome_counts: BTreeMap<&'static str, usize>,
    /// For each order that a worker released: the milliseconds after its due time, and the order's index.
    lateness: Vec<(i64, usize)>,
    /// The maximum delay of a release or its event after both its due time and the last fault: in the recovery phase,
    /// and after the full outage.
    recovery: [i64; 2],
    allowed_recovery: i64,
}

impl Audit {
    pub fn run(history: &History, snapshot: &DatabaseSnapshot, redis: &RedisSnapshot, allowed_recovery: i64) -> Self {
        let mut audit = Self { allowed_recovery, ..Self::default() };
        let events = audit.group_events_by_order(history);
        for (index, ((order, row), events)) in history.orders.iter().zip(&snapshot.orders).zip(events).enumerate() {
            let reopened_at = row.reopening.as_ref().map_or(i64::MIN, |reopening| reopening.at);
            let (earlier_events, events): (Vec<_>, Vec<_>) =
                events.into_iter().partition(|event| event.released_at <= reopened_at);
            if let Some((predecessor, reopening)) = order.predecessor.as_ref().zip(row.reopening.as_ref()) {
                audit.check_order(index, history, predecessor, &reopening.predecessor, &earlier_events);
                audit.count_outcome(if reopening.reuses_id { "id reused" } else { "reopened" });
                let is_distinct =
                    earlier_events.iter().all(|earlier| events.iter().all(|event| event.event_id != earlier.event_id));
                audit.check("no two releases share an event id", is_distinct, || format_order_id(index));
            }
            audit.check_order(index, history, order, row, &events);
        }
        audit.check_stock(history, snapshot);
        audit.check_redis(history, snapshot, redis);
        for (body, _) in history.unreadable.iter().filter(|(_, sent)| *sent > history.last_message_loss_at) {
            audit
                .check("an unreadable message is kept", snapshot.unreadable.contains(body.as_bytes()), || body.clone());
        }
        audit.lateness.sort_unstable();
        audit
    }

    fn check(&mut self, invariant: &'static str, holds: bool, case: impl FnOnce() -> String) {
        if !holds {
            self.violations.entry(invariant).or_default().push(case());
        }
    }

    fn count_outcome(&mut self, outcome: &'static str) {
        *self.outcome_counts.entry(outcome).or_default() += 1;
    }

    fn check_order(&mut self, index: usize, history: &History, order: &Order, row: &Row, events: &[&Event]) {
        self.check_status(&format_order_id(index), order, row);
        self.check_timing(index, history, order, row, events);
        self.check_records(&format_order_id(index), order, row, events);
    }

    fn group_events_by_order<'a>(&mut self, history: &'a History) -> Vec<Vec<&'a Event>> {
        let mut by_order = vec![Vec::new(); history.orders.len()];
        let mut seen = HashSet::new();
        for event in &history.events {
            match parse_order_index(&event.order_id).and_then(|index| by_order.get_mut(index)) {
                Some(events) => {
                    let is_unique = seen.insert(&event.event_id) || !events.is_empty();
                    self.check("no two releases share an event id", is_unique, || event.event_id.clone());
                    events.push(event);
                }
                None => self.check("no event lacks a release", false, || event.order_id.clone()),
            }
        }
        by_order
    }

    fn check_status(&mut self, name: &str, order: &Order, row: &Row) {
        let case = || format!("{name} is {:?} after {:?}", row.status, row.changes);
        let was_paid = order.paid || row.changes.iter().any(|change| change.to == "paid");
        self.check("a paid order stays paid", !was_paid || row.status == "paid", case);
        let is_settled_once = match &row.changes[..] {
            [] => row.status == "pending",
            [change] => change.from == "pending" && change.to == row.status,
            _ => false,
        };
        self.check("an order is settled once", is_settled_once, case);
        let parked = row.parked || row.log.iter().any(|kind| kind == "parked");
        self.check("no healthy order is parked", !parked || may_be_parked(order, row), case);

        let outcome = match row.changes.first() {
            None => "left unpaid",
            Some(change) if change.is_worker_account() => "released",
            Some(change) if change.to == "paid" => "paid",
            Some(_) => "cancelled by the buyer",
        };
        self.count_outcome(outcome);
        *self.outcome_counts.entry("extended first").or_default() += usize::from(order.extended_until > 0);
    }

    fn check_timing(&mut self, index: usize, history: &History, order: &Order, row: &Row, events: &[&Event]) {
        let (name, known) = (format_order_id(index), history.has_stored_deadline(order));
        self.check("a due order is released", !known || row.status != "pending", || name.to_owned());
        let Some(Change { at, .. }) = row.changes.iter().find(|change| change.is_worker_account()) else { return };

        let stored_due = order.stored_deadline.filter(|stored| stored.seen_at <= *at).map(|stored| stored.due);
        if stored_due.is_some() {
            self.count_outcome("released by a second message");
        }
        let earliest = row.deadline.or(stored_due).or(order.earliest_due).map(|due| due.max(order.extended_until));
        let case = || format!("{name} was released at {at}, and due at {earliest:?}");
        self.check("no release is early", earliest.is_some_and(|due| due <= *at), case);
        if let Some(due) = row.deadline.or(order.confirmed_due).filter(|_| known) {
            let due = due.max(order.maybe_extended_until);
            let (phase, recovered_at) = if due <= history.recovery_started_at {
                (0, history.recovery_started_at)
            } else {
                (1, history.outage_ended_at)
            };
            let recovery_ms =
                find_amqp_event(events).map_or(*at, |event| event.received.max(*at)) - due.max(recovered_at);
            self.check("releases catch up in time", recovery_ms <= self.allowed_recovery, || {
                format!("{name} took {recovery_ms} ms")
            });
            self.recovery[phase] = self.recovery[phase].max(recovery_ms);
            self.lateness.push(((at - due).max(0), index));
        }
    }

    fn check_records(&mut self, name: &str, order: &Order, row: &Row, events: &[&Event]) {
        let release = find_release(row);
        let is_expected = |kind: &str| match kind {
            "parked" => may_be_parked(order, row),
            "revived" => row.status == "paid" && row.reopening.as_deref().is_some_and(was_released),
            _ => kind == "extended",
        };
        let logged: Vec<_> = row.log.iter().filter(|kind| !is_expected(kind)).collect();
        let expected = release.map_or(&[][..], |_| &["released"]);
        self.check("the log has each release once", logged == expected, || format!("{name} has {logged:?}"));

        let Some(release) = release else {
            return self.check("no event lacks a release", events.is_empty(), || name.to_owned());
        };
        self.check("a release has its event", find_amqp_event(events).is_some(), || name.to_owned());
        let is_accepted =
            events.iter().any(|event| matches!(event.channel, Channel::Webhook { is_accepted: true, .. }));
        self.check("the webhook has accepted each event", is_accepted, || name.to_owned());
        let is_unsigned = events.iter().any(|event| matches!(event.channel, Channel::Webhook { is_signed: false, .. }));
        self.check("a webhook request has a valid signature", !is_unsigned, || name.to_owned());
        let mut items = BTreeMap::new();
        for (sku_index, quantity) in &order.lines {
            *items.entry(format_sku(*sku_index)).or_insert(0) += quantity;
        }
        let items: Vec<_> = items.into_iter().collect();
        let cause = if release.is_worker_account() { "expired" } else { "cancelled" };
        for event in events {
            let has_same_id = event.event_id == events[0].event_id && event.message_id == event.event_id;
            self.check("a release has one event id", has_same_id, || name.to_owned());
            let case = || format!("{name} has {} and {:?}", event.cause, event.items);
            self.check("an event has the correct cause and items", event.cause == cause && event.items == items, case);
        }
    }

    fn check_stock(&mut self, history: &History, snapshot: &DatabaseSnapshot) {
        let mut expected = vec![(INITIAL_STOCK, 0); SKU_COUNT];
        for (order, row) in history.orders.iter().zip(&snapshot.orders).filter(|(_, row)| row.status != "cancelled") {
            for (sku_index, quantity) in &order.lines {
                expected[*sku_index].0 -= quantity;
                expected[*sku_index].1 += if row.status == "pending" { *quantity } else { 0 };
            }
        }
        for (sku_index, expected) in expected.into_iter().enumerate() {
            let actual = snapshot.stock[&format_sku(sku_index)];
            self.check("stock adds up", actual == expected, || {
                format!("{} has {actual:?}, expected {expected:?}", format_sku(sku_index))
            });
        }
    }

    /// Returns the maximum lateness in milliseconds, and the index of that order.
    pub fn get_max_lateness(&self) -> Option<(i64, usize)> {
        self.lateness.last().copied()
    }

    /// Returns whether every outcome occurred at least once. Otherwise the run did not test that outcome.
    pub fn has_every_outcome(&self) -> bool {
        let outcome_counts = [
            "released",
            "paid",
            "cancelled by the buyer",
            "extended first",
            "reopened",
            "id reused",
            "released by a second message",
        ];
        outcome_counts.iter().all(|outcome| self.outcome_counts.get(outcome).is_some_and(|count| *count > 0))
    }
}

/// The shop's own SQL cancels without a log entry, an event or a change in Redis. The worker and the library write all three.
fn find_release(row: &Row) -> Option<&Change> {
    row.changes.iter().find(|change| change.to == "cancelled" && change.account != "shop")
}

fn find_amqp_event<'a>(events: &[&'a Event]) -> Option<&'a Event> {
    events.iter().copied().find(|event| matches!(event.channel, Channel::Amqp))
}

fn was_released(reopening: &Reopening) -> bool {
    reopening.predecessor.changes.iter().any(Change::is_worker_account)
}

/// An order that a worker released and the shop reopened is parked until its new message is stored.
fn may_be_parked(order: &Order, row: &Row) -> bool {
    !order.deadline_in_row
        && row.reopening.as_deref().is_some_and(|reopening| !reopening.reuses_id && was_released(reopening))
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (outcome, count) in &self.outcome_counts {
            writeln!(f, "{outcome}: {count}")?;
        }
        if let Some((longest, _)) = self.get_max_lateness() {
            let [median, p99] = [50, 99].map(|percentile| self.lateness[self.lateness.len() * percentile / 100].0);
            writeln!(f, "lateness in ms: median {median}, 99% {p99}, longest {longest}")?;
        }
        writeln!(
            f,
            "recovery in ms: {} in the recovery phase, {} after the full outage",
            self.recovery[0], self.recovery[1]
        )?;
        for (invariant, cases) in &self.violations {
            writeln!(f, "VIOLATED {} times: {invariant}. {}", cases.len(), cases[..cases.len().min(3)].join("; "))?;
        }
        write!(f, "violations: {}", self.violations.values().map(Vec::len).sum::<usize>())
    }
}
