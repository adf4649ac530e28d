//! Delivers reminders through an event sink, and discards those that have become false while they were in the outbox.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use super::{Outcome, RelayLimits, Sink};
use crate::Result;
use crate::domain::destination::Destination;
use crate::domain::event::OutboxEvent;
use crate::domain::reminder::ReminderSubject;
use crate::domain::{OrderId, Time};
use crate::pipeline::Pipeline;
use crate::storage::outbox::OutboxRow;

pub struct ReminderSink<S> {
    pipeline: Arc<Pipeline>,
    inner: S,
}

impl<S: Sink<Entry = OutboxEvent>> Sink for ReminderSink<S> {
    type Entry = OutboxEvent;

    const DESTINATION: Destination = match S::DESTINATION {
        Destination::Amqp => Destination::AmqpReminders,
        _ => Destination::WebhookReminders,
    };
    const OPERATION: &'static str = "sending reminders";

    fn get_limits(&self) -> RelayLimits {
        self.inner.get_limits()
    }

    fn is_ready(&self, pipeline: &Pipeline) -> bool {
        self.inner.is_ready(pipeline)
    }

    async fn prepare_claim(&self, pipeline: &Pipeline, due_since: Instant) -> Result<()> {
        self.inner.prepare_claim(pipeline, due_since).await?;
        // A message in the watch queue may replace the deadline of a reminder in the outbox.
        pipeline.processor.barrier.wait_for_backlog().await
    }

    /// A discarded reminder counts as delivered.
    async fn deliver_rows(&self, rows: &[OutboxRow<OutboxEvent>], now: Time) -> Result<Vec<Outcome>> {
        let current_ids = self.find_current_event_ids(rows).await?;
        let is_current = |event: &OutboxEvent| current_ids.contains(&*event.id);
        let filter_row = |row: &OutboxRow<OutboxEvent>| OutboxRow {
            entries: row.entries.iter().filter(|event| is_current(event)).cloned().collect(),
            ..*row
        };
        let mut outcomes =
            self.inner.deliver_rows(&Vec::from_iter(rows.iter().map(filter_row)), now).await?.into_iter();
        let events = rows.iter().flat_map(|row| &row.entries);
        Ok(events
            .filter_map(|event| if is_current(event) { outcomes.next() } else { Some(Outcome::Delivered) })
            .collect())
    }

    async fn close(self) {
        self.inner.close().await;
    }
}

impl<S> ReminderSink<S> {
    pub fn new(pipeline: Arc<Pipeline>, inner: S) -> Self {
        Self { pipeline, inner }
    }

    /// The events whose order is still unpaid, and whose `expires_at` is still its deadline and has not passed.
    async fn find_current_event_ids<'a>(&self, rows: &'a [OutboxRow<OutboxEvent>]) -> Result<HashSet<&'a str>> {
        let mut subjects = Vec::new();
        for event in rows.iter().flat_map(|row| &row.entries) {
            if let Ok(ReminderSubject { order_id, expires_at }) = serde_json::from_str(event.body.get()) {
                subjects.push((event.id.as_str(), (OrderId::from_stored(&order_id), expires_at)));
            }
        }
        let ids = subjects.iter().map(|(_, (id, _))| id.clone()).collect();
        let orders = self.pipeline.processor.find_expiring_orders(ids).await?;
        let deadlines: HashSet<_> = orders.into_iter().map(|order| (order.row.id, order.expires_at)).collect();
        Ok(subjects.into_iter().filter(|(_, subject)| deadlines.contains(subject)).map(|(id, _)| id).collect())
    }
}
