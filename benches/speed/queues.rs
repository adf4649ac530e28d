//! A new virtual host with the worker's queues, and a plain AMQP publisher that fills them.

use std::collections::VecDeque;

use lapin::{Channel, Confirmation, PublisherConfirm};

use crate::bench_database::BenchDatabase;
use crate::harness::{Broker, DELAY_QUEUE, Message, Program, RELEASE_QUEUE, WATCH_QUEUE};
use crate::process::Process;
use crate::timing::wait_until;
use crate::workload::format_order_id;

/// A placeholder URL for commands that only publish and never connect to the database.
pub const UNUSED_DATABASE_URL: &str = "sqlite://unused.db";
/// The maximum number of published messages that await a confirm.
const MAX_UNCONFIRMED: usize = 1000;

pub struct Queues {
    pub broker: Broker,
    /// The program, configured for this virtual host.
    pub program: Program,
}

impl Queues {
    pub async fn create(database_url: &str, settings: &str) -> Self {
        let broker = Broker::create().await;
        let program = Program::new(database_url, Some(&broker.url)).with_config(settings);
        Process::run_to_completion(&program, &["topology", "--apply"]).await;
        Self { broker, program }
    }

    /// Creates empty queues and resets `bench_db`.
    pub async fn create_empty(bench_db: &BenchDatabase) -> Self {
        tokio::join!(Self::create(&bench_db.url, ""), bench_db.reset()).0
    }

    /// Resets `bench_db` and fills the release queue with dead letters for its first `order_count` orders.
    pub async fn create_with_backlog(bench_db: &BenchDatabase, order_count: usize) -> Self {
        let fill_queues = async {
            let queues = Self::create(&bench_db.url, "").await;
            queues.publish_dead_letters((1..=order_count).map(build_message), DELAY_QUEUE, RELEASE_QUEUE).await;
            queues
        };
        tokio::join!(fill_queues, bench_db.reset()).0
    }

    /// Expires `messages` in `delay_queue`. They bypass the watch queue, so each order has exactly one dead letter.
    pub async fn publish_dead_letters(
        &self,
        messages: impl Iterator<Item = Message>,
        delay_queue: &str,
        release_queue: &str,
    ) {
        let count = self.publish(messages.map(|message| message.with_ttl(1).with_route("", delay_queue))).await;
        self.wait_for_depth(release_queue, count).await;
    }

    /// Waits until `queue` has at least `count` ready messages, and returns the Unix time.
    pub async fn wait_for_depth(&self, queue: &str, count: usize) -> f64 {
        wait_until(&format!("{count} messages in {queue}"), async || {
            self.broker.get_queue_depth(queue).await as usize >= count
        })
        .await
    }

    /// Only the worker consumes the watch queue, so the other implementations are measured without its overhead.
    pub async fn remove_watch_queue(&self) {
        self.broker.get_channel().await.queue_delete(WATCH_QUEUE.into(), Default::default()).await.unwrap();
    }

    /// Publishes as fast as the broker confirms, and returns the message count. `messages` is consumed lazily, so a TTL
    /// can be computed at publish time.
    pub async fn publish(&self, messages: impl Iterator<Item = Message>) -> usize {
        let (channel, mut unconfirmed, mut count) = (self.broker.get_channel().await, VecDeque::new(), 0);
        for message in messages {
            unconfirmed.push_back(publish_message(&channel, message).await);
            count += 1;
            if unconfirmed.len() == MAX_UNCONFIRMED {
                wait_for_confirms(unconfirmed.drain(..MAX_UNCONFIRMED / 2)).await;
            }
        }
        wait_for_confirms(unconfirmed).await;
        count
    }
}

/// The order-created message for order `n` of a workload.
pub fn build_message(n: usize) -> Message {
    Message::created(&format_order_id(n))
}

pub async fn publish_message(
    channel: &Channel,
    Message { exchange, routing_key, properties, body }: Message,
) -> PublisherConfirm {
    channel.basic_publish(exchange.into(), routing_key.into(), Default::default(), &body, properties).await.unwrap()
}

pub async fn wait_for_confirms(confirms: impl IntoIterator<Item = PublisherConfirm>) {
    for confirm in confirms {
        assert_eq!(confirm.await.unwrap(), Confirmation::Ack(None));
    }
}
