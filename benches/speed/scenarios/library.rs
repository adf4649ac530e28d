//! The throughput and latency of the library API that a Rust checkout calls.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use order_release::{Config, OrderCreated, Producer};

use super::labels::get_engine_label;
use crate::bench_database::BenchDatabase;
use crate::checkout::{Checkout, CheckoutAction};
use crate::harness::{DELAY_QUEUE, Engine};
use crate::options::scale_count;
use crate::queues::{Queues, UNUSED_DATABASE_URL};
use crate::report::{Measurement, Report, format_number};
use crate::timing::{compute_median, measure_seconds};
use crate::workload::{Workload, format_order_id};

pub async fn measure_producer(report: &mut Report) {
    let queues = Queues::create(UNUSED_DATABASE_URL, "").await;
    let producer = Producer::new(&Config::from_toml(&queues.program.to_toml()).unwrap()).unwrap();
    let message = |n| OrderCreated::new(&format_order_id(n), Duration::from_secs(3600)).unwrap();
    producer.publish(&message(0)).await.unwrap();

    let mut published = 1;
    for (count, batch_size, concurrency) in [(500, 1, 1), (5000, 1, 64), (5000, 100, 1), (30_000, 30_000, 1)] {
        let messages: Vec<_> = (1..=scale_count(count)).map(message).collect();
        let publish = async |batch| producer.publish_all(batch).await.unwrap();
        let seconds =
            measure_seconds(stream::iter(messages.chunks(batch_size)).for_each_concurrent(concurrency, &publish)).await;
        published += messages.len();
        assert_eq!(queues.broker.get_queue_depth(DELAY_QUEUE).await as usize, published);
        let label = format!(
            "`Producer`: {} per call, concurrency {concurrency}",
            format_number(batch_size.min(messages.len()) as f64)
        );
        report.add_measurement(&label, Measurement::single(messages.len() as f64 / seconds, "messages/s"));
    }
}

pub async fn measure_place_and_pay(report: &mut Report) {
    for engine in [Engine::Postgres, Engine::Mysql, Engine::Sqlite] {
        let mut bench_db = BenchDatabase::load(engine, Workload::spread(10_000)).await;
        bench_db.reset().await;
        let mut order_numbers = 0..0;
        for (lines, order_count) in [(3, 200), (200, 20)] {
            bench_db.workload.lines_per_order = lines;
            order_numbers = order_numbers.end..order_numbers.end + scale_count(order_count);
            let mut checkout = Checkout::connect(&bench_db).await;
            for (name, action) in [("place", CheckoutAction::Place), ("pay", CheckoutAction::Pay)] {
                let mut latencies_ms = Vec::new();
                for n in order_numbers.clone() {
                    latencies_ms.push(
                        measure_seconds(async { checkout.run_transaction(n, action).await.unwrap() }).await * 1e3,
                    );
                }
                let label = format!("`{name}` and commit, median: {}, {lines} lines", get_engine_label(engine));
                report.add_measurement(&label, Measurement::single(compute_median(&latencies_ms), "ms"));
            }
        }
        bench_db.verify_released(0).await;
        bench_db.close().await;
    }
}
