//! One order's timeline: why it was or was not released, and what stock was restored.

use serde::Serialize;

use super::unscheduled::{self, UnpaidOrder};
use crate::db::Conn;
use crate::domain::order::OrderHistory;
use crate::domain::pause::Clock;
use crate::domain::policy::{Decision, IMPLAUSIBLE};
use crate::domain::timer::{Lane, State, Timer};
use crate::domain::{OrderId, Time, format_rfc3339, shadow};
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderLookup};
use crate::processor::make_command_policy;
use crate::storage::log::{self, Kind, StoredEntry};
use crate::storage::outbox::backlog::{PendingDelivery, find_pending_deliveries};
use crate::storage::reminders::{self, Reminder};
use crate::storage::{Store, state, timers};
use crate::{Config, Result};

const MAX_ENTRIES: usize = 200;

#[derive(Debug, Serialize)]
pub struct Timeline {
    pub order_id: String,
    /// The order's status, in one sentence.
    pub summary: String,
    pub found: bool,
    pub unpaid: bool,
    /// `None` if `orders.paid` is not set.
    pub paid: Option<bool>,
    pub created_at: Option<Time>,
    /// Its deadline with the grace, while it is unpaid.
    pub due_at: Option<Time>,
    pub timer: Option<Timer>,
    /// Oldest first.
    pub log: Vec<StoredEntry>,
    /// Oldest first. Empty unless `release.remind_before` is set.
    pub reminders: Vec<Reminder>,
    pub pending_deliveries: Vec<PendingDelivery>,
}

impl Timeline {
    /// Whether this id has a row, a timer or a log entry.
    pub fn is_known(&self) -> bool {
        self.found || self.timer.is_some() || !self.log.is_empty()
    }
}

pub async fn read(store: &Store, config: &Config, id: &str) -> Result<Timeline> {
    let (mapping, policy) = (&store.mapping, make_command_policy(config, &store.mapping));
    let id = mapping.parse_id(id)?;
    let OrderRecords { clock, history, lookup, paid, timer, mut log, reminders, pending_deliveries } =
        store.db.read(async |conn| read_records(conn, mapping, &id).await).await?;

    let OrderHistory { previous_release: previous, extended_until } = history;
    let order = lookup.as_row().map(|row| row.order);
    let unpaid = order.is_some_and(|order| order.unpaid);
    let mut effective_timer = timer.clone().unwrap_or_else(|| Timer::new(clock.now));
    effective_timer.facts.not_before = effective_timer.facts.not_before.max(extended_until);
    let deadline = order
        .filter(|_| unpaid)
        .and_then(|order| policy.resolve_deadline(order, &effective_timer, previous, clock.now).deadline);
    let due = deadline.and_then(|deadline| Some(deadline.latest).max(effective_timer.facts.not_before));
    let is_reopened = previous.is_some_and(|release| release.is_older_than_announcement(&effective_timer.facts));
    let outcome = log.iter().map(|entry| entry.kind).find(|kind| matches!(kind, Kind::Released | Kind::Revived));
    let outcome = if is_reopened && paid == Some(true) { Some(Kind::Revived) } else { outcome };
    let explanation = match order.filter(|_| unpaid && effective_timer.schedule.state.get_lane() != Lane::Parked) {
        Some(order) => {
            let (facts, deadline) = (timer.as_ref().map(|timer| timer.facts), deadline.map(|deadline| deadline.latest));
            unscheduled::explain_order(store, config, UnpaidOrder { id: &id, order, facts, deadline }).await?
        }
        None => None,
    };
    // After a deletion, a row with the same id is another order.
    let outcome = outcome.filter(|_| !mapping.deletes_orders());
    let label = config.get_unpaid_label();
    let summary = match (&lookup, policy.evaluate_order(lookup.to_row_state(), &effective_timer, previous, clock)) {
        (OrderLookup::Unreadable(reason), _) => format!("It cannot be released: {reason}."),
        (OrderLookup::Missing, _) if mapping.deletes_orders() && previous.is_some() => {
            "It was released, which deleted its row.".into()
        }
        (OrderLookup::Missing, _) if mapping.filter.is_some() => {
            "No order that meets orders.filter has this id.".into()
        }
        (OrderLookup::Missing, _) if timer.is_some() => "A message named this id, but no order has it.".into(),
        (OrderLookup::Missing, _) => "No order has this id.".into(),
        (_, Decision::Settled(_)) => describe_settled_order(config, outcome, paid).into(),
        _ if let Some(decided_at) = shadow::get_decision_time(&effective_timer.schedule) => {
            format!("It is {label}. Shadow mode would have released it at {}.", format_rfc3339(decided_at))
        }
        (_, Decision::Wait(_) | Decision::Release(_)) if let Some(explanation) = explanation => explanation,
        (_, Decision::Wait(timer) | Decision::Park(timer)) => describe_waiting_order(&timer, due, label),
        (_, Decision::Release(_)) if timer.is_none() => {
            format!(
                "It is {label} and due, and no worker has evaluated it. Check that one runs, with `order-release status`."
            )
        }
        (_, Decision::Release(_)) => describe_waiting_order(&effective_timer, due, label),
    };
    log.reverse();
    let (found, created_at) = (order.is_some(), order.and_then(|order| order.created));
    Ok(Timeline {
        order_id: id.to_string(),
        summary,
        found,
        unpaid,
        paid,
        created_at,
        due_at: due,
        timer,
        log,
        reminders,
        pending_deliveries,
    })
}

/// Everything that is stored about one order.
struct OrderRecords {
    clock: Clock,
    history: OrderHistory,
    lookup: OrderLookup,
    paid: Option<bool>,
    timer: Option<Timer>,
    /// Newest first.
    log: Vec<StoredEntry>,
    reminders: Vec<Reminder>,
    pending_deliveries: Vec<PendingDelivery>,
}

async fn read_records(conn: &mut Conn<'_>, mapping: &Mapping, id: &OrderId) -> Result<OrderRecords> {
    let clock = state::read_clock(conn).await?;
    let history = log::find_histories(conn, &[id]).await?.remove(0);
    let lookup = orders::find_orders(conn, mapping, &[id]).await?.remove(0);
    let paid = match (&mapping.paid, lookup.as_row()) {
        (Some(paid), Some(row)) => Some(!orders::filter_by_condition(conn, mapping, &[row], paid).await?.is_empty()),
        _ => None,
    };
    let timer = timers::read(conn, &[id], None).await?.remove(0);
    let log = log::find_by_order(conn, id, MAX_ENTRIES).await?;
    let mut pending_deliveries = Vec::new();
    let reminders = if mapping.has_reminders() { reminders::read(conn, &[id]).await?.remove(0) } else { Vec::new() };
    let releases = log.iter().rev().filter(|entry| entry.kind == Kind::Released).map(|entry| (entry.at, false));
    for (at, is_reminder) in reminders.iter().map(|reminder| (reminder.at, true)).chain(releases).collect::<Vec<_>>() {
        for &destination in &mapping.destinations {
            if destination.receives_reminders() == is_reminder {
                pending_deliveries.extend(find_pending_deliveries(conn, destination, id, at).await?);
            }
        }
    }
    Ok(OrderRecords { clock, history, lookup, paid, timer, log, reminders, pending_deliveries })
}

fn describe_settled_order(config: &Config, outcome: Option<Kind>, paid: Option<bool>) -> &'static str {
    match (outcome, paid) {
        (Some(_), _) if !config.detects_late_payments() => "It was released.",
        (Some(Kind::Revived), _) if !config.restores_stock() => "It was released, and then revived: it is paid.",
        (Some(_), Some(true)) if !config.restores_stock() => {
            "It was released, and has since been marked paid. Refund it or reopen it."
        }
        (Some(Kind::Revived), _) => "It was released, and then revived: it is paid, with its stock.",
        (Some(_), Some(true)) => {
            "It was released, and has since been marked paid without its stock. Refund it or reserve the stock again."
        }
        (Some(_), _) => "It was released.",
        (None, _) if !config.detects_late_payments() => "It is not pending, so it will not be released.",
        (None, Some(true)) => "It is paid, so it will not be released.",
        (None, _) => "It is not unpaid, so it will not be released.",
    }
}

fn describe_waiting_order(timer: &Timer, due: Option<Time>, label: &str) -> String {
    match (timer.schedule.state, &timer.schedule.reason, due) {
        (State::Parked, Some(reason), _) => {
            format!("It is parked: {reason}. Fix the cause, then run `order-release parked replay`.")
        }
        (State::Dropped, ..) => "It was parked, and an operator dropped it. It will not be released.".into(),
        (_, Some(reason), _) if reason == IMPLAUSIBLE => {
            format!("It is {label} and not released yet, because {reason}.")
        }
        (_, _, None) => format!("It is {label}, and nothing has given it a deadline."),
        (_, Some(reason), _) => format!("It is {label} and past its deadline, but {reason}."),
        (_, None, Some(due)) => format!("It is {label}, and due at {}.", format_rfc3339(due)),
    }
}
