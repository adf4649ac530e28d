//! Records reminders and writes their outbox rows in one transaction, once for each order, deadline and offset.

use std::time::Duration;

use crate::Result;
use crate::db::Conn;
use crate::domain::event::OutboxEvent;
use crate::domain::format_rfc3339;
use crate::domain::reminder::{ReminderEvent, find_due_offset};
use crate::mapping::Mapping;
use crate::mapping::orders::OrderRow;
use crate::pipeline::Pipeline;
use crate::processor::ExpiringOrder;
use crate::storage::outbox;
use crate::storage::reminders::{self, Reminder};

/// `orders` must be sorted by id. During a hold or a pause an order does not expire, so its reminder waits.
pub async fn queue_due_reminders(pipeline: &Pipeline, offsets: &[Duration], orders: &[ExpiringOrder]) -> Result<()> {
    let (db, mapping) = (&pipeline.store.db, &*pipeline.store.mapping);
    let Some(now) = orders.iter().map(|order| order.clock.now).max() else { return Ok(()) };
    let due: Vec<_> = (orders.iter().filter(|order| !order.row.order.hold && !order.clock.is_paused()))
        .filter_map(|order| Some((order, find_due_offset(offsets, order.expires_at, order.clock.now)?)))
        .collect();
    if due.is_empty() {
        return Ok(());
    }
    let ids: Vec<_> = due.iter().map(|(order, _)| &order.row.id).collect();
    let stored = reminders::read(&mut db.connect().await?, &ids).await?;
    let mut new = Vec::new();
    for ((ExpiringOrder { row, expires_at, .. }, offset), stored) in due.into_iter().zip(stored) {
        if !stored.iter().any(|reminder| reminder.expires_at == *expires_at && reminder.offset <= offset) {
            new.push((
                row,
                Reminder { at: now, expires_at: *expires_at, offset, event_id: uuid::Uuid::new_v4().into() },
            ));
        }
    }
    if !new.is_empty() {
        let event_count = db.write(async |conn| write_reminders(conn, mapping, &new).await).await?;
        tracing::debug!(reminders = event_count, "queued reminders");
        pipeline.poller.request_poll();
    }
    Ok(())
}

/// Returns how many of `new` no other worker had written. They must have the same `at`.
async fn write_reminders(conn: &mut Conn<'_>, mapping: &Mapping, new: &[(&OrderRow, Reminder)]) -> Result<usize> {
    let rows: Vec<_> = new.iter().map(|(row, reminder)| (&row.id, reminder)).collect();
    let is_inserted = reminders::insert(conn, &rows).await?;
    let inserted = new.iter().zip(is_inserted).filter(|(_, is_inserted)| *is_inserted);
    let events: Vec<_> = inserted.map(|((row, reminder), _)| build_event(mapping, row, reminder)).collect();
    for destination in mapping.destinations.iter().filter(|destination| destination.receives_reminders()) {
        outbox::insert_row(conn, *destination, new[0].1.at, &events).await?;
    }
    Ok(events.len())
}

fn build_event(mapping: &Mapping, row: &OrderRow, reminder: &Reminder) -> OutboxEvent {
    let event = ReminderEvent {
        event_id: &reminder.event_id,
        order_id: &row.id,
        expires_at: &format_rfc3339(reminder.expires_at),
        fields: row.get_event_fields(mapping),
    };
    let body = serde_json::value::to_raw_value(&event).expect("a reminder serializes");
    OutboxEvent { id: reminder.event_id.clone(), body, text: None, trace: None }
}
