//! The systems to which the outbox delivers.

use serde::Serialize;

/// Each has its own outbox table and relay, so one that is down delays no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Destination {
    Amqp,
    Webhook,
    Redis,
    /// Reminders have outboxes of their own: a format-1 worker would publish them as releases, and they must not delay one.
    AmqpReminders,
    WebhookReminders,
}

impl Destination {
    pub const ALL: [Self; 5] = [Self::Amqp, Self::Webhook, Self::Redis, Self::AmqpReminders, Self::WebhookReminders];

    /// The name in reports, logs and metric labels.
    pub fn get_name(self) -> &'static str {
        self.into()
    }

    /// Whether its entries are release events.
    pub const fn receives_events(self) -> bool {
        matches!(self, Self::Amqp | Self::Webhook)
    }

    pub const fn receives_reminders(self) -> bool {
        matches!(self, Self::AmqpReminders | Self::WebhookReminders)
    }
}
