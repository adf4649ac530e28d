//! The exchanges, queues and bindings that the worker needs. Existing ones are used unchanged.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ExchangeKind};

use super::inspect::{self, Arguments, ExistingQueue, Presence, QUEUE_TYPE};
use crate::config::{AmqpName, ExchangeType, QueueType, Scalar, ScalarTable};
use crate::{Config, Error, Fault, Result};

/// The TTL of the queues that the worker creates, so that a message without a TTL cannot block them indefinitely.
pub const QUEUE_TTL: Duration = Duration::from_hours(24);

const DELIVERY_LIMIT: &str = "x-delivery-limit";
pub const TTL: &str = "x-message-ttl";
const OVERFLOW: &str = "x-overflow";
pub const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Release,
    Delay,
    Watch,
}

#[derive(Debug)]
pub struct Queue<'a> {
    pub role: Role,
    pub name: &'a AmqpName,
    /// The exchange that the queue is bound to, with `routing_key`.
    pub exchange: &'a AmqpName,
    pub routing_key: &'a AmqpName,
    /// The arguments with which the queue is created if it is missing.
    pub arguments: Arguments,
    pub presence: Presence<ExistingQueue>,
}

#[derive(Debug)]
pub struct Topology<'a> {
    /// Each exchange, and whether it exists.
    pub exchanges: Vec<(&'a AmqpName, Presence)>,
    /// Indexed by [`Role`]. The release queue is created first, because an unroutable dead letter stalls its source
    /// queue.
    pub queues: [Queue<'a>; 3],
    /// False in shadow mode, if there is no delay queue or its dead letters cannot be copied.
    pub(super) receives_dead_letters: bool,
}

impl<'a> Topology<'a> {
    /// Builds the configured topology, with every exchange and queue marked as missing.
    pub fn from_config(config: &'a Config) -> Self {
        let broker = &config.broker;
        let mut exchanges = vec![&broker.exchange, broker.get_release_exchange(), config.get_event_exchange()];
        exchanges.sort();
        exchanges.dedup();
        let queue = |role, name, exchange, routing_key| Queue {
            role,
            name,
            exchange,
            routing_key,
            arguments: build_arguments(config, role, broker.queue_type),
            presence: Presence::Missing,
        };
        Self {
            exchanges: exchanges.into_iter().map(|name| (name, Presence::Missing)).collect(),
            queues: [
                queue(Role::Release, &broker.release_queue, broker.get_release_exchange(), &broker.release_key),
                queue(Role::Delay, &broker.delay_queue, &broker.exchange, &broker.create_key),
                queue(Role::Watch, &broker.watch_queue, &broker.exchange, &broker.create_key),
            ],
            receives_dead_letters: true,
        }
    }

    /// Reads the existing exchanges and queues, and chooses the arguments of the missing ones. It is read-only.
    pub async fn inspect(connection: &Connection, config: &'a Config) -> Result<Self> {
        let mut topology = Self::from_config(config);
        for (name, presence) in &mut topology.exchanges {
            *presence = inspect::find_exchange(connection, name).await?;
        }
        for queue in &mut topology.queues {
            queue.presence = inspect::find_queue(connection, queue.name).await?;
            if let Presence::Exists(existing) = &mut queue.presence {
                existing.arguments = inspect::probe_arguments(connection, queue.name, queue.arguments.clone()).await?;
            }
        }
        // A classic queue that dead-letters to a quorum queue loses the messages that expire while the broker is down.
        let [release, delay, _] = topology.queues.each_ref().map(Queue::get_type);
        let configured = config.broker.queue_type;
        let release = release.or(delay).unwrap_or(configured);
        let source_type = if release == QueueType::Quorum { release } else { configured };
        for queue in &mut topology.queues {
            queue.arguments =
                build_arguments(config, queue.role, if queue.role == Role::Release { release } else { source_type });
        }
        Ok(topology)
    }

    /// Creates the missing exchanges and queues, and binds the queues. If none is missing, the account needs no
    /// permission to configure or bind.
    pub async fn apply(self, connection: &Connection, config: &'a Config) -> Result<Self> {
        let mut topology = self;
        topology.declare_exchanges(connection, config).await.map_err(explain_access_refusal)?;
        for role in [Role::Release, Role::Delay, Role::Watch] {
            let queue = topology.get_queue(role);
            queue.declare_and_bind(connection).await.map_err(explain_access_refusal)?;
            // The queue got the virtual host's default type, which decides the types of the remaining queues.
            if queue.presence.is_missing() && !queue.arguments.contains_key(QUEUE_TYPE) {
                topology = Self::inspect(connection, config).await?;
            }
        }
        Ok(topology)
    }

    pub(super) async fn declare_exchanges(&self, connection: &Connection, config: &Config) -> Result<()> {
        let kind = match config.broker.exchange_type {
            ExchangeType::Topic => ExchangeKind::Topic,
            ExchangeType::Direct => ExchangeKind::Direct,
        };
        for (name, _) in self.exchanges.iter().filter(|(_, presence)| presence.is_missing()) {
            let (kind, options) = (kind.clone(), ExchangeDeclareOptions { durable: true, ..Default::default() });
            let declare = async move |channel: Channel| {
                channel.exchange_declare((*name).into(), kind, options, FieldTable::default()).await
            };
            inspect::run_request(connection, declare).await?;
        }
        Ok(())
    }

    /// Whether no exchange or queue is known to have been deleted.
    pub async fn is_intact(&self, connection: &Connection) -> Result<bool> {
        let mut is_intact = true;
        for (name, _) in &self.exchanges {
            is_intact &= !inspect::find_exchange(connection, name).await?.is_missing();
        }
        for queue in self.queues.iter().filter(|queue| queue.role != Role::Delay || self.receives_dead_letters) {
            is_intact &= !inspect::find_queue(connection, queue.name).await?.is_missing();
        }
        Ok(is_intact)
    }

    /// Deletes all queues and exchanges. Only the demo calls this, on the names that it generated.
    pub async fn delete(&self, connection: &Connection) -> Result<()> {
        let channel = connection.create_channel().await?;
        for queue in self.queues.iter().rev() {
            channel.queue_delete(queue.name.into(), Default::default()).await?;
        }
        for (name, _) in &self.exchanges {
            channel.exchange_delete((*name).into(), Default::default()).await?;
        }
        Ok(())
    }

    pub fn get_queue(&self, role: Role) -> &Queue<'a> {
        &self.queues[role as usize]
    }

    /// Returns the delay queue's `x-message-ttl` if the release queue may drop a dead letter at its delivery limit, or
    /// receives none. The consumer applies it to a message without a TTL, so that it does not depend on that dead letter.
    pub fn get_fallback_ttl(&self) -> Option<Duration> {
        let ttl = self.get_queue(Role::Delay).get_actual_arguments()?.get(TTL)?;
        let has_no_limit = self.get_queue(Role::Release).has_delivery_limit() == Some(false);
        match ttl {
            Scalar::Integer(millis) if !(has_no_limit && self.receives_dead_letters) => {
                Some(Duration::from_millis(millis.unsigned_abs()))
            }
            _ => None,
        }
    }

    /// Whether the delay queue is known to have the TTL and overflow arguments with which a worker creates it.
    pub fn owns_delay_queue(&self) -> bool {
        let defaults = build_default_arguments(Role::Delay, QueueType::Classic);
        let matches_defaults =
            |actual: &Arguments| [TTL, OVERFLOW].iter().all(|name| actual.get(*name) == defaults.get(*name));
        self.get_queue(Role::Delay).get_actual_arguments().is_some_and(matches_defaults)
    }
}

impl Queue<'_> {
    /// Creates the queue if it is missing, and binds it. An existing queue that the account may not bind is assumed
    /// to have been bound by an administrator.
    pub(super) async fn declare_and_bind(&self, connection: &Connection) -> Result<()> {
        self.declare_if_missing(connection).await?;
        match self.bind(connection).await {
            Err(error) if error.fault() == Fault::Forbidden && !self.presence.is_missing() => Ok(()),
            result => result,
        }
    }

    pub(super) async fn declare_if_missing(&self, connection: &Connection) -> Result<()> {
        if self.presence.is_missing() {
            inspect::declare_queue(connection, self.name, Some(&self.arguments)).await?;
        }
        Ok(())
    }

    pub(super) async fn bind(&self, connection: &Connection) -> Result<()> {
        let bind = async |channel: Channel| {
            let (name, exchange, key) = (self.name.into(), self.exchange.into(), self.routing_key.into());
            channel.queue_bind(name, exchange, key, QueueBindOptions::default(), FieldTable::default()).await
        };
        inspect::run_request(connection, bind).await
    }

    /// Returns the arguments that the queue has or will be created with, or `None` if the account cannot read them.
    pub fn get_actual_arguments(&self) -> Option<&Arguments> {
        match &self.presence {
            Presence::Missing => Some(&self.arguments),
            Presence::Unknown => None,
            Presence::Exists(existing) => existing.arguments.as_ref(),
        }
    }

    /// Whether the arguments let the broker drop a message that is redelivered often, as a quorum queue does by default
    /// from RabbitMQ 4.0 on. Returns `None` if the account cannot read them.
    pub fn has_delivery_limit(&self) -> Option<bool> {
        let limit = self.get_actual_arguments()?.get(DELIVERY_LIMIT);
        let is_unlimited = matches!(limit, Some(Scalar::Integer(limit)) if !(0..i32::MAX.into()).contains(limit));
        Some(self.get_type() == Some(QueueType::Quorum) && !is_unlimited)
    }

    /// Returns `None` for a missing queue. An unknown type counts as classic, to which any queue can safely
    /// dead-letter.
    pub fn get_type(&self) -> Option<QueueType> {
        (!self.presence.is_missing()).then(|| {
            match self.get_actual_arguments().and_then(|table| table.get(QUEUE_TYPE)) {
                Some(Scalar::String(name)) if name == "quorum" => QueueType::Quorum,
                _ => QueueType::Classic,
            }
        })
    }
}

fn build_arguments(config: &Config, role: Role, queue_type: QueueType) -> Arguments {
    let broker = &config.broker;
    let to_arguments =
        |table: &ScalarTable| table.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
    let mut arguments: Arguments = match (&broker.shop_queues, role) {
        (Some(shop), Role::Release) => to_arguments(&shop.release_arguments),
        (Some(shop), Role::Delay) => to_arguments(&shop.delay_arguments),
        _ => build_default_arguments(role, queue_type),
    };
    if role != Role::Release {
        arguments.insert(DEAD_LETTER_EXCHANGE.into(), Scalar::String(broker.get_release_exchange().to_string()));
        arguments.insert(DEAD_LETTER_KEY.into(), Scalar::String(broker.release_key.to_string()));
    }
    arguments
}

pub(super) fn build_default_arguments(role: Role, queue_type: QueueType) -> Arguments {
    let text = |text: &str| Scalar::String(text.into());
    let (is_quorum, is_dead_letter_source) = (queue_type == QueueType::Quorum, role != Role::Release);
    let arguments = [
        (true, QUEUE_TYPE, text(if is_quorum { "quorum" } else { "classic" })),
        // The value for "unlimited" differs between RabbitMQ versions. `i32::MAX` has that effect on all of them.
        (is_quorum, DELIVERY_LIMIT, Scalar::Integer(i32::MAX.into())),
        (is_dead_letter_source, TTL, Scalar::Integer(QUEUE_TTL.as_millis() as i64)),
        (is_dead_letter_source, OVERFLOW, text("reject-publish")),
        (is_dead_letter_source && is_quorum, "x-dead-letter-strategy", text("at-least-once")),
    ];
    arguments.into_iter().filter(|(applies, ..)| *applies).map(|(_, name, value)| (name.into(), value)).collect()
}

fn explain_access_refusal(error: Error) -> Error {
    match error.fault() {
        Fault::Forbidden => Error::Config(format!(
            "a queue or exchange is missing, and this account may not create it ({error}). \
             Have an administrator run `order-release topology --apply`"
        )),
        _ => error,
    }
}
