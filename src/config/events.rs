//! The routes of `order.released` and `order.expiring`, and the constraints on the reminder settings.

use std::time::Duration;

use super::{AmqpName, Config};
use crate::{Error, Result};

/// How one kind of event is published.
#[derive(Debug, Clone)]
pub(crate) struct EventRoute {
    /// The config key that sets `routing_key`.
    pub config_key: &'static str,
    pub routing_key: AmqpName,
    /// Whether an event that no queue is bound to stays in the outbox.
    pub is_required: bool,
}

impl Config {
    pub(crate) fn get_release_event_route(&self) -> EventRoute {
        let routing_key = self.get_event_routing_key().clone();
        EventRoute { config_key: "event.routing_key", routing_key, is_required: self.is_event_required() }
    }

    /// `None` if reminders are off. No stock depends on a reminder, so it is never required.
    pub(crate) fn get_reminder_route(&self) -> Option<EventRoute> {
        self.has_reminders().then(|| EventRoute {
            config_key: "event.reminder_routing_key",
            routing_key: self.event.reminder_routing_key.clone(),
            is_required: false,
        })
    }

    pub(crate) fn has_reminders(&self) -> bool {
        !self.release.remind_before.is_empty()
    }

    pub(crate) fn is_reminder_routing_key(&self, key: &str) -> bool {
        self.has_reminders() && key == &*self.event.reminder_routing_key
    }

    pub(crate) fn list_reminder_offsets(&self) -> Vec<Duration> {
        self.release.remind_before.iter().map(|offset| offset.0).collect()
    }

    pub(super) fn validate_reminders(&self) -> Result<()> {
        let Some(EventRoute { routing_key, .. }) = self.get_reminder_route() else { return Ok(()) };
        let other_keys = [self.get_event_routing_key(), &self.broker.create_key, &self.broker.release_key];
        let message = if let Some(offset) = self.list_reminder_offsets().iter().find(|offset| offset.as_secs() < 1) {
            format!("release.remind_before: each offset must be at least \"1s\", but one is {offset:?}")
        } else if !self.broker.enabled && self.event.url.is_none() {
            "release.remind_before: is set, but reminders have no destination. Set event.url, or enable the broker"
                .into()
        } else if other_keys.contains(&&routing_key) {
            format!(
                "event.reminder_routing_key: must differ from event.routing_key, broker.create_key and \
                 broker.release_key, but is \"{routing_key}\""
            )
        } else if self.event.fields.contains_key("expires_at") {
            "event.fields: \"expires_at\" is a built-in field of a reminder. Choose another name".into()
        } else {
            return Ok(());
        };
        Err(Error::Config(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reminder_settings_are_validated_only_if_reminders_are_on() {
        for (settings, expected) in [
            ("broker.enabled = false", "Set event.url"),
            ("event.reminder_routing_key = 'order.released'", "but is \"order.released\""),
            ("event.reminder_routing_key = 'order.release.order'", "event.reminder_routing_key: must differ"),
            ("event.routing_key = 'order.expiring'", "event.reminder_routing_key: must differ"),
            ("event.fields.expires_at = 'id'", "event.fields: \"expires_at\""),
        ] {
            Config::from_toml(settings).unwrap();
            let error = Config::from_toml(&format!("release.remind_before = ['1m']\n{settings}")).unwrap_err();
            assert!(error.to_string().contains(expected), "{settings}: {error}");
        }
        for offsets in ["['1m', '0s']", "['soon']", "'10m'"] {
            let error = Config::from_toml(&format!("release.remind_before = {offsets}")).unwrap_err();
            assert!(error.to_string().contains("release.remind_before"), "{offsets}: {error}");
        }
    }
}
