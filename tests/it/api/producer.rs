//! `Producer` returns `Ok` only after the broker confirms that a message is queued, and otherwise returns the cause.

use std::time::Duration;

use order_release::{Config, OrderCreated, Producer};
use serde_json::{Value, json};

use crate::harness::*;

fn create_producer(amqp_url: &str) -> Producer {
    let toml = format!("broker.url = '{amqp_url}'");
    Producer::new(&Config::from_toml(&toml).unwrap()).unwrap()
}

fn build_message(id: &str) -> OrderCreated {
    OrderCreated::new(id, Duration::from_secs(90)).unwrap()
}

async fn bind_create_queue(broker: Broker) -> Broker {
    broker.declare_exchange(EXCHANGE, "topic").await;
    broker.subscribe(EXCHANGE, CREATE_KEY).await;
    broker
}

#[tokio::test]
async fn messages_are_persistent_and_carry_their_window_as_a_ttl() {
    let broker = bind_create_queue(Broker::create().await).await;
    let producer = create_producer(&broker.url);
    let many: Vec<_> = (0..2000).map(|n| build_message(&n.to_string())).collect();

    producer.publish(&build_message("A1")).await.unwrap();
    producer.publish_all(&many).await.unwrap();

    assert_eq!(broker.get_queue_depth(CREATE_KEY).await, 2001);
    let first = broker.wait_for_message(CREATE_KEY).await;
    let body: Value = serde_json::from_slice(&first.data).unwrap();
    assert_eq!(body, json!({"order_id": "A1"}));
    assert_eq!(*first.properties.delivery_mode(), Some(2));
    assert_eq!(*first.properties.expiration(), Some("90000".into()));
}

#[tokio::test]
async fn unroutable_message_is_an_error() {
    let broker = Broker::create().await;
    let producer = create_producer(&broker.url);
    let batch = [build_message("A1"), build_message("A2")];

    let no_exchange = producer.publish(&batch[0]).await.unwrap_err();
    assert!(no_exchange.to_string().contains(EXCHANGE), "{no_exchange}");
    broker.declare_exchange(EXCHANGE, "topic").await;
    let no_queue = producer.publish(&batch[0]).await.unwrap_err();
    assert!(no_queue.to_string().contains(CREATE_KEY), "{no_queue}");
    producer.publish_all(&batch).await.unwrap_err();

    broker.subscribe(EXCHANGE, CREATE_KEY).await;
    producer.publish_all(&batch).await.unwrap();
    assert_eq!(broker.get_queue_depth(CREATE_KEY).await, 2);
}

#[tokio::test]
async fn rejected_message_is_an_error() {
    let broker = Broker::create().await;
    broker.declare_exchange(EXCHANGE, "topic").await;
    let arguments = json!({"x-max-length": 0, "x-overflow": "reject-publish"});
    broker.declare_queue("full", arguments).await;
    broker.bind("full", EXCHANGE, CREATE_KEY).await;

    let refused = create_producer(&broker.url).publish(&build_message("A1")).await;

    refused.unwrap_err();
}

#[tokio::test]
async fn blocked_broker_is_an_error_not_a_hang() {
    let server = Server::start_dedicated("rabbitmq").await;
    let broker = bind_create_queue(Broker::create_on(&server).await).await;
    let (producer, message) = (create_producer(&broker.url), build_message("A1"));
    producer.publish(&message).await.unwrap();

    server.send_command("alarm on").await;
    let blocked = with_timeout("the producer", producer.publish(&message)).await;
    blocked.unwrap_err();

    server.send_command("alarm off").await;
    let published = async || producer.publish(&message).await.is_ok();
    wait_until("the producer to recover", published).await;
}

#[tokio::test]
async fn blackholed_connection_is_an_error_not_a_hang() {
    let broker = bind_create_queue(Broker::create().await).await;
    let proxy = Proxy::start(&broker.url).await;
    let (connected, fresh, message) = (create_producer(&proxy.url), create_producer(&proxy.url), build_message("A1"));
    connected.publish(&message).await.unwrap();

    proxy.blackhole();
    let both = async { tokio::join!(connected.publish(&message), fresh.publish(&message)) };
    let (publishing, connecting) = with_timeout("the producers", both).await;
    assert!(publishing.is_err() && connecting.is_err());

    proxy.disconnect();
    proxy.clear_faults();
    let published = async || connected.publish(&message).await.is_ok();
    wait_until("the producer to recover", published).await;
}

/// A partitioned node still opens connections and channels, but confirms nothing.
#[tokio::test]
async fn producer_fails_over_from_a_partitioned_node() {
    let cluster = Server::start_dedicated("rabbitmq --cluster").await;
    let nodes = cluster.get_property("url");
    Program::new("sqlite::memory:", Some(nodes)).run("topology --apply").await;
    let producer = create_producer(nodes);
    producer.publish(&build_message("A1")).await.unwrap();

    cluster.send_command("partition 1").await;

    assert!(producer.publish(&build_message("A2")).await.is_err());
    wait_until("another node to confirm", async || producer.publish(&build_message("A2")).await.is_ok()).await;
}
