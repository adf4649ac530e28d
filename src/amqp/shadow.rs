//! The topology of shadow mode: two queues of its own, which receive copies of what a live worker would consume.
//!
//! The delay queue and the release queue are neither created, bound nor consumed. A watch copy that expires is
//! dead-lettered to the shadow's release queue only. The broker deletes both queues once they have been unused for
//! `broker.shadow_expiry`.

use lapin::Connection;

use super::inspect;
use super::ownership::{self, Installation, Owner};
use super::topology::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Role, Topology, build_default_arguments};
use crate::config::{AmqpName, Scalar};
use crate::{Config, Error, Fault, Result};

/// The names contain the installation's id, so no other installation consumes or deletes these queues.
pub struct ShadowQueues<'a> {
    config: &'a Config,
    installation: &'a Installation,
    pub release: AmqpName,
    pub watch: AmqpName,
}

/// The live queues whose presence the shadow's topology depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LiveQueues {
    has_delay_queue: bool,
    /// A live worker or `topology --apply` of this installation has left a watch queue. It replaces the shadow's,
    /// because its copies would otherwise expire into the shop's release queue. A queue without a recorded owner may
    /// belong to a running 0.1.0 worker.
    has_watch_queue: bool,
}

impl<'a> ShadowQueues<'a> {
    pub fn new(config: &'a Config, installation: &'a Installation) -> Self {
        let format_name = |queue| {
            AmqpName::try_from(format_prefix(queue) + installation.get_id()).expect("the prefix leaves room for the id")
        };
        let (release, watch) = (format_name(&config.broker.release_queue), format_name(&config.broker.watch_queue));
        Self { config, installation, release, watch }
    }

    pub async fn find_live_queues(&self, connection: &Connection) -> Result<LiveQueues> {
        let (delay, watch) = (&self.config.broker.delay_queue, &self.config.broker.watch_queue);
        Ok(LiveQueues {
            has_delay_queue: !inspect::find_queue(connection, delay).await?.is_missing(),
            has_watch_queue: inspect::find_queue(connection, watch).await?.exists() == Some(true)
                && matches!(ownership::find_owner(connection, watch, Some(self.installation)).await?, Owner::This),
        })
    }

    /// Creates and binds the shadow's queues, and creates their exchanges if those are missing.
    pub async fn apply(&self, connection: &Connection, live_queues: LiveQueues) -> Result<Topology<'_>> {
        let broker = &self.config.broker;
        let mut topology = Topology::inspect(connection, self.config).await?;
        topology.exchanges.retain(|(name, _)| [&broker.exchange, broker.get_release_exchange()].contains(name));
        topology.declare_exchanges(connection, self.config).await?;

        let delay = topology.get_queue(Role::Delay);
        let dead_letter_exchange = delay.get_actual_arguments().and_then(|table| table.get(DEAD_LETTER_EXCHANGE));
        // The default exchange has no bindings, so nothing that it routes can be copied.
        topology.receives_dead_letters =
            !delay.presence.is_missing() && dead_letter_exchange != Some(&Scalar::String(String::new()));
        let queue_type = topology.get_queue(Role::Delay).get_type().unwrap_or(broker.queue_type);

        for (role, name) in [(Role::Release, &self.release), (Role::Watch, &self.watch)] {
            let queue = &mut topology.queues[role as usize];
            if role == Role::Watch && live_queues.has_watch_queue {
                tracing::warn!(
                    queue = %queue.name,
                    "a live worker's watch queue exists, so shadow mode consumes it. While no worker runs, its \
                     messages expire into the release queue. Unless you are about to go live, stop the workers and \
                     delete that queue"
                );
                queue.declare_and_bind(connection).await?;
            } else {
                queue.name = name;
                queue.presence = inspect::find_queue(connection, name).await?;
                queue.arguments = build_default_arguments(role, queue_type);
                queue.arguments.insert("x-expires".into(), Scalar::Integer(broker.shadow_expiry.0.as_millis() as i64));
                if role == Role::Watch {
                    queue.arguments.insert(DEAD_LETTER_EXCHANGE.into(), Scalar::String(String::new()));
                    queue.arguments.insert(DEAD_LETTER_KEY.into(), Scalar::String(self.release.to_string()));
                }
                queue.declare_if_missing(connection).await?;
                // No administrator binds this queue, so a refusal is an error even if the queue exists.
                queue.bind(connection).await?;
            }
        }
        Ok(topology)
    }
}

/// Names the permissions of shadow mode. `topology --apply` is no fix: the live watch queue that it creates would
/// dead-letter extra messages to the shop's consumer.
pub fn explain_access_refusal(error: Error, config: &Config) -> Error {
    let broker = &config.broker;
    match error.fault() {
        Fault::Forbidden if config.is_shadow() => Error::Config(format!(
            "--shadow: the account of broker.url (AMQP_URL) lacks a permission ({error}). Grant it configure, write \
             and read on the queues whose names contain {INFIX:?}, write on amq.default, and read on the exchanges of \
             broker.create_key ({}) and broker.release_key ({}), which must exist. See docs/permissions.md#shadow-mode",
            broker.exchange,
            broker.get_release_exchange(),
        )),
        _ => error,
    }
}

/// Whether `name` is a shadow's replacement of the queue `live_name`.
pub fn is_shadow_queue(name: &str, live_name: &str) -> bool {
    name.strip_prefix(truncate_name(live_name)).is_some_and(|suffix| suffix.starts_with(INFIX))
}

const INFIX: &str = ".shadow.";

fn format_prefix(live_name: &str) -> String {
    format!("{}{INFIX}", truncate_name(live_name))
}

/// Leaves room for the suffix within AMQP's limit of 255 bytes.
fn truncate_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(239)]
}
