//! Compares the decisions of shadow mode with what the shop did. It changes nothing.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::db::Conn;
use crate::domain::shadow::{self, OrderStatus, Outcome};
use crate::domain::{OrderId, Time, get_duration_between};
use crate::mapping::{Mapping, orders};
use crate::storage::log::{self, Kind, StoredEntry};
use crate::storage::shadow::ObservedDetail;
use crate::storage::{Store, state, timers};
use crate::{Error, Result};

const LOG_PAGE_SIZE: usize = 2000;

/// The part of the log to compare, and how.
#[derive(Debug, Clone, Copy)]
pub struct Scope {
    /// `None` for the whole log.
    pub period: Option<Duration>,
    pub max_log_entries: usize,
    pub tolerance: Duration,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// `None` if the tables are not in shadow mode now.
    pub shadow_since: Option<Time>,
    pub tolerance_seconds: f64,
    /// False if `Scope::max_log_entries` excluded older entries.
    #[serde(skip)]
    pub is_complete: bool,
    pub counts: BTreeMap<Outcome, usize>,
    /// The median `min_lead_seconds` of the orders that both cancelled.
    pub median_lead_seconds: Option<f64>,
    /// By outcome, and newest first within each.
    pub orders: Vec<ComparedOrder>,
}

#[derive(Debug, Serialize)]
pub struct ComparedOrder {
    pub order_id: String,
    pub outcome: Outcome,
    pub status: OrderStatus,
    /// When the worker would have released the order, or found it cancelled.
    pub at: Time,
    /// The bounds on how long it stayed unpaid after the decision. There is no upper one while it is unpaid.
    pub min_lead_seconds: f64,
    pub max_lead_seconds: Option<f64>,
    /// The detail of its `would_release` entry.
    pub decision: Option<Box<RawValue>>,
}

/// An order's status, which began between `unpaid_at` and `observed_at`.
#[derive(Debug, Clone, Copy)]
struct Observation {
    status: OrderStatus,
    unpaid_at: Time,
    observed_at: Time,
}

pub async fn compare_decisions(store: &Store, scope: Scope) -> Result<Comparison> {
    let clock = state::read_clock(&mut store.db.connect().await?).await?;
    let (mut orders, mut observations) = (Vec::new(), HashMap::new());
    let (mut cursor, mut entry_count) = (Some(i64::MAX), 0);
    while let Some(end_id) = cursor.filter(|_| entry_count < scope.max_log_entries) {
        let mut entries = store.db.read(async |conn| log::find_before(conn, end_id, LOG_PAGE_SIZE).await).await?;
        entries.retain(|entry| scope.period.is_none_or(|period| entry.at >= clock.now - period));
        (cursor, entry_count) = (entries.last().map(|entry| entry.id), entry_count + entries.len());

        // The log is read newest first, so an observation precedes its decision.
        let mut decisions = Vec::new();
        for entry in entries {
            match entry.kind {
                Kind::Observed => match parse_observation(&entry)? {
                    Some(observation) => drop(observations.insert(entry.order_id, observation)),
                    None => orders.push(ComparedOrder::from_early_cancellation(entry)),
                },
                Kind::WouldRelease => decisions.push((observations.remove(&entry.order_id), entry)),
                _ => {}
            }
        }
        store.db.read(async |conn| complete_observations(conn, &store.mapping, &mut decisions).await).await?;
        orders.extend(decisions.into_iter().map(|(observation, entry)| {
            let mut observation = observation.expect("each has been completed");
            if observation.status.is_cancellation(store.mapping.deletes_orders()) {
                observation.status = OrderStatus::Cancelled;
            }
            ComparedOrder::from_decision(entry, observation, scope.tolerance)
        }));
    }

    orders.sort_by_key(|order| (order.outcome, std::cmp::Reverse(order.at)));
    let list_orders = |outcome| orders.iter().filter(move |order| order.outcome == outcome);
    let mut leads: Vec<_> = list_orders(Outcome::BothCancelled).map(|order| order.min_lead_seconds).collect();
    leads.sort_by(f64::total_cmp);
    Ok(Comparison {
        shadow_since: clock.shadow_since,
        tolerance_seconds: scope.tolerance.as_secs_f64(),
        is_complete: cursor.is_none(),
        counts: Outcome::ALL.into_iter().map(|outcome| (outcome, list_orders(outcome).count())).collect(),
        median_lead_seconds: leads.get(leads.len() / 2).copied(),
        orders,
    })
}

/// Returns `None` if the order was settled before any decision.
fn parse_observation(entry: &StoredEntry) -> Result<Option<Observation>> {
    let ObservedDetail { status, unpaid_at } = serde_json::from_str(entry.detail.get())
        .map_err(|error| Error::Data(format!("log entry {} has an invalid detail: {error}", entry.id)))?;
    Ok(unpaid_at.map(|unpaid_at| Observation { status, unpaid_at, observed_at: entry.at }))
}

/// Reads the orders that no worker has observed as settled, or has observed without `orders.paid`.
async fn complete_observations(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    decisions: &mut [(Option<Observation>, StoredEntry)],
) -> Result<()> {
    let is_incomplete =
        |observation: Option<Observation>| observation.is_none_or(|logged| logged.status == OrderStatus::Settled);
    let incomplete: Vec<_> = decisions.iter_mut().filter(|(observation, _)| is_incomplete(*observation)).collect();
    let ids: Vec<_> = incomplete.iter().map(|(_, entry)| OrderId::from_stored(&entry.order_id)).collect();
    let ids = Vec::from_iter(&ids);
    let (read_from, timers) = (state::read_clock(conn).await?.now, timers::read(conn, &ids, None).await?);
    let lookups = orders::find_orders(conn, mapping, &ids).await?;
    let statuses = orders::read_statuses(conn, mapping, &Vec::from_iter(&lookups)).await?;
    let (histories, read_until) = (log::find_histories(conn, &ids).await?, state::read_clock(conn).await?.now);

    for ((((observation, entry), status), timer), history) in
        incomplete.into_iter().zip(statuses).zip(timers).zip(histories)
    {
        let released_at = history.previous_release.map(|release| release.released_at).filter(|time| *time > entry.at);
        let (status, unpaid_at, observed_at) = match (*observation, status, released_at) {
            (Some(logged), OrderStatus::Paid | OrderStatus::Cancelled, None) => {
                (status, logged.unpaid_at, logged.observed_at)
            }
            (Some(_), ..) => continue,
            (None, _, Some(released_at)) if status != OrderStatus::Paid => {
                (OrderStatus::Released, released_at, released_at)
            }
            (None, OrderStatus::Unpaid, _) => (status, read_from, read_until),
            (None, ..) => {
                let unpaid_at = timer.and_then(|timer| shadow::get_last_unpaid_time(&timer.schedule));
                (status, unpaid_at.unwrap_or(entry.at), read_until)
            }
        };
        *observation = Some(Observation { status, unpaid_at, observed_at });
    }
    Ok(())
}

impl Comparison {
    pub fn list_orders(&self, outcome: Outcome) -> impl Iterator<Item = &ComparedOrder> {
        self.orders.iter().filter(move |order| order.outcome == outcome)
    }

    pub fn has_disagreement(&self) -> bool {
        self.orders.iter().any(|order| order.outcome.is_disagreement())
    }
}

impl ComparedOrder {
    fn from_decision(entry: StoredEntry, observation: Observation, tolerance: Duration) -> Self {
        let Observation { status, unpaid_at, observed_at } = observation;
        let [min_lead, max_lead] = [unpaid_at, observed_at].map(|time| get_duration_between(entry.at, time));
        Self {
            order_id: entry.order_id,
            outcome: Outcome::classify(status, min_lead..=max_lead, tolerance),
            status,
            at: entry.at,
            min_lead_seconds: min_lead.as_secs_f64(),
            max_lead_seconds: (status != OrderStatus::Unpaid).then_some(max_lead.as_secs_f64()),
            decision: Some(entry.detail),
        }
    }

    fn from_early_cancellation(entry: StoredEntry) -> Self {
        Self {
            order_id: entry.order_id,
            outcome: Outcome::ShopFirst,
            status: OrderStatus::Cancelled,
            at: entry.at,
            min_lead_seconds: 0.0,
            max_lead_seconds: Some(0.0),
            decision: None,
        }
    }

    /// What the shop did, as a predicate whose subject is the order.
    pub fn describe_result(&self) -> String {
        let (min, max) = (self.min_lead_seconds, self.max_lead_seconds.unwrap_or_default());
        match self.status {
            _ if self.outcome == Outcome::ShopFirst => "was already cancelled when it became due".into(),
            OrderStatus::Unpaid => format!("is still unpaid {min:.1} s later"),
            OrderStatus::Paid => format!("was paid {min:.1} to {max:.1} s later"),
            OrderStatus::Cancelled => format!("was cancelled by the shop {min:.1} to {max:.1} s later"),
            OrderStatus::Settled => format!("stopped meeting orders.unpaid {min:.1} to {max:.1} s later"),
            OrderStatus::Deleted => format!("was deleted {min:.1} to {max:.1} s later"),
            OrderStatus::Released => format!("was released outside shadow mode {min:.1} s later"),
        }
    }
}

/// The heading of the orders with `outcome`, and what an operator should do about them.
pub fn describe_outcome(outcome: Outcome) -> (&'static str, Option<&'static str>) {
    match outcome {
        Outcome::Paid => (
            "paid afterwards",
            Some(
                "a live worker would have cancelled these first. Compare the window with the shop's, and set \
                 release.grace, orders.hold or payment_check.url. Shadow mode does not call the payment check. \
                 Stored timers keep their deadline, so stay in shadow mode for one full window after correcting it",
            ),
        ),
        Outcome::Missed => (
            "missed by the shop",
            Some(
                "if the shop's canceller is only slow or has lost these, none: going live releases those that are \
                 unpaid. If it spares them or has a longer window, correct orders.unpaid, orders.hold or the window. \
                 Stored timers keep their deadline, so stay in shadow mode for one full window after correcting it",
            ),
        ),
        Outcome::BothCancelled => ("both cancelled", None),
        Outcome::ShopFirst => ("shop cancelled first", None),
        Outcome::Unknown => (
            "unknown",
            Some(
                "if it was cancelled, the interval contains the tolerance: keep the worker running, or change \
                 --tolerance. Otherwise set orders.paid, to tell a payment from a cancellation. A named pipeline that \
                 restores nothing needs none",
            ),
        ),
        Outcome::Deleted => ("deleted", Some("check in the shop that these were cancelled, and not paid and archived")),
        Outcome::Released => ("released since", None),
        Outcome::Pending => ("pending", Some("run the audit again once the tolerance has elapsed")),
    }
}
