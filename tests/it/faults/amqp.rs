//! The shop's AMQP clients, which reconnect after broker failures.

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Confirmation, Connection};

use super::history::{self, Event};
use super::test_cluster::{TestCluster, sleep_ms, with_timeout};
use crate::harness::{EXCHANGE, Message, SECOND};

const EVENT_KEY: &str = "order.released";
/// After this timeout, the client fails over to the next node.
const RESPONSE_TIMEOUT: i64 = 10 * SECOND;

pub struct Client {
    nodes: Vec<String>,
    connection: Option<(Connection, Channel)>,
}

impl Client {
    pub fn new(cluster: &TestCluster) -> Self {
        Self { nodes: cluster.get_node_urls(), connection: None }
    }

    /// Runs `operation` on a channel in confirm mode. After a failure, the next call connects to the next node.
    pub async fn try_with_channel<T>(
        &mut self,
        operation: impl AsyncFnOnce(&Connection, &Channel) -> lapin::Result<T>,
    ) -> Option<T> {
        let outcome = with_timeout(RESPONSE_TIMEOUT, async {
            if self.connection.is_none() {
                let connection = Connection::connect(&self.nodes[0], Default::default()).await?;
                let channel = connection.create_channel().await?;
                channel.confirm_select(Default::default()).await?;
                self.connection = Some((connection, channel));
            }
            let (connection, channel) = self.connection.as_ref().unwrap();
            operation(connection, channel).await
        });
        let outcome = outcome.await.and_then(Result::ok);
        if outcome.is_none() {
            self.disconnect().await;
            self.nodes.rotate_left(1);
            sleep_ms(250).await;
        }
        outcome
    }

    /// Closes the connection explicitly: if the broker confirms a subscription late, lapin keeps a dropped one open.
    async fn disconnect(&mut self) {
        if let Some((connection, _channel)) = self.connection.take() {
            with_timeout(SECOND, connection.close(200, "".into())).await;
        }
    }

    /// Republishes all `messages` until each is confirmed, as a shop's outbox does.
    pub async fn publish(&mut self, messages: &[Message]) {
        while self.try_with_channel(async |_, channel| publish_and_confirm(channel, messages).await).await != Some(true)
        {
            sleep_ms(100).await;
        }
    }
}

/// Publishes `messages`, and returns whether the broker confirmed all of them.
pub async fn publish_and_confirm(channel: &Channel, messages: &[Message]) -> lapin::Result<bool> {
    let writes = messages.iter().map(|Message { exchange, routing_key, properties, body }| {
        let (exchange, key) = (exchange.as_str().into(), routing_key.as_str().into());
        channel.basic_publish(exchange, key, Default::default(), body, properties.clone())
    });
    let confirms = try_join_all(try_join_all(writes).await?).await?;
    Ok(confirms.iter().all(Confirmation::is_ack))
}

/// Binds a queue for the events, of a type that survives every fault of this run.
pub async fn declare_event_queue(cluster: &TestCluster) {
    let mut arguments = FieldTable::default();
    if cluster.plan.cluster {
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
    }
    let declare = async |_: &Connection, channel: &Channel| {
        channel.queue_declare(EVENT_KEY.into(), QueueDeclareOptions::durable(), arguments.clone()).await?;
        channel
            .queue_bind(EVENT_KEY.into(), EXCHANGE.into(), EVENT_KEY.into(), Default::default(), Default::default())
            .await
    };
    let mut client = Client::new(cluster);
    while client.try_with_channel(&declare).await.is_none() {}
}

/// Describes the event queue, to distinguish events that a node does not route from those that are not delivered.
pub async fn describe_event_queue(cluster: &TestCluster) -> String {
    let mut routes = Vec::new();
    for node in cluster.get_node_urls() {
        let mut client = Client { nodes: vec![node], connection: None };
        let routed = client.try_with_channel(async |_, channel| {
            let options = BasicPublishOptions { mandatory: true, ..Default::default() };
            let sent =
                channel.basic_publish(EXCHANGE.into(), EVENT_KEY.into(), options, &[], Default::default()).await?;
            Ok(sent.await? == Confirmation::Ack(None))
        });
        routes.push(routed.await);
    }
    let queue = cluster.get_management_api(0, &format!("queues/%2f/{EVENT_KEY}")).await.unwrap_or_default();
    let (ready, unacknowledged) = (&queue["messages_ready"], &queue["messages_unacknowledged"]);
    format!(
        "The events' queue has {ready} ready and {unacknowledged} unacknowledged. Each node routes to it: {routes:?}"
    )
}

/// Consumes events into the history until the future is dropped.
pub async fn consume_events(cluster: &TestCluster) -> ! {
    loop {
        let mut client = Client::new(cluster);
        fastrand::shuffle(&mut client.nodes);
        let subscribed = client.try_with_channel(async |_, channel| {
            channel.basic_qos(5000, Default::default()).await?;
            channel.basic_consume(EVENT_KEY.into(), "auditor".into(), Default::default(), Default::default()).await
        });
        let Some(consumer) = subscribed.await else { continue };
        let mut batches = consumer.ready_chunks(1000);
        // A timeout may mean that the node is partitioned from its cluster.
        while let Some(Some(batch)) = with_timeout(5 * SECOND, batches.next()).await {
            let Ok(batch) = batch.into_iter().collect::<Result<Vec<_>, _>>() else { break };
            cluster.history.borrow_mut().events.extend(batch.iter().map(|delivery| {
                let message_id = delivery.properties.message_id().as_ref().map_or("", |id| id.as_str());
                Event::new(history::Channel::Amqp, message_id, &delivery.data, cluster.now())
            }));
            with_timeout(RESPONSE_TIMEOUT, batch.last().unwrap().ack(BasicAckOptions { multiple: true })).await;
            sleep_ms(20).await;
        }
        // Dropping the consumer would send `basic.cancel`, which leaves events unacknowledged on a partitioned node for
        // 65 s.
        client.disconnect().await;
    }
}
