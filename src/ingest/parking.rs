//! Parks messages that have no readable order id or deadline.

use super::orders::visit_orders;
use crate::Result;
use crate::amqp::consumer::Delivery;
use crate::domain::signal::SignalKind;
use crate::pipeline::Pipeline;
use crate::processor::MessageSignal;
use crate::storage::clock::ClockReading;
use crate::storage::unreadable::{self, Unreadable};

/// A transaction takes no further message once its entries have this size.
const TRANSACTION_BYTES: usize = 1 << 20;

/// A delivery with at least one unreadable body. It is decoded again when it is parked, because only the delivery's own
/// bytes count against the connection's budget, and not its decompressed bodies.
pub struct UnreadableMessage {
    pub delivery: Delivery,
    pub signal: MessageSignal,
    /// Set if the header with the deadline is unreadable.
    pub header_error: Option<String>,
}

/// Returns the tags of the messages, once they are stored.
pub async fn park_messages(pipeline: &Pipeline, messages: Vec<UnreadableMessage>) -> Vec<u64> {
    let mut remaining = &messages[..];
    while !remaining.is_empty() {
        let retry = pipeline.start_retry("parking unreadable messages");
        remaining = &remaining[retry.run_until_success(|| store_messages(pipeline, remaining)).await..];
    }
    messages.iter().map(|message| message.delivery.get_tag()).collect()
}

/// Stores a prefix of `messages` in one transaction, and returns its length.
async fn store_messages(pipeline: &Pipeline, messages: &[UnreadableMessage]) -> Result<usize> {
    let db = &pipeline.store.db;
    let reading = ClockReading::read(&mut db.connect().await?).await?;
    let (mut entries, mut byte_count, mut message_count) = (Vec::new(), 0, 0);
    while message_count < messages.len() && byte_count < TRANSACTION_BYTES {
        let added = messages[message_count].build_entries(pipeline, reading);
        byte_count += added.iter().map(|entry| entry.body.len() + entry.reason.len()).sum::<usize>();
        entries.extend(added);
        message_count += 1;
    }
    let (first_id, reason) = (entries[0].id.clone(), entries[0].reason.clone());
    db.write(async |conn| {
        let parked = unreadable::park(conn, entries).await;
        // Otherwise each pooled connection would keep buffers as large as the largest body that it has stored.
        conn.as_driver().shrink_buffers();
        parked
    })
    .await?;
    tracing::warn!(messages = message_count, first = first_id, reason, "parked unreadable messages");
    Ok(message_count)
}

impl UnreadableMessage {
    /// Returns an entry for each unreadable body.
    fn build_entries(&self, pipeline: &Pipeline, reading: ClockReading) -> Vec<Unreadable> {
        let (facts, has_deadline) = (self.signal.to_database_time(reading).to_facts(None), self.header_error.is_none());
        let is_announcement = facts.announcement_count > 0;
        let is_direct = has_deadline && self.signal.hint.kind == SignalKind::Direct && !is_announcement;
        let mut entries = Vec::new();
        visit_orders(pipeline, &self.delivery, self.header_error.as_deref(), |body, id| {
            entries.extend(id.err().map(|reason| Unreadable {
                id: unreadable::make_id(&body.compute_digest()),
                parked_at: reading.clock.now,
                due: facts.deadline.filter(|_| has_deadline && !is_direct).map(|deadline| deadline.latest),
                is_direct,
                is_announcement,
                size: body.get_size(),
                reason,
                body: body.prefix.to_vec(),
            }));
        });
        entries
    }
}
