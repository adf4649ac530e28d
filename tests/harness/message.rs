//! Builder for the AMQP messages that a producer sends.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;

use super::{CREATE_KEY, DELAY_QUEUE, EXCHANGE, RELEASE_KEY};

#[derive(Clone, Debug)]
pub struct Message {
    pub exchange: String,
    pub routing_key: String,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Message {
    /// A persistent order-created message with this body and no TTL.
    pub fn with_body(body: impl Into<Vec<u8>>) -> Self {
        Self {
            exchange: EXCHANGE.to_owned(),
            routing_key: CREATE_KEY.to_owned(),
            properties: BasicProperties::default().with_delivery_mode(2),
            body: body.into(),
        }
    }

    pub fn created(id: &str) -> Self {
        Self::with_body(json!({ "order_id": id }).to_string())
    }

    /// A message routed directly to the release queue, bypassing the delay queue.
    pub fn direct(id: &str) -> Self {
        Self::created(id).with_route(EXCHANGE, RELEASE_KEY)
    }

    /// The message that the delay queue dead-letters when a TTL of `ttl` ms expires.
    pub fn dead_letter(id: &str, ttl: i64) -> Self {
        let mut death = FieldTable::default();
        for (name, value) in [("reason", "expired"), ("queue", DELAY_QUEUE), ("original-expiration", &ttl.to_string())]
        {
            death.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        Self::direct(id).with_header("x-death", AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into()))
    }

    pub fn with_header(mut self, name: &str, value: AMQPValue) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value);
        self.properties = self.properties.with_headers(headers);
        self
    }

    pub fn with_ttl(mut self, ms: i64) -> Self {
        self.properties = self.properties.with_expiration(ms.to_string().into());
        self
    }

    pub fn with_route(mut self, exchange: &str, routing_key: &str) -> Self {
        exchange.clone_into(&mut self.exchange);
        routing_key.clone_into(&mut self.routing_key);
        self
    }
}
