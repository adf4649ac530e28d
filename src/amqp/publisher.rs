//! Persistent, confirmed, pipelined publishing.

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};

use crate::config::AmqpName;
use crate::{Error, Fault, Result};

pub struct OutgoingMessage<'a> {
    body: &'a [u8],
    properties: BasicProperties,
}

impl<'a> OutgoingMessage<'a> {
    /// Creates a persistent message, which is JSON unless `properties` has a content type.
    /// `string_headers` are added to `headers`.
    pub fn new<'h>(
        body: &'a [u8],
        properties: BasicProperties,
        mut headers: FieldTable,
        string_headers: impl Iterator<Item = (&'static str, &'h str)>,
    ) -> Self {
        for (name, value) in string_headers {
            headers.insert(name.into(), AMQPValue::LongString(value.into()));
        }
        let content_type = properties.content_type().clone().unwrap_or_else(|| "application/json".into());
        let properties = properties.with_delivery_mode(2).with_content_type(content_type);
        Self {
            body,
            properties: if headers.inner().is_empty() { properties } else { properties.with_headers(headers) },
        }
    }
}

pub async fn create_confirm_channel(connection: &Connection) -> Result<Channel> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    Ok(channel)
}

/// Returns for each message whether the broker acknowledged it; the broker sends a nack if any bound queue rejects it.
/// With `mandatory`, fails with [`Error::Unroutable`] if a message reached no queue.
pub async fn publish_messages<'a>(
    channel: &Channel,
    exchange: &AmqpName,
    routing_key: &AmqpName,
    mandatory: bool,
    messages: impl Iterator<Item = OutgoingMessage<'a>>,
) -> Result<Vec<bool>> {
    let unroutable = || Error::Unroutable { exchange: exchange.to_string(), key: routing_key.to_string() };
    let convert_error = |error: lapin::Error| match Error::from(error) {
        error if error.fault() == Fault::Absent => unroutable(),
        error => error,
    };
    let options = BasicPublishOptions { mandatory, immediate: false };
    // A publish completes only when its bytes are written, so run them concurrently.
    let writes: Vec<_> = messages
        .map(|message| {
            channel.basic_publish(exchange.into(), routing_key.into(), options, message.body, message.properties)
        })
        .collect();
    let confirms = futures_util::future::join_all(writes).await;
    let (mut acks, mut is_returned) = (Vec::with_capacity(confirms.len()), false);
    for confirm in confirms {
        let confirmation = confirm.map_err(convert_error)?.await.map_err(convert_error)?;
        acks.push(confirmation.is_ack());
        is_returned |= confirmation.take_message().is_some();
    }
    // lapin may attach a returned message to another message's confirm, so one return fails the whole call.
    if is_returned { Err(unroutable()) } else { Ok(acks) }
}
