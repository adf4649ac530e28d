//! Publishes for concurrent callers, over pooled connections and with failover between nodes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use deadpool_lapin::{Pool, PoolError};
use lapin::{Channel, ConnectionStatus};
use tokio::sync::Semaphore;

use super::Broker;
use super::connection::explain_connect_error;
use super::publisher::{self, OutgoingMessage};
use crate::config::AmqpName;
use crate::error::with_timeout;
use crate::{Error, Result};

/// The timeout of each step: waiting for a permit, opening a channel, and publishing one chunk.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How many messages are sent before their confirms are awaited.
const CHUNK_SIZE: usize = 5000;
/// A pool grows only while callers open channels concurrently, so a sequential caller uses one connection.
const MAX_CONNECTIONS_PER_NODE: usize = 4;
/// Keeps the channel count well below the broker's limit for a connection.
const MAX_CONCURRENT_CALLS: usize = 128;

/// It has no `Debug`, because that of a [`Pool`] shows the password.
pub struct PublisherPool {
    /// One connection pool for each node.
    pools: Vec<Pool>,
    current_node: AtomicUsize,
    /// A channel serves one call at a time, so a returned message belongs to that call.
    /// After an error or a cancellation it is dropped, because confirms may be outstanding.
    idle_channels: Mutex<Vec<PooledChannel>>,
    call_permits: Semaphore,
}

struct PooledChannel {
    node_index: usize,
    channel: Channel,
    connection: ConnectionStatus,
}

impl PublisherPool {
    /// Connects on first use. `purpose` is part of the connection name that the broker shows.
    pub fn new(broker: &Broker, purpose: &'static str) -> Self {
        let pools = broker.addresses.iter().map(|address| address.create_pool(purpose, MAX_CONNECTIONS_PER_NODE));
        Self {
            pools: pools.collect(),
            current_node: AtomicUsize::new(0),
            idle_channels: Mutex::default(),
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
        }
    }

    /// Succeeds only if every message reached a queue and was acknowledged.
    /// After a failure, the next call uses the next node.
    pub async fn publish_all<'a, T>(
        &self,
        exchange: &AmqpName,
        routing_key: &AmqpName,
        items: &'a [T],
        to_message: fn(&'a T) -> OutgoingMessage<'a>,
    ) -> Result<()> {
        let _permit = with_timeout(STEP_TIMEOUT, "broker", async { Ok(self.call_permits.acquire().await) }).await?;
        let pooled = self.acquire_channel().await?;
        for chunk in items.chunks(CHUNK_SIZE) {
            let messages = chunk.iter().map(to_message);
            let publish = publisher::publish_messages(&pooled.channel, exchange, routing_key, true, messages);
            let error = match with_timeout(STEP_TIMEOUT, "broker", publish).await {
                Ok(acks) if !acks.contains(&false) => continue,
                Ok(_) => Error::Unavailable("the broker refused a message: a queue is full or unavailable".into()),
                Err(error) => error,
            };
            // A node that is partitioned from its cluster still opens channels, so fail over here too.
            self.current_node.store((pooled.node_index + 1) % self.pools.len(), Ordering::Relaxed);
            return Err(if pooled.connection.blocked() { make_blocked_error() } else { error });
        }
        self.idle_channels.lock().expect("no holder panics").push(pooled);
        Ok(())
    }

    /// Returns an idle channel to the current node, or opens one on the first node that responds.
    async fn acquire_channel(&self) -> Result<PooledChannel> {
        let first_node = self.current_node.load(Ordering::Relaxed);
        while let Some(pooled) = { self.idle_channels.lock().expect("no holder panics").pop() } {
            if pooled.node_index == first_node && pooled.channel.status().connected() && pooled.connection.connected() {
                return if pooled.connection.blocked() { Err(make_blocked_error()) } else { Ok(pooled) };
            }
        }
        let mut result = Err(make_blocked_error());
        for node_index in (first_node..self.pools.len()).chain(0..first_node) {
            result = with_timeout(STEP_TIMEOUT, "broker", self.open_channel(node_index)).await;
            if result.is_ok() {
                self.current_node.store(node_index, Ordering::Relaxed);
                break;
            }
        }
        result
    }

    /// The connection returns to its pool once the channel is open, since AMQP multiplexes channels.
    async fn open_channel(&self, node_index: usize) -> Result<PooledChannel> {
        let connection = self.pools[node_index].get().await.map_err(|error| match error {
            PoolError::Backend(error) => explain_connect_error(error.into()),
            other => Error::Unavailable(other.to_string()),
        })?;
        // The pool's health check accepts a blocked connection.
        if connection.status().blocked() {
            return Err(make_blocked_error());
        }
        let channel = publisher::create_confirm_channel(&connection).await?;
        Ok(PooledChannel { node_index, channel, connection: connection.status().clone() })
    }
}

fn make_blocked_error() -> Error {
    Error::Unavailable("the broker has blocked publishers, because of a memory or disk alarm".into())
}
