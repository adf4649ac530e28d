//! Upper bounds on throughput: the batched SQL without a broker, and the broker without a database.

use std::cell::RefCell;

use futures_util::StreamExt;
use futures_util::future::join_all;
use lapin::options::BasicAckOptions;
use tokio_util::task::AbortOnDropHandle;

use super::sql::{cancel_sql, connect, restock_sql, retry_on_deadlock};
use super::subscription::subscribe;
use crate::bench_database::BenchDatabase;
use crate::timing::{measure_seconds, now};
use crate::workload::format_order_id;

const BATCH_SIZE: usize = 500;
const CONCURRENCIES: [usize; 3] = [1, 2, 4];

/// Releases an equal part of the orders at each concurrency, with one round trip per batch. Returns the highest rate.
pub async fn measure_sql_only(bench_db: &BenchDatabase) -> f64 {
    bench_db.reset().await;
    let engine = bench_db.db.engine;
    let ids: Vec<_> = (1..=bench_db.workload.order_count).map(|n| format!("'{}'", format_order_id(n))).collect();
    let mut best_rate = 0.0;
    for (concurrency, partition) in CONCURRENCIES.into_iter().zip(ids.chunks(ids.len().div_ceil(CONCURRENCIES.len()))) {
        let sessions = join_all((0..concurrency).map(|_| connect(engine, &bench_db.url))).await;
        let batches = &RefCell::new(partition.chunks(BATCH_SIZE));
        let next_batch = || batches.borrow_mut().next();
        let tasks = sessions.into_iter().map(|mut session| async move {
            while let Some(batch) = next_batch() {
                let ids = format!("IN ({})", batch.join(","));
                let sql = format!("BEGIN; {}; {}; COMMIT", cancel_sql(&ids), restock_sql(engine, &ids));
                retry_on_deadlock!(session, session.try_query_rows(&sql).await);
            }
        });
        let seconds = measure_seconds(async { drop(join_all(tasks).await) }).await;
        best_rate = f64::max(best_rate, partition.len() as f64 / seconds);
    }
    bench_db.verify_released(ids.len()).await;
    best_rate
}

/// Consumes `message_count` messages and acknowledges them in batches without decoding them. Returns the subscription
/// time, and a task that returns the completion time.
pub async fn start_broker_only(amqp_url: &str, message_count: usize) -> (f64, AbortOnDropHandle<f64>) {
    let (connection, mut consumer, subscribed_at) = subscribe(amqp_url, 4 * BATCH_SIZE as u16).await;
    let finished = tokio::spawn(async move {
        for remaining in (0..message_count).rev() {
            let delivery = consumer.next().await.unwrap().unwrap();
            if remaining % BATCH_SIZE == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
            }
        }
        let finished = now();
        connection.close(200, "".into()).await.unwrap();
        finished
    });
    (subscribed_at, AbortOnDropHandle::new(finished))
}
