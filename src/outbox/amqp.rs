//! Publishes events on a connection of their own, because an alarm blocks a connection that publishes.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use lapin::{BasicProperties, Channel, Connection};
use tokio::sync::Mutex;

use super::{Outcome, RelayLimits, Sink};
use crate::amqp::publisher::{self, OutgoingMessage};
use crate::amqp::{self, Broker, REQUEST_TIMEOUT};
use crate::config::EventRoute;
use crate::domain::destination::Destination;
use crate::domain::event::OutboxEvent;
use crate::domain::{Time, trace};
use crate::error::with_timeout;
use crate::pipeline::Pipeline;
use crate::processor::flow_control::DeferrableWork;
use crate::storage::outbox::OutboxRow;
use crate::telemetry::spans::Spans;
use crate::{Config, Error, Result};

/// The longest that a backlog of releases delays events.
const MAX_BACKLOG_DELAY: Duration = Duration::from_secs(30);

pub struct AmqpSink {
    config: Arc<Config>,
    route: EventRoute,
    broker: Arc<Broker>,
    spans: Spans,
    /// `None` while in use, and after an error.
    publisher: Mutex<Option<(Arc<Connection>, Channel)>>,
    /// The connection of the last channel. After an error the sink leaves it, since its node may be partitioned.
    last_connection: Mutex<Weak<Connection>>,
}

impl Sink for AmqpSink {
    type Entry = OutboxEvent;

    const DESTINATION: Destination = Destination::Amqp;
    const OPERATION: &'static str = "sending events";

    fn get_limits(&self) -> RelayLimits {
        RelayLimits {
            entries_per_claim: 500,
            max_concurrent_claims: 1,
            // After a nack, each retry gives the other subscribers a duplicate.
            max_retry_backoff: Duration::from_mins(5),
            // After any other failure, usually no queue has received the events.
            max_error_backoff: Duration::from_secs(30),
        }
    }

    /// Until the consumer has subscribed, the exchange may not exist.
    fn is_ready(&self, pipeline: &Pipeline) -> bool {
        pipeline.status.is_subscribed()
    }

    /// Connects, and yields to a backlog of releases.
    async fn prepare_claim(&self, pipeline: &Pipeline, due_since: Instant) -> Result<()> {
        let publisher = self.take_publisher().await?;
        *self.publisher.lock().await = Some(publisher);
        let backlog = pipeline.processor.wait_for_backlog(DeferrableWork::Events, due_since + MAX_BACKLOG_DELAY);
        pipeline.stop.run_until_cancelled(backlog).await;
        Ok(())
    }

    /// A nack is no error: newer events must still reach the other subscribers without delay.
    async fn deliver_rows(&self, rows: &[OutboxRow<OutboxEvent>], _now: Time) -> Result<Vec<Outcome>> {
        let (connection, channel) = self.take_publisher().await?;
        let acks = self.publish_events(&connection, &channel, rows).await?;
        *self.publisher.lock().await = Some((connection, channel));
        let nack = Outcome::Retry(format!(
            "a queue bound to exchange \"{}\" with {} \"{}\" is full or unavailable. Drain or unbind it",
            self.config.get_event_exchange(),
            self.route.config_key,
            self.route.routing_key,
        ));
        Ok(acks.into_iter().map(|is_ack| if is_ack { Outcome::Delivered } else { nack.clone() }).collect())
    }

    async fn close(self) {
        self.spans.flush().await;
        if let Some(connection) = self.publisher.into_inner().and_then(|(connection, _)| Arc::into_inner(connection)) {
            amqp::close_connection(&connection).await;
        }
    }
}

impl AmqpSink {
    pub fn new(config: Arc<Config>, route: EventRoute, broker: Arc<Broker>, spans: Spans) -> Self {
        Self { config, route, broker, spans, publisher: Mutex::default(), last_connection: Mutex::default() }
    }

    /// Returns the open connection and channel, or new ones.
    async fn take_publisher(&self) -> Result<(Arc<Connection>, Channel)> {
        if let Some((connection, channel)) = self.publisher.lock().await.take()
            && connection.status().connected()
            && channel.status().connected()
        {
            return Ok((connection, channel));
        }
        let mut last_connection = self.last_connection.lock().await;
        let connection = self.broker.connect_for_events(&last_connection).await?;
        *last_connection = Arc::downgrade(&connection);
        let channel = with_timeout(REQUEST_TIMEOUT, "broker", publisher::create_confirm_channel(&connection)).await?;
        Ok((connection, channel))
    }

    /// Returns for each event whether the broker acknowledged it.
    async fn publish_events(
        &self,
        connection: &Connection,
        channel: &Channel,
        rows: &[OutboxRow<OutboxEvent>],
    ) -> Result<Vec<bool>> {
        let config = &self.config;
        let headers = amqp::build_field_table(config.event.headers.iter().map(|(name, value)| (&**name, value)));
        let messages: Vec<_> = (rows.iter().flat_map(|row| &row.entries))
            .map(|event| {
                let properties = BasicProperties::default()
                    .with_message_id(event.id.as_str().into())
                    .with_content_type(event.get_content_type().into());
                let context = event.trace.as_ref().map(|traced| self.spans.record_release(traced));
                OutgoingMessage::new(
                    event.get_payload().as_bytes(),
                    properties,
                    headers.clone(),
                    context.iter().flat_map(|context| trace::to_headers(context)),
                )
            })
            .collect();
        let (exchange, key) = (config.get_event_exchange(), &self.route.routing_key);
        let mut acks =
            pin!(publisher::publish_messages(channel, exchange, key, self.route.is_required, messages.into_iter()));
        loop {
            match tokio::time::timeout(REQUEST_TIMEOUT, &mut acks).await {
                Ok(Err(Error::Unroutable { .. })) if self.route.is_required => {
                    return Err(Error::Unavailable(format!(
                        "no queue is bound to exchange \"{exchange}\" with event.routing_key \"{key}\". \
                         Bind the subscriber's queue, or set event.required = false to discard the events"
                    )));
                }
                Ok(result) => return result,
                // Another connection would be blocked too, and the broker would keep them all.
                Err(_) if connection.status().blocked() => {
                    tracing::warn!("events wait for the broker's alarm to clear")
                }
                Err(_) => return Err(Error::Unavailable("the broker does not confirm events".into())),
            }
        }
    }
}
