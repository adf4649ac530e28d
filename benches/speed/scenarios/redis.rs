//! The latency and the throughput of an `INCRBY` action.

use std::collections::HashMap;

use futures_util::StreamExt;
use redis::AsyncTypedCommands;
use tokio_util::task::AbortOnDropHandle;

use super::backlog::{BACKLOG_ORDERS, measure_drain_rate};
use super::labels::describe_workload;
use super::lateness::{AUDIT_TRIGGER_SQL, STEADY_TRAFFIC, publish_traffic};
use crate::bench_database::BenchDatabase;
use crate::harness::{Engine, Redis};
use crate::implementation::Implementation;
use crate::options::{get_options, scale_count};
use crate::queues::Queues;
use crate::report::{Measurement, Report, Target, format_number};
use crate::resource_usage::read_peak_memory_mb;
use crate::timing::{STEP_TIMEOUT, compute_percentile, now, sleep_until, wait_until};
use crate::workload::{Workload, format_sku};

pub async fn measure_latency(report: &mut Report) {
    let mut p99s = Measurement::empty("ms");
    for _ in 0..get_options().repeats {
        let latencies = sample_latencies().await;
        let [min, p50, p99, max] = [0.0, 0.5, 0.99, 1.0].map(|quantile| compute_percentile(&latencies, quantile));
        println!("    latency: min {min:.1} ms, p50 {p50:.1} ms, p99 {p99:.1} ms, max {max:.1} ms");
        assert!(min >= 0.0, "a counter changed before its release was committed");
        p99s.values.push(p99);
    }
    let order_count = format_number(scale_count(STEADY_TRAFFIC.order_count) as f64);
    let label = format!("p99 from commit until the stock is in Redis: {order_count} orders at 1,000 per second");
    report.add_with_limit(&label, p99s, 250.0);
}

pub async fn measure_hot_backlog(report: &mut Report) {
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::hot(BACKLOG_ORDERS)).await;
    let [mut plain_rates, mut redis_rates, mut peak_memory] = ["orders/s", "orders/s", "MB"].map(Measurement::empty);
    for _ in 0..get_options().repeats {
        plain_rates.values.push(measure_drain_rate(&bench_db, Implementation::Worker).await);
        let (rate, peak_memory_mb) = drain_with_action(&bench_db).await;
        redis_rates.values.push(rate);
        peak_memory.values.push(peak_memory_mb);
    }
    let name = describe_workload(Engine::Postgres, bench_db.workload);
    let label = format!("Full release queue, with an `INCRBY` action: {name}");
    report.add_comparison(&label, &redis_rates, "without the action", &plain_rates, Some(Target::AtLeast(0.8)));
    report.add_with_limit(&format!("Peak memory, with an `INCRBY` action: {name}"), peak_memory, 64.0);
    bench_db.close().await;
}

/// Returns the milliseconds from each order's commit until this process is notified of its increment.
///
/// Each order has its own counter, so a notification identifies the order and the worker cannot merge increments.
/// Both times come from the host's clock. The audit trigger runs just before the commit, so the result is an upper bound.
async fn sample_latencies() -> Vec<f64> {
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(STEADY_TRAFFIC.order_count)).await;
    let (mut queues, redis) = tokio::join!(Queues::create_empty(&bench_db), Redis::start("redis"));
    bench_db.db.execute(AUDIT_TRIGGER_SQL).await;
    configure_action(&mut queues, &redis, "order_id");
    let order_ids = bench_db.db.query_lines("SELECT id FROM orders ORDER BY id").await;
    let mut connection = redis.connect().await;
    connection.mset(&order_ids.iter().map(|id| (id, 0)).collect::<Vec<_>>()).await.unwrap();
    let observer = observe_increments(&redis, order_ids.len()).await;

    let mut run = Implementation::Worker.start(&bench_db, &queues).await;
    let start = now();
    let deadlines = publish_traffic(&queues, &STEADY_TRAFFIC).await;
    // Polling for completion could delay a release, so it starts after the last deadline.
    sleep_until(compute_percentile(&deadlines, 1.0)).await;
    run.wait_and_measure_rate(start).await;
    let increment_times = tokio::time::timeout(STEP_TIMEOUT, observer).await.unwrap().unwrap();
    run.stop_and_verify().await;

    let quantities_sql = "SELECT sum(quantity) FROM order_items GROUP BY order_id ORDER BY order_id";
    let counters: Vec<_> = connection.mget(&order_ids).await.unwrap().into_iter().flatten().collect();
    assert!(counters == bench_db.db.query_lines(quantities_sql).await, "a counter differs from its order's quantity");
    let commit_times =
        bench_db.db.query_lines("SELECT extract(epoch FROM at) FROM cancellations ORDER BY order_id").await;
    assert_eq!(commit_times.len(), order_ids.len(), "each order is cancelled once");
    bench_db.close().await;
    (order_ids.iter().zip(commit_times))
        .map(|(id, committed_at)| (increment_times[id] - committed_at.parse::<f64>().unwrap()) * 1e3)
        .collect()
}

/// Subscribes to keyspace notifications. The task returns the Unix time of the `INCRBY` on each of `key_count` keys.
async fn observe_increments(redis: &Redis, key_count: usize) -> AbortOnDropHandle<HashMap<String, f64>> {
    redis.execute("CONFIG SET notify-keyspace-events E$").await;
    let client = redis::Client::open(redis.server.get_property("nodes")).unwrap();
    let mut subscription = client.get_async_pubsub().await.unwrap();
    subscription.subscribe("__keyevent@0__:incrby").await.unwrap();
    let notifications = subscription.into_on_message().map(|message| (message.get_payload().unwrap(), now()));
    AbortOnDropHandle::new(tokio::spawn(notifications.take(key_count).collect()))
}

/// Returns the orders per second from the subscription until Redis has the last unit, and the peak memory in MB.
async fn drain_with_action(bench_db: &BenchDatabase) -> (f64, f64) {
    let (order_count, key) = (bench_db.workload.order_count, format_sku(0));
    let total_quantity: isize =
        bench_db.db.query_lines("SELECT sum(quantity) FROM order_items").await[0].parse().unwrap();
    let (mut queues, redis) = tokio::join!(Queues::create_with_backlog(bench_db, order_count), Redis::start("redis"));
    configure_action(&mut queues, &redis, "sku");
    let mut connection = redis.connect().await;
    connection.set(&key, 0).await.unwrap();

    let mut run = Implementation::Worker.start(bench_db, &queues).await;
    run.wait_and_measure_rate(run.subscribed_at).await;
    let is_complete = async || connection.get_int(&key).await.unwrap() >= Some(total_quantity);
    let seconds = wait_until("the last unit in Redis", is_complete).await - run.subscribed_at;
    println!("    Redis had the last unit after {seconds:.2} s");
    let peak_memory_mb = read_peak_memory_mb(run.pid().unwrap());
    run.stop_and_verify().await;
    assert_eq!(connection.get_int(&key).await.unwrap(), Some(total_quantity), "the counter {key}");
    (order_count as f64 / seconds, peak_memory_mb)
}

/// Adds an action that increments the key named by `key_column` of `order_items`.
fn configure_action(queues: &mut Queues, redis: &Redis, key_column: &str) {
    let rows = format!("SELECT order_id, {key_column} AS redis_key, quantity FROM order_items");
    let action = format!("redis.actions.stock = {{ command = 'INCRBY', rows = '{rows}' }}");
    queues.program = redis.configure_program(&queues.program).with_config(&action);
}
