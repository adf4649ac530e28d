//! Lateness: the time from an order's deadline (publish time plus TTL) to its release. An audit trigger records the
//! release time independently of the worker.

use std::ops::RangeInclusive;

use crate::bench_database::BenchDatabase;
use crate::harness::{Engine, Message};
use crate::implementation::Implementation;
use crate::options::{get_options, scale_count};
use crate::queues::{Queues, build_message, publish_message, wait_for_confirms};
use crate::report::{Measurement, Report, format_number};
use crate::timing::{compute_percentile, now, sleep_until};
use crate::workload::Workload;

const MIXED_TTLS_MS: RangeInclusive<i64> = 500..=4000;

/// Records the time of each cancellation. The trigger is deferred, so it runs at commit.
pub const AUDIT_TRIGGER_SQL: &str = "
    CREATE UNLOGGED TABLE cancellations (order_id text COLLATE \"C\", at timestamptz);
    CREATE FUNCTION record_cancellation() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO cancellations VALUES (NEW.id, clock_timestamp()); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER record_cancellation AFTER UPDATE ON orders DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.status = 'cancelled') EXECUTE FUNCTION record_cancellation()";

/// The messages to publish.
pub struct Traffic {
    pub order_count: usize,
    /// Orders per second.
    rate: f64,
    ttls_ms: RangeInclusive<i64>,
    /// The number of undecodable messages, and also of unknown order ids, published with each order.
    invalid_per_order: usize,
}

pub const STEADY_TRAFFIC: Traffic =
    Traffic { order_count: 10_000, rate: 1000.0, ttls_ms: 2000..=2000, invalid_per_order: 0 };

pub async fn measure_single_ttl(report: &mut Report) {
    report_lateness(report, "at 1,000 per second, one TTL", STEADY_TRAFFIC, 50.0).await;
}

pub async fn measure_mixed_ttls(report: &mut Report) {
    let traffic = Traffic { ttls_ms: MIXED_TTLS_MS, ..STEADY_TRAFFIC };
    report_lateness(report, "at 1,000 per second, mixed TTLs", traffic, 250.0).await;
}

pub async fn measure_mixed_burst(report: &mut Report) {
    let traffic = Traffic { order_count: 3000, rate: f64::INFINITY, ttls_ms: MIXED_TTLS_MS, ..STEADY_TRAFFIC };
    report_lateness(report, "published at once, mixed TTLs", traffic, 1000.0).await;
}

pub async fn measure_invalid_flood(report: &mut Report) {
    let traffic = Traffic { order_count: 1000, rate: 100.0, invalid_per_order: 5, ..STEADY_TRAFFIC };
    report_lateness(report, "among 500 undecodable messages and 500 unknown ids per second, one TTL", traffic, 250.0)
        .await;
}

async fn report_lateness(report: &mut Report, variant: &str, traffic: Traffic, max_p99_ms: f64) {
    let (mut p99s, mut early_count) = (Measurement::empty("ms"), 0);
    for _ in 0..get_options().repeats {
        let lateness = sample_lateness(&traffic).await;
        let [min, p50, p99, max] = [0.0, 0.5, 0.99, 1.0].map(|quantile| compute_percentile(&lateness, quantile));
        println!("    lateness: min {min:.1} ms, p50 {p50:.1} ms, p99 {p99:.1} ms, max {max:.1} ms");
        p99s.values.push(p99);
        early_count += lateness.iter().filter(|ms| **ms < 0.0).count();
    }
    let description = format!("{} orders {variant}", format_number(scale_count(traffic.order_count) as f64));
    report.add_with_limit(&format!("p99 of lateness: {description}"), p99s, max_p99_ms);
    report.add_with_limit(
        &format!("Released early: {description}"),
        Measurement::single(early_count as f64, "orders"),
        0.0,
    );
    assert_eq!(early_count, 0, "orders were released early");
}

/// Runs `traffic` once and returns each order's lateness in milliseconds.
async fn sample_lateness(traffic: &Traffic) -> Vec<f64> {
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(traffic.order_count)).await;
    let queues = Queues::create_empty(&bench_db).await;
    bench_db.db.execute(AUDIT_TRIGGER_SQL).await;
    let mut run = Implementation::Worker.start(&bench_db, &queues).await;
    let start = now();
    let deadlines = publish_traffic(&queues, traffic).await;
    // Polling for completion could delay a release, so it starts after the last deadline.
    sleep_until(compute_percentile(&deadlines, 1.0)).await;
    run.wait_and_measure_rate(start).await;
    run.stop_and_verify().await;

    let released = bench_db.db.query_lines("SELECT extract(epoch FROM at) FROM cancellations ORDER BY order_id").await;
    assert_eq!(released.len(), deadlines.len(), "each order is cancelled once");
    bench_db.close().await;
    released
        .iter()
        .zip(&deadlines)
        .map(|(released_at, deadline)| (released_at.parse::<f64>().unwrap() - deadline) * 1e3)
        .collect()
}

/// Publishes on schedule without waiting for confirms. Returns each order's deadline in Unix time.
pub async fn publish_traffic(queues: &Queues, traffic: &Traffic) -> Vec<f64> {
    let (channel, mut rng) = (queues.broker.get_channel().await, fastrand::Rng::with_seed(1));
    let (start, mut deadlines, mut confirms) = (now(), Vec::new(), Vec::new());
    for n in 1..=scale_count(traffic.order_count) {
        sleep_until(start + n as f64 / traffic.rate).await;
        let ttl = rng.i64(traffic.ttls_ms.clone());
        for k in 0..traffic.invalid_per_order {
            confirms.push(
                publish_message(&channel, Message::with_body(format!("{{\"truncated\": [{n}, {k}")).with_ttl(ttl))
                    .await,
            );
            confirms.push(publish_message(&channel, Message::created(&format!("missing-{n}-{k}")).with_ttl(ttl)).await);
        }
        deadlines.push(now() + ttl as f64 / 1e3);
        confirms.push(publish_message(&channel, build_message(n).with_ttl(ttl)).await);
    }
    wait_for_confirms(confirms).await;
    deadlines
}
