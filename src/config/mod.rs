//! The settings. `config/default.toml` describes every key.

mod events;
#[cfg(feature = "cli")]
mod files;
mod layers;
mod mapping;
mod name;
mod redis;
mod string_list;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use secrecy::SecretString;
use serde::Deserialize;

use crate::domain::destination::Destination;
use crate::domain::shadow::Mode;
use crate::{Error, Result};
pub(crate) use events::EventRoute;
#[cfg(feature = "cli")]
pub(crate) use files::ConfigFile;
pub(crate) use mapping::{AlsoConfig, MappingConfig, OrdersConfig, RestoreConfig};
pub(crate) use redis::{RedisActionConfig, RedisConfig};
pub(crate) use string_list::StringList;
pub(crate) use values::{AmqpName, ConfigDuration, Scalar};

/// All settings. `Debug` shows no secret.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub(crate) name: Option<name::PipelineName>,
    pub(crate) database: DatabaseConfig,
    pub(crate) broker: BrokerConfig,
    pub(crate) message: MessageConfig,
    pub(crate) release: ReleaseConfig,
    pub(crate) sweep: SweepConfig,
    pub(crate) event: EventConfig,
    pub(crate) redis: RedisConfig,
    pub(crate) payment_check: PaymentCheckConfig,
    pub(crate) retention: RetentionConfig,
    pub(crate) http: HttpConfig,
    pub(crate) log: LogConfig,
    /// Set by a command-line flag. With `None`, a command follows the mode that the worker's tables record.
    #[serde(skip)]
    pub(crate) mode: Option<Mode>,
    orders: Option<OrdersConfig>,
    #[serde(default)]
    restore: BTreeMap<String, RestoreConfig>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DatabaseConfig {
    pub url: Option<SecretString>,
    #[serde(default, deserialize_with = "values::deserialize_zone")]
    pub time_zone: Option<crate::domain::zone::Zone>,
    pub connections: NonZeroU16,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BrokerConfig {
    pub enabled: bool,
    pub url: SecretString,
    pub ca_file: Option<PathBuf>,
    pub queue_type: QueueType,
    pub exchange: AmqpName,
    pub create_key: AmqpName,
    pub exchange_type: ExchangeType,
    pub delay_queue: AmqpName,
    pub watch_queue: AmqpName,
    release_exchange: Option<AmqpName>,
    pub release_key: AmqpName,
    pub release_queue: AmqpName,
    pub shadow_expiry: ConfigDuration,
    pub shop_queues: Option<ShopQueues>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QueueType {
    Quorum,
    Classic,
}

#[derive(Debug, Clone, Copy, serde::Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum ExchangeType {
    Topic,
    Direct,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct ShopQueues {
    pub delay_arguments: ScalarTable,
    pub release_arguments: ScalarTable,
}

pub(crate) type ScalarTable = BTreeMap<AmqpName, values::Scalar>;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MessageConfig {
    #[serde(default)]
    pub id_pointer: StringList,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReleaseConfig {
    pub default_window: Option<ConfigDuration>,
    pub grace: ConfigDuration,
    pub park_after: ConfigDuration,
    pub outage_threshold: ConfigDuration,
    pub outage_grace: ConfigDuration,
    remind_before: Vec<ConfigDuration>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SweepConfig {
    pub enabled: bool,
    pub unannounced_after: Option<ConfigDuration>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EventConfig {
    exchange: Option<AmqpName>,
    routing_key: Option<AmqpName>,
    required: Option<bool>,
    reminder_routing_key: AmqpName,
    pub headers: ScalarTable,
    pub fields: BTreeMap<String, String>,
    pub body: Option<String>,
    pub url: Option<SecretString>,
    pub secret: Option<SecretString>,
    pub timeout: ConfigDuration,
    pub concurrency: NonZeroU16,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PaymentCheckConfig {
    pub url: Option<SecretString>,
    pub secret: Option<SecretString>,
    pub timeout: ConfigDuration,
    pub concurrency: NonZeroU16,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RetentionConfig {
    pub log: ConfigDuration,
    /// How long an orphaned timer (its order is not in the database) or an unreadable message is kept.
    pub strays: ConfigDuration,
    pub max_strays: u32,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HttpConfig {
    pub listen: SocketAddr,
    pub token: Option<SecretString>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LogConfig {
    pub format: LogFormat,
    pub level: String,
    pub otlp_endpoint: Option<String>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Config {
    /// Loads the defaults, overridden by `file`, overridden by the environment.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let file = file.map(layers::read_file).transpose()?;
        layers::build_config(file.into_iter().chain(layers::read_environment(std::env::vars_os())?))
    }

    /// Loads the defaults, overridden by `toml`. The environment is not read.
    pub fn from_toml(toml: &str) -> Result<Self> {
        layers::build_config([layers::parse_toml(toml, "the configuration")?])
    }

    pub(crate) fn get_mapping(&self) -> MappingConfig {
        let redis_actions = self.redis.actions.clone();
        match &self.orders {
            Some(orders) => MappingConfig { orders: orders.clone(), restore: self.restore.clone(), redis_actions },
            None => MappingConfig { redis_actions, ..MappingConfig::load_built_in() },
        }
    }

    pub(crate) fn uses_built_in_tables(&self) -> bool {
        self.orders.is_none()
    }

    pub(crate) fn is_shadow(&self) -> bool {
        self.mode == Some(Mode::Shadow)
    }

    pub(crate) fn has_mapped_deadline(&self) -> bool {
        self.orders.as_ref().is_none_or(|orders| orders.deadline.is_some())
    }

    /// Whether a release increases a counter, in the database or in Redis.
    pub(crate) fn restores_stock(&self) -> bool {
        self.uses_built_in_tables()
            || !self.restore.is_empty()
            || self.redis.actions.values().any(|action| action.command.is_restoring())
    }

    /// Whether an order that meets `orders.paid` after its release was paid too late. A pipeline that restores
    /// nothing, such as auto-confirm, is followed by other statuses. One with an event may restore stock through it.
    pub(crate) fn detects_late_payments(&self) -> bool {
        let has_paid_condition = self.orders.as_ref().is_some_and(|orders| orders.paid.is_some());
        self.restores_stock() || has_paid_condition && (self.broker.enabled || self.event.url.is_some())
    }

    /// The adjective of reports for an order that meets `orders.unpaid`, which in auto-confirm is a shipped order.
    pub(crate) fn get_unpaid_label(&self) -> &'static str {
        if self.detects_late_payments() { "unpaid" } else { "pending" }
    }

    /// The destinations for which a release or a reminder writes outbox rows.
    pub(crate) fn list_destinations(&self) -> Vec<Destination> {
        let is_configured = |destination: &Destination| match destination {
            Destination::Amqp => self.broker.enabled,
            Destination::Webhook => self.event.url.is_some(),
            Destination::Redis => !self.redis.actions.is_empty(),
            Destination::AmqpReminders => self.broker.enabled && self.has_reminders(),
            Destination::WebhookReminders => self.event.url.is_some() && self.has_reminders(),
        };
        Destination::ALL.into_iter().filter(is_configured).collect()
    }

    pub(crate) fn get_event_exchange(&self) -> &AmqpName {
        self.event.exchange.as_ref().unwrap_or(self.broker.get_release_exchange())
    }

    pub(crate) fn get_event_routing_key(&self) -> &AmqpName {
        static DEFAULT: LazyLock<AmqpName> =
            LazyLock::new(|| toml::Value::from("order.released").try_into().expect("the default is a valid name"));
        self.event.routing_key.as_ref().unwrap_or(&DEFAULT)
    }

    /// Whether an event that no queue is bound to stays in the outbox.
    pub(crate) fn is_event_required(&self) -> bool {
        let restores_nothing = self.orders.is_some() && self.restore.is_empty();
        self.event.required.unwrap_or(self.event.routing_key.is_some() && restores_nothing)
    }

    /// Checks the constraints that involve several keys, or that a key's type does not enforce.
    fn validate(&self) -> Result<()> {
        let Self { broker, release, .. } = self;
        let create_route = (&broker.exchange, &broker.create_key);
        let release_route = (broker.get_release_exchange(), &broker.release_key);
        let event_route = (self.get_event_exchange(), self.get_event_routing_key());
        let queues = [&broker.delay_queue, &broker.watch_queue, &broker.release_queue];
        let is_reserved = |name: &&String| crate::domain::event::FIELDS.contains(&name.as_str());
        let message = if self.orders.is_none() && !self.restore.is_empty() {
            "restore: a custom mapping replaces the entire built-in one, so it needs [orders] too".into()
        } else if create_route == release_route {
            format!("broker.release_key: must differ from broker.create_key, but both are \"{}\"", broker.create_key)
        } else if event_route == create_route || event_route == release_route {
            format!(
                "event.routing_key: must differ from broker.create_key and broker.release_key, but is \"{}\"",
                event_route.1
            )
        } else if let Some(index) = (0..3).find(|index| queues[*index] == queues[(index + 1) % 3]) {
            format!(
                "broker.delay_queue, broker.watch_queue and broker.release_queue must name three different queues, \
                 but \"{}\" is repeated",
                queues[index]
            )
        } else if let Some(pointer) = self.message.id_pointer.iter().find(|pointer| !pointer.starts_with('/')) {
            format!("message.id_pointer: {pointer:?} must start with a slash, as in \"/order/id\"")
        } else if let Some(name) = self.event.fields.keys().find(is_reserved) {
            format!("event.fields: {name:?} is a built-in field of the event. Choose another name")
        } else if release.outage_threshold.0.as_secs() < 1 {
            format!("release.outage_threshold: must be at least \"1s\", but is {:?}", release.outage_threshold.0)
        } else if broker.shadow_expiry.0.as_secs() < 1 {
            format!("broker.shadow_expiry: must be at least \"1s\", but is {:?}", broker.shadow_expiry.0)
        } else if self.event.timeout.0.is_zero() {
            "event.timeout: must be above zero, such as \"10s\", but is \"0s\"".into()
        } else if self.event.secret.is_some() && self.event.url.is_none() {
            "event.secret: is set, but event.url is not. Set event.url, or remove event.secret".into()
        } else if self.event.required == Some(true) && !broker.enabled && self.event.url.is_none() {
            "event.required: is true, but events have no destination, because broker.enabled is false. Set event.url"
                .into()
        } else if self.redis.marker_ttl.0.as_secs() < 5 {
            format!("redis.marker_ttl: must be at least \"5s\", but is {:?}", self.redis.marker_ttl.0)
        } else if self.payment_check.timeout.0.is_zero() {
            "payment_check.timeout: must be above zero".into()
        } else {
            return self.get_mapping().validate(self.sweep.unannounced_after.is_some());
        };
        Err(Error::Config(message))
    }
}

impl EventConfig {
    /// The SQL expressions over the order's row.
    pub fn list_expressions(&self) -> impl Iterator<Item = &String> {
        self.fields.values().chain(&self.body)
    }
}

impl BrokerConfig {
    pub fn get_release_exchange(&self) -> &AmqpName {
        self.release_exchange.as_ref().unwrap_or(&self.exchange)
    }
}
