//! The log entries and the events of a release.

use std::collections::BTreeMap;

use rust_decimal::Decimal;
use serde::Serialize;

use super::DueOrder;
use super::reservations::Reservations;
use crate::Result;
use crate::db::Conn;
use crate::domain::destination::Destination;
use crate::domain::event::{Cause, Event, Field, Object, OutboxEvent, ReleaseTrace};
use crate::domain::redis::{RedisChange, merge_changes};
use crate::domain::{Time, format_rfc3339};
use crate::mapping::Mapping;
use crate::mapping::lines::Line;
use crate::storage::log::{self, Entry, Kind};
use crate::storage::outbox;

/// Items, by the name of their restore section.
pub(super) type Items<'a> = BTreeMap<&'a str, Vec<Object<'a>>>;

/// What was restored for one order, and what was not.
#[derive(Debug, Clone, Default, Serialize)]
pub struct RestoreReport<'a> {
    pub(super) restored: Items<'a>,
    pub(super) shortfall: Items<'a>,
    #[serde(skip)]
    redis_changes: &'a [RedisChange<'a>],
}

#[derive(Serialize)]
struct ReleaseDetail<'a> {
    event_id: &'a str,
    cause: Cause,
    trigger: &'a str,
    due_at: Option<String>,
    /// Only if it had not passed. See [`crate::domain::order::PreviousRelease`].
    #[serde(skip_serializing_if = "Option::is_none")]
    row_deadline: Option<Time>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unannounced: bool,
    restored: &'a Items<'a>,
    /// See [`log::find_restored_in_redis`].
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    restored_in_redis: bool,
}

impl<'a> RestoreReport<'a> {
    pub fn new(redis_changes: &'a [RedisChange<'a>]) -> Self {
        Self { redis_changes, ..Self::default() }
    }

    /// `returned` is `None` if the line's stock row is missing.
    pub fn add_line(&mut self, reservations: &'a Reservations<'a>, line: &'a Line, returned: Option<Decimal>) {
        let (name, amount) = (reservations.restore.name.as_str(), returned.unwrap_or_default());
        if !amount.is_zero() {
            self.restored.entry(name).or_default().push(reservations.build_item(line, [("quantity", amount)]));
        }
        if amount < line.quantity {
            let mut item = reservations.build_item(line, [("taken", line.quantity), ("returned", amount)]);
            let reason = if returned.is_some() { "less was held" } else { "the row is missing" };
            item.0.push(("reason", Field::Text(Some(reason))));
            self.shortfall.entry(name).or_default().push(item);
        }
    }
}

pub async fn write(
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    released: &[(&DueOrder<'_>, &RestoreReport<'_>)],
    now: Time,
) -> Result<()> {
    let has_broker = mapping.destinations.contains(&Destination::Amqp);
    let event_destinations: Vec<_> =
        mapping.destinations.iter().filter(|destination| destination.receives_events()).collect();
    let (mut entries, mut events) = (Vec::new(), Vec::new());
    for (due, report @ RestoreReport { restored, shortfall, redis_changes }) in released {
        let (order_id, cause) = (due.row.id.as_str(), due.cause);
        let event_id = &uuid::Uuid::new_v4().to_string();
        let (due_at, row_deadline) =
            (due.due_at.map(format_rfc3339), due.row.order.deadline.filter(|deadline| *deadline > now));
        let unannounced = has_broker && due.timer.is_none_or(|timer| timer.facts.is_unannounced());
        let restored_in_redis = redis_changes.iter().any(|change| change.command.is_restoring());
        let detail = ReleaseDetail {
            event_id,
            cause,
            trigger: due.trigger,
            due_at,
            row_deadline,
            unannounced,
            restored,
            restored_in_redis,
        };
        entries.push(Entry::new(order_id, Kind::Released, &detail));
        if !shortfall.is_empty() {
            entries.push(Entry::new(order_id, Kind::Shortfall, shortfall));
        }
        if !event_destinations.is_empty() {
            events.push(build_event(mapping, due, report, event_id, now));
        }
    }
    log::append(conn, now, entries).await?;
    for destination in event_destinations {
        outbox::insert_row(conn, *destination, now, &events).await?;
    }
    let redis_changes = released.iter().flat_map(|(_, report)| report.redis_changes);
    let redis_entries = merge_changes(redis_changes, || uuid::Uuid::new_v4().to_string());
    outbox::insert_row(conn, Destination::Redis, now, &redis_entries).await
}

pub fn build_event(
    mapping: &Mapping,
    due: &DueOrder<'_>,
    report: &RestoreReport<'_>,
    event_id: &str,
    now: Time,
) -> OutboxEvent {
    let order_id = due.row.id.as_str();
    let has_restored_field = mapping.fields.iter().any(|field| field.name == "restored");
    let get_items = |name: &str| report.restored.get(name).map_or(&[][..], Vec::as_slice);
    let sections = mapping.restores.iter().map(|restore| (restore.name.as_str(), get_items(&restore.name)));
    let event = Event {
        event_id,
        order_id,
        cause: due.cause,
        released_at: &format_rfc3339(now),
        items: get_items("stock"),
        restored: (!has_restored_field).then(|| sections.collect()),
        fields: due.row.get_event_fields(mapping),
    };
    OutboxEvent {
        id: event_id.into(),
        body: serde_json::value::to_raw_value(&event).expect("an event serializes"),
        text: due.row.get_event_body(mapping).map(str::to_owned),
        trace: due.timer.and_then(|timer| timer.trace.as_deref()).map(|context| ReleaseTrace {
            context: context.into(),
            order_id: order_id.into(),
            released_at: now,
        }),
    }
}
