//! Publishes order-created messages.

use std::sync::Arc;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::FieldTable;

use crate::amqp::Broker;
use crate::amqp::pool::PublisherPool;
use crate::amqp::publisher::OutgoingMessage;
use crate::config::AmqpName;
use crate::domain::order_id::validate_id;
use crate::domain::trace;
use crate::{Config, Result};

/// An order-created message: an order's id and its payment window.
#[derive(Debug, Clone)]
pub struct OrderCreated {
    body: Vec<u8>,
    window: Duration,
    trace: Option<String>,
}

impl OrderCreated {
    /// The message for order `id`, which must be paid within `window`.
    pub fn new(id: &str, window: Duration) -> Result<Self> {
        super::validate_window(window)?;
        validate_id(id)?;
        Ok(Self::with_body(serde_json::json!({ "order_id": id }).to_string().into_bytes(), window))
    }

    pub(crate) fn with_body(body: Vec<u8>, window: Duration) -> Self {
        Self { body, window, trace: None }
    }

    /// Adds a W3C trace context, which is propagated to the `order.released` event. A malformed one is ignored.
    pub fn traced(self, traceparent: &str, tracestate: Option<&str>) -> Self {
        Self { trace: trace::pack_context(traceparent, tracestate), ..self }
    }

    fn to_message(&self) -> OutgoingMessage<'_> {
        // Rounding up keeps the TTL from ending before the window.
        let ttl = self.window.as_nanos().div_ceil(1_000_000).to_string();
        let properties = BasicProperties::default().with_expiration(ttl.into());
        let trace_headers = self.trace.iter().flat_map(|context| trace::to_headers(context));
        OutgoingMessage::new(&self.body, properties, FieldTable::default(), trace_headers)
    }
}

/// Publishes persistent messages and waits for the broker's confirms. Clones share one connection pool.
///
/// After an error, the broker may or may not have accepted a message. Publishing it again is always safe,
/// and goes to the broker's next address.
#[derive(Clone)]
pub struct Producer(Arc<ProducerInner>);

struct ProducerInner {
    pool: PublisherPool,
    exchange: AmqpName,
    key: AmqpName,
}

impl Producer {
    /// Connects on first use. Call it within a Tokio runtime.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self(Arc::new(ProducerInner {
            pool: PublisherPool::new(&Broker::new(config)?, "producer"),
            exchange: config.broker.exchange.clone(),
            key: config.broker.create_key.clone(),
        })))
    }

    /// Publishes one message. It fails within seconds if the broker is blocked or unresponsive.
    pub async fn publish(&self, message: &OrderCreated) -> Result<()> {
        self.publish_all(std::slice::from_ref(message)).await
    }

    /// Publishes many messages without waiting for each confirm in turn.
    pub async fn publish_all(&self, messages: &[OrderCreated]) -> Result<()> {
        let ProducerInner { pool, exchange, key } = &*self.0;
        pool.publish_all(exchange, key, messages, OrderCreated::to_message).await
    }
}

impl std::fmt::Debug for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").field("exchange", &self.0.exchange).field("key", &self.0.key).finish_non_exhaustive()
    }
}
