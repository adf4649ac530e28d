//! The workload's record of its actions and of the events it received. Times are milliseconds on the database's clock.

use chrono::DateTime;
use serde_json::Value;

pub const SKU_COUNT: usize = 200;
pub const INITIAL_STOCK: i64 = 1_000_000_000;

#[derive(Default)]
pub struct History {
    /// Indexed by order index. [`format_order_id`] gives the id.
    pub orders: Vec<Order>,
    /// Each unreadable body, and when it was first sent.
    pub unreadable: Vec<(String, i64)>,
    pub events: Vec<Event>,
    /// When the workload and the faults started.
    pub started_at: i64,
    /// When the last fault that may destroy messages was cleared.
    pub last_message_loss_at: i64,
    /// When all random faults were cleared and the recovery phase began, without restarting the workers.
    pub recovery_started_at: i64,
    /// When the full outage ended.
    pub outage_ended_at: i64,
}

#[derive(Default)]
pub struct Order {
    /// SKU indexes and quantities.
    pub lines: Vec<(usize, i64)>,
    /// Whether its row has a deadline. If not, only its messages carry one.
    pub deadline_in_row: bool,
    /// A lower bound of the due time: the time before the first message was sent, plus its TTL.
    pub earliest_due: Option<i64>,
    /// An upper bound of the due time: the time after the first message was confirmed, plus its TTL.
    pub confirmed_due: Option<i64>,
    pub first_sent: Option<i64>,
    /// A worker had stored its due time before a fault destroyed messages.
    pub has_stored_timer: bool,
    /// The commit of its payment was acknowledged. After any other outcome it may be paid or not.
    pub paid: bool,
    /// A lower bound of the end of an acknowledged extension.
    pub extended_until: i64,
    /// An upper bound of the end of any extension, including one whose outcome is unknown.
    pub maybe_extended_until: i64,
    /// The order that had this id before it was reopened or reused.
    pub predecessor: Option<Box<Order>>,
    /// The deadline in a successor's message, if a worker was seen to have stored that message.
    pub stored_deadline: Option<StoredDeadline>,
}

#[derive(Clone, Copy)]
pub struct StoredDeadline {
    pub seen_at: i64,
    pub due: i64,
}

#[derive(Clone, Copy)]
pub enum Channel {
    Amqp,
    /// `is_accepted` means that the endpoint responded with a 2xx status.
    Webhook {
        is_accepted: bool,
        is_signed: bool,
    },
}

pub struct Event {
    pub channel: Channel,
    /// The AMQP `message_id`, or the `webhook-id` header.
    pub message_id: String,
    pub event_id: String,
    pub order_id: String,
    pub cause: String,
    pub items: Vec<(String, i64)>,
    pub released_at: i64,
    pub received: i64,
}

impl History {
    /// Whether the order's deadline is known: in its row, in a timer, or in a message that nothing destroyed.
    pub fn has_stored_deadline(&self, order: &Order) -> bool {
        // A successor's timer may be its predecessor's.
        let has_timer = order.has_stored_timer && order.predecessor.is_none();
        order.deadline_in_row || has_timer || order.first_sent.is_some_and(|sent| sent > self.last_message_loss_at)
    }
}

impl Event {
    pub fn new(channel: Channel, message_id: &str, body: &[u8], received: i64) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let item = |item: &Value| (text(&item["sku"]), item["quantity"].as_i64().unwrap());
        Self {
            channel,
            message_id: message_id.to_owned(),
            event_id: text(&body["event_id"]),
            order_id: text(&body["order_id"]),
            cause: text(&body["cause"]),
            items: body["items"].as_array().unwrap().iter().map(item).collect(),
            released_at: DateTime::parse_from_rfc3339(&text(&body["released_at"])).unwrap().timestamp_millis(),
            received,
        }
    }
}

pub fn format_order_id(order: usize) -> String {
    format!("O{order:08}")
}

/// Returns the index of the order with this id, or `None` if the workload did not generate the id.
pub fn parse_order_index(id: &str) -> Option<usize> {
    id.strip_prefix('O')?.parse().ok()
}

/// The member of the Redis set. `generation` is 1 for the successor of a reopened order, and otherwise 0.
pub fn format_buyer(order: usize, generation: usize) -> String {
    format!("{}:{generation}", format_order_id(order))
}

pub fn format_sku(index: usize) -> String {
    format!("S{index:03}")
}
