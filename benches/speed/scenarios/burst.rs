//! Bursts of releases concurrent with publishing, message expiry or checkouts.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;

use super::backlog::BACKLOG_ORDERS;
use super::comparison::{compare_implementations, describe_baseline};
use super::labels::describe_workload;
use crate::baselines::{BaselineKind, get_tuned_baseline};
use crate::bench_database::BenchDatabase;
use crate::checkout::{Checkout, CheckoutAction};
use crate::harness::Engine;
use crate::implementation::Implementation;
use crate::options::get_options;
use crate::queues::{Queues, build_message};
use crate::report::{Measurement, Report, Target};
use crate::timing::{compute_percentile, now, sleep_until};
use crate::workload::Workload;

const PIPELINE_TTL_MS: i64 = 200;
/// The minimum publish rate, in messages per second. The common deadline allows for it, plus two seconds.
const MIN_PUBLISH_RATE: f64 = 6000.0;
const CHECKOUTS_PER_SECOND: f64 = 100.0;
const CLIENT_COUNT: usize = 16;

/// Measures from the first publish until the last order's stock is restored.
pub async fn measure_pipeline(report: &mut Report) {
    let trial = async |bench_db: &BenchDatabase, implementation: Implementation| {
        let queues = Queues::create_empty(bench_db).await;
        let mut run = implementation.start(bench_db, &queues).await;
        // The first TTL is excluded for baselines, because it would be a larger fraction of their shorter runs.
        let excluded_seconds =
            if let Implementation::Baseline(_) = implementation { PIPELINE_TTL_MS as f64 / 1e3 } else { 0.0 };
        let start = now() + excluded_seconds;
        queues
            .publish((1..=implementation.get_order_count(bench_db)).map(|n| build_message(n).with_ttl(PIPELINE_TTL_MS)))
            .await;
        let rate = run.wait_and_measure_rate(start).await;
        run.stop_and_verify().await;
        rate
    };
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(BACKLOG_ORDERS / 2)).await;
    let label = format!("From publish to release: {}", describe_workload(Engine::Postgres, bench_db.workload));
    let rates = compare_implementations(report, &label, &bench_db, &[3.0, 2.0], trial).await;
    if !get_options().only_worker {
        let rate = trial(&bench_db, Implementation::BrokerOnly).await;
        report.add_ceiling(&label, &rates[0].1, "broker alone", rate);
    }
    bench_db.close().await;
}

/// All TTLs expire at one deadline. Measures from it until the last order's stock is restored.
pub async fn measure_simultaneous_expiry(report: &mut Report) {
    let trial = async |bench_db: &BenchDatabase, implementation: Implementation| {
        let queues = Queues::create_empty(bench_db).await;
        let (mut run, order_count) =
            (implementation.start(bench_db, &queues).await, implementation.get_order_count(bench_db));
        let deadline = now() + 2.0 + order_count as f64 / MIN_PUBLISH_RATE;
        let ttl = || ((deadline - now()) * 1e3).ceil().max(0.0) as i64;
        queues.publish((1..=order_count).map(|n| build_message(n).with_ttl(ttl()))).await;
        assert!(
            now() < deadline,
            "publishing {order_count} orders overran their deadline; it needs {MIN_PUBLISH_RATE} messages/s, so lower --scale"
        );
        sleep_until(deadline - 0.05).await;
        run.reset_usage();
        sleep_until(deadline).await;
        let rate = run.wait_and_measure_rate(deadline).await;
        run.stop_and_verify().await;
        rate
    };
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(BACKLOG_ORDERS)).await;
    let label = format!("All due at one instant: {}", describe_workload(Engine::Postgres, bench_db.workload));
    compare_implementations(report, &label, &bench_db, &[8.0], trial).await;
    bench_db.close().await;
}

/// Measures the latency of checkouts on the same SKUs while a full release queue is drained.
pub async fn measure_checkouts(report: &mut Report, engine: Engine, make_workload: fn(usize) -> Workload) {
    // MySQL drains more slowly, so half the backlog yields about the same number of checkouts.
    let bench_db =
        BenchDatabase::load(engine, make_workload(engine.select_by_dialect(BACKLOG_ORDERS, BACKLOG_ORDERS / 2, 0)))
            .await;
    let name = describe_workload(engine, bench_db.workload);
    let textbook = if get_options().only_worker {
        None
    } else {
        Some(get_tuned_baseline(&bench_db, BaselineKind::Textbook).await)
    };
    let (mut worker_p99, mut baseline_p99) = (Measurement::empty("ms"), Measurement::empty("ms"));
    let (mut rate, mut failure_count) = (Measurement::empty("orders/s"), 0);
    for _ in 0..get_options().repeats {
        let result = run_checkouts_during_drain(&bench_db, Implementation::Worker).await;
        worker_p99.values.push(result.p99_ms);
        rate.values.push(result.release_rate);
        failure_count += result.failure_count;
        if let Some(textbook) = textbook {
            baseline_p99
                .values
                .push(run_checkouts_during_drain(&bench_db, Implementation::Baseline(textbook)).await.p99_ms);
        }
    }
    report.add_with_limit(
        &format!("Failed checkouts during a burst: {name}"),
        Measurement::single(failure_count as f64, "checkouts"),
        0.0,
    );
    let label = format!("p99 of checkouts during a burst: {name}");
    match textbook {
        Some(textbook) => report.add_comparison(
            &label,
            &worker_p99,
            &describe_baseline(&textbook),
            &baseline_p99,
            Some(Target::AtMost(1.0)),
        ),
        None => report.add_measurement(&label, worker_p99),
    }
    report.add_measurement(&format!("Full release queue, during those checkouts: {name}"), rate);
    bench_db.close().await;
}

struct ContentionResult {
    /// The 99th percentile of checkout latency.
    p99_ms: f64,
    failure_count: usize,
    /// Orders released per second.
    release_rate: f64,
}

/// Latency is measured from each checkout's scheduled start, which avoids coordinated omission during a stall.
async fn run_checkouts_during_drain(bench_db: &BenchDatabase, implementation: Implementation) -> ContentionResult {
    let queues = Queues::create_with_backlog(bench_db, implementation.get_order_count(bench_db)).await;
    let mut clients = join_all((0..CLIENT_COUNT).map(|_| Checkout::connect(bench_db))).await;
    for (n, client) in clients.iter_mut().enumerate() {
        client.run_transaction(n, CheckoutAction::Place).await.unwrap();
    }

    let mut run = implementation.start(bench_db, &queues).await;
    let (start, end, next_index) = (now(), Cell::new(f64::INFINITY), Cell::new(0));
    let (latencies_ms, failure_count) = (RefCell::new(Vec::new()), Cell::new(0));
    let run_client = async |mut client: Checkout| {
        loop {
            let n = next_index.replace(next_index.get() + 1);
            let scheduled_at = start + n as f64 / CHECKOUTS_PER_SECOND;
            sleep_until(scheduled_at).await;
            if scheduled_at > end.get() {
                return;
            }
            if let Err(error) = client.run_transaction(CLIENT_COUNT + n, CheckoutAction::Place).await {
                println!("  a checkout failed: {error}");
                failure_count.set(failure_count.get() + 1);
            }
            latencies_ms.borrow_mut().push((now() - scheduled_at) * 1e3);
        }
    };
    let drain_queue = async {
        let rate = run.wait_and_measure_rate(run.subscribed_at).await;
        end.set(now());
        rate
    };
    let (_, rate) = tokio::join!(join_all(clients.into_iter().map(&run_client)), drain_queue);
    run.stop_and_verify().await;

    let latencies_ms = latencies_ms.take();
    let [p50, p99, max] = [0.5, 0.99, 1.0].map(|quantile| compute_percentile(&latencies_ms, quantile));
    println!("    {} checkouts: p50 {p50:.1} ms, p99 {p99:.1} ms, max {max:.1} ms", latencies_ms.len());
    ContentionResult { p99_ms: p99, failure_count: failure_count.get(), release_rate: rate }
}
