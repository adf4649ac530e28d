//! Detects queues that would not work on the broker's version, before anything is declared.

use futures_util::future::select_ok;
use lapin::Connection;

use super::Broker;
use super::inspect::QUEUE_TYPE;
use super::topology::{Queue, Role, Topology};
use crate::config::Scalar;
use crate::text::parse_version;
use crate::{Config, Error, Result};

/// Older versions accept a TTL on a quorum queue, but never expire a message.
const MIN_QUORUM_TTL_VERSION: (u32, u32) = (3, 10);

/// Why the queues would not work, and the fix.
pub struct UnsupportedTopology {
    pub message: String,
    pub fix: String,
}

/// Inspects the topology, and fails if its queues would not work.
pub async fn inspect_supported<'a>(
    broker: &Broker,
    connection: &Connection,
    config: &'a Config,
) -> Result<Topology<'a>> {
    let topology = Topology::inspect(connection, config).await?;
    match find_unsupported(broker, &topology).await? {
        Some(UnsupportedTopology { message, fix }) => Err(Error::Config(format!("{message}: {fix}"))),
        None => Ok(topology),
    }
}

/// Finds a quorum queue, existing or to be created, whose messages must expire on a broker that would not expire them.
pub async fn find_unsupported(broker: &Broker, topology: &Topology<'_>) -> Result<Option<UnsupportedTopology>> {
    let quorum = Scalar::String("quorum".into());
    let is_quorum =
        |queue: &&Queue<'_>| queue.get_actual_arguments().and_then(|all| all.get(QUEUE_TYPE)) == Some(&quorum);
    let quorum_queues = || topology.queues.iter().filter(is_quorum);
    let Some(queue) = quorum_queues().find(|queue| queue.role != Role::Release) else { return Ok(None) };

    let (version, _) = select_ok(broker.addresses.iter().map(|address| Box::pin(address.fetch_version())))
        .await
        .map_err(|error| Error::Unavailable(format!("the broker did not report its version: {error}")))?;
    let Some(version) = version.filter(|version| parse_version(version) < MIN_QUORUM_TTL_VERSION) else {
        return Ok(None);
    };
    let existing_queues = quorum_queues().filter(|queue| !queue.presence.is_missing());
    let replacements: String =
        existing_queues.map(|queue| format!(" and replace {} with a classic queue", queue.name)).collect();
    Ok(Some(UnsupportedTopology {
        message: format!("{} needs message TTLs, which quorum queues lack on RabbitMQ {version}", queue.name),
        fix: format!("set broker.queue_type = \"classic\"{replacements}, or upgrade RabbitMQ to 3.10 or newer"),
    }))
}
