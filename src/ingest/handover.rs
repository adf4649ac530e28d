//! Stores the messages in the queues that shadow mode has left, and deletes those queues.

use std::sync::Arc;
use std::time::Duration;

use lapin::{Channel, Connection};

use super::consumer::drain_queue;
use super::route::Source;
use crate::amqp::consumer::Subscription;
use crate::amqp::inspect::{self, ExistingQueue};
use crate::amqp::shadow::ShadowQueues;
use crate::amqp::topology::{Queue, Role, Topology};
use crate::amqp::{Broker, REQUEST_TIMEOUT};
use crate::config::AmqpName;
use crate::error::with_timeout;
use crate::pipeline::Pipeline;
use crate::{Error, Fault, Result};

const PREFETCH: u16 = 1000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Handover<'a> {
    pipeline: &'a Arc<Pipeline>,
    broker: &'a Broker,
    topology: &'a Topology<'a>,
    connection: &'a Connection,
    /// Each shadow queue that exists, and the queue of `topology` that replaces it.
    queues: Vec<(&'a AmqpName, &'a Queue<'a>)>,
}

impl<'a> Handover<'a> {
    /// Stores the deadlines in the shadow's watch queue. `topology` must be bound, so that no message falls between
    /// the two, and not yet consumed, so that the ingest barrier holds the evaluations back.
    pub async fn start(
        pipeline: &'a Arc<Pipeline>,
        broker: &'a Broker,
        topology: &'a Topology<'a>,
        connection: &'a Connection,
        shadow_queues: &'a ShadowQueues<'a>,
    ) -> Result<Self> {
        let mut handover = Self { pipeline, broker, topology, connection, queues: Vec::new() };
        for (role, name) in [(Role::Watch, &shadow_queues.watch), (Role::Release, &shadow_queues.release)] {
            let replacement = topology.get_queue(role);
            if replacement.name != name && handover.find_queue(name).await?.is_some() {
                handover.queues.push((name, replacement));
            }
        }
        handover.drain_queues(Role::Watch).await.map(|()| handover)
    }

    /// Evaluates the messages in the shadow's release queue, and deletes the queues. `topology` must be consumed.
    pub async fn finish(&self) -> Result<()> {
        loop {
            self.drain_queues(Role::Release).await?;
            if self.delete_unused_queues().await? {
                return Ok(());
            }
            // Another worker may hold messages, which return to the queue if it fails to store them.
            tokio::time::sleep(RETRY_INTERVAL + RETRY_INTERVAL.mul_f64(fastrand::f64())).await;
            self.drain_queues(Role::Watch).await?;
        }
    }

    async fn drain_queues(&self, role: Role) -> Result<()> {
        for (name, replacement) in self.queues.iter().filter(|(_, replacement)| replacement.role == role) {
            match self.unbind_and_drain(name, replacement).await {
                // Another worker has deleted it.
                Err(error) if error.fault() == Fault::Absent => {}
                result => result.map_err(|error| explain_access_refusal(name, error))?,
            }
        }
        Ok(())
    }

    async fn unbind_and_drain(&self, name: &AmqpName, replacement: &Queue<'_>) -> Result<()> {
        let unbind = async |channel: Channel| {
            let (exchange, key) = (replacement.exchange.into(), replacement.routing_key.into());
            channel.queue_unbind(name.into(), exchange, key, Default::default()).await
        };
        with_timeout(REQUEST_TIMEOUT, "broker", inspect::run_request(self.connection, unbind)).await?;
        let source = if replacement.role == Role::Watch { Source::Watch } else { Source::Release };
        let (connections, mut subscription) = (self.broker.connect_consumers(1).await?, None);
        let drain = async {
            let opened = with_timeout(REQUEST_TIMEOUT, "broker", Subscription::open(&connections[0], name, PREFETCH));
            drain_queue(self.pipeline, self.topology, source, subscription.insert(opened.await?)).await
        };
        let outcome = drain.await;
        connections[0].close().await;
        outcome
    }

    /// Deletes all queues, or returns false if one has a message or a consumer.
    async fn delete_unused_queues(&self) -> Result<bool> {
        for (name, _) in &self.queues {
            if self.find_queue(name).await?.is_some_and(|queue| queue.message_count + queue.consumer_count > 0) {
                return Ok(false);
            }
        }
        for (name, _) in &self.queues {
            let delete = async |channel: Channel| channel.queue_delete((*name).into(), Default::default()).await;
            let deleted = with_timeout(REQUEST_TIMEOUT, "broker", inspect::run_request(self.connection, delete)).await;
            deleted.map_err(|error| explain_access_refusal(name, error))?;
            tracing::info!(queue = %name, "stored the messages of a shadow queue, and deleted it");
        }
        Ok(true)
    }

    async fn find_queue(&self, name: &AmqpName) -> Result<Option<ExistingQueue>> {
        let presence = with_timeout(REQUEST_TIMEOUT, "broker", inspect::find_queue(self.connection, name)).await?;
        Ok(presence.as_existing().cloned())
    }
}

fn explain_access_refusal(name: &AmqpName, error: Error) -> Error {
    match error.fault() {
        Fault::Forbidden => Error::Config(format!(
            "shadow mode has left the queue {name}, and this account may not drain and delete it ({error}). Grant it \
             the permissions of shadow mode (docs/permissions.md), or delete that queue with the deadlines in it"
        )),
        _ => error,
    }
}
