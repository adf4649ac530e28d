//! A subscription to one queue.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};

use super::budget::ByteBudget;
use super::connection::ConsumerConnection;
use super::{Body, inspect};
use crate::config::AmqpName;
use crate::domain::Time;
use crate::{Error, Fault, Result};

pub struct Subscription {
    channel: Channel,
    consumer: Consumer,
    queue: AmqpName,
    pub prefetch: u16,
    /// Whether the account may declare the queue passively.
    can_inspect: bool,
    budget: Arc<ByteBudget>,
}

/// A received message. Its body counts against the connection's byte budget until it is dropped.
pub struct Delivery {
    inner: lapin::message::Delivery,
    budget: Arc<ByteBudget>,
}

#[derive(Debug, Clone, Copy)]
pub struct QueueDepth {
    /// The messages that the broker has not yet sent to any consumer.
    pub ready_count: u32,
    pub consumer_count: u32,
}

impl Subscription {
    pub async fn open(
        ConsumerConnection { connection, budget }: &ConsumerConnection,
        queue: &AmqpName,
        prefetch: u16,
    ) -> Result<Self> {
        // A refused declaration closes its channel, so test the permission on a separate one.
        let can_inspect = match inspect::declare_queue(connection, queue, None).await {
            Err(error) if error.fault() == Fault::Forbidden => false,
            declared => declared.map(|_| true)?,
        };
        let channel = connection.create_channel().await?;
        channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
        let options = BasicConsumeOptions::default();
        let consumer =
            channel.basic_consume(queue.into(), "order-release".into(), options, FieldTable::default()).await?;
        Ok(Self { channel, consumer, queue: queue.clone(), prefetch, can_inspect, budget: budget.clone() })
    }

    /// Waits for the next delivery. It is cancel safe.
    pub async fn receive(&mut self) -> Result<Delivery> {
        let cancelled = || Error::Unavailable(format!("the broker ended the subscription to {}", self.queue));
        Ok(Delivery { inner: self.consumer.next().await.ok_or_else(cancelled)??, budget: self.budget.clone() })
    }

    /// Returns the next delivery if one is buffered, without waiting.
    pub fn try_receive(&mut self) -> Result<Option<Delivery>> {
        tokio::task::unconstrained(self.receive()).now_or_never().transpose()
    }

    /// With `multiple`, also acknowledges every earlier delivery.
    pub async fn acknowledge(&self, tag: u64, multiple: bool) -> Result<()> {
        Ok(self.channel.basic_ack(tag, BasicAckOptions { multiple }).await?)
    }

    /// Returns the queue's depth, or `None` if the account may not inspect the queue. Every message that the broker had
    /// assigned to this subscription at the time of the measurement is delivered before the result.
    pub fn measure_queue(&self) -> impl Future<Output = Result<Option<QueueDepth>>> + Send + use<> {
        let (channel, queue, prefetch, can_inspect) =
            (self.channel.clone(), self.queue.clone(), self.prefetch, self.can_inspect);
        async move {
            let mut depth = None;
            if can_inspect {
                let options = QueueDeclareOptions { passive: true, ..Default::default() };
                let queue = channel.queue_declare((&queue).into(), options, FieldTable::default()).await?;
                depth = Some(QueueDepth { ready_count: queue.message_count(), consumer_count: queue.consumer_count() });
            }
            // A no-op used as a barrier: its reply follows the deliveries that were queued in the channel.
            channel.basic_qos(prefetch, BasicQosOptions::default()).await?;
            Ok(depth)
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.budget.release(self.inner.data.len());
    }
}

impl Delivery {
    pub fn get_tag(&self) -> u64 {
        self.inner.delivery_tag
    }

    pub fn get_body(&self) -> Body<'_> {
        Body::parse(&self.inner.data)
    }

    pub fn get_exchange(&self) -> &str {
        self.inner.exchange.as_str()
    }

    pub fn get_routing_key(&self) -> &str {
        self.inner.routing_key.as_str()
    }

    pub fn get_expiration(&self) -> Option<&str> {
        self.inner.properties.expiration().as_ref().map(|ttl| ttl.as_str())
    }

    /// The producer's `timestamp` property.
    pub fn get_timestamp(&self) -> Option<Time> {
        Time::from_timestamp((*self.inner.properties.timestamp())?.try_into().ok()?, 0)
    }

    /// Returns kombu's `compression` header, or else `content_encoding`.
    pub fn get_encoding(&self) -> Option<&str> {
        let compression = self.get_header("compression").and_then(AMQPValue::as_long_string);
        let compression = compression.and_then(|text| str::from_utf8(text.as_bytes()).ok());
        compression.or(self.inner.properties.content_encoding().as_ref().map(|text| text.as_str()))
    }

    pub fn get_header(&self, name: &str) -> Option<&AMQPValue> {
        self.inner.properties.headers().as_ref()?.inner().get(name)
    }
}
