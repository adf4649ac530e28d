//! The AMQP subscription that all baselines share.

use lapin::{Connection, Consumer};

use crate::harness::RELEASE_QUEUE;
use crate::timing::now;

/// Subscribes to the release queue. Also returns the Unix time at which the broker confirmed the subscription.
pub(super) async fn subscribe(amqp_url: &str, prefetch: u16) -> (Connection, Consumer, f64) {
    let connection = Connection::connect(amqp_url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(prefetch, Default::default()).await.unwrap();
    let consumer = channel.basic_consume(RELEASE_QUEUE.into(), "".into(), Default::default(), Default::default());
    let consumer = consumer.await.unwrap();
    (connection, consumer, now())
}
