//! Throughput while draining a full release queue.

use serde_json::json;

use super::comparison::compare_implementations;
use super::labels::describe_workload;
use crate::baselines::ceilings;
use crate::bench_database::BenchDatabase;
use crate::harness::{EXCHANGE, Engine};
use crate::implementation::Implementation;
use crate::options::get_options;
use crate::queues::Queues;
use crate::report::{BacklogResult, Measurement, Report};
use crate::workload::Workload;

pub const BACKLOG_ORDERS: usize = 100_000;

/// Returns the orders per second from the consumer's subscription until the last order's stock is restored.
pub async fn measure_drain_rate(bench_db: &BenchDatabase, implementation: Implementation) -> f64 {
    let queues = Queues::create_with_backlog(bench_db, implementation.get_order_count(bench_db)).await;
    let mut run = implementation.start(bench_db, &queues).await;
    let rate = run.wait_and_measure_rate(run.subscribed_at).await;
    run.stop_and_verify().await;
    rate
}

pub async fn measure_full_queue(
    report: &mut Report,
    engine: Engine,
    make_workload: fn(usize) -> Workload,
    targets: &[f64],
) {
    let bench_db = BenchDatabase::load(engine, make_workload(BACKLOG_ORDERS)).await;
    let name = describe_workload(engine, bench_db.workload);
    let label = format!("Full release queue: {name}");
    let rates = compare_implementations(report, &label, &bench_db, targets, measure_drain_rate).await;
    if !get_options().only_worker {
        let worker_rate = &rates[0].1;
        report.add_ceiling(&label, worker_rate, "SQL alone", ceilings::measure_sql_only(&bench_db).await);
        // The broker's rate depends on neither the engine nor the SKUs, so it is measured once.
        if (engine, bench_db.workload) == (Engine::Postgres, Workload::spread(BACKLOG_ORDERS)) {
            let rate = measure_drain_rate(&bench_db, Implementation::BrokerOnly).await;
            report.add_ceiling(&label, worker_rate, "broker alone", rate);
        }
    }
    report.backlogs.push(BacklogResult { label: name, rates });
    bench_db.close().await;
}

/// Drains a full release queue while a quorum queue is bound to the `order.released` events.
pub async fn measure_with_events(report: &mut Report) {
    const EVENT_QUEUE: &str = "order.released";
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(BACKLOG_ORDERS)).await;
    let queues = Queues::create_with_backlog(&bench_db, bench_db.workload.order_count).await;
    queues.broker.declare_queue(EVENT_QUEUE, json!({"x-queue-type": "quorum"})).await;
    queues.broker.bind(EVENT_QUEUE, EXCHANGE, EVENT_QUEUE).await;

    let mut run = Implementation::Worker.start(&bench_db, &queues).await;
    let rate = run.wait_and_measure_rate(run.subscribed_at).await;
    let restocked_at = run.subscribed_at + bench_db.workload.order_count as f64 / rate;
    let events_sent_at = queues.wait_for_depth(EVENT_QUEUE, bench_db.workload.order_count).await;
    run.stop_and_verify().await;
    let name = describe_workload(Engine::Postgres, bench_db.workload);
    report.add_measurement(
        &format!("Full release queue, with a queue bound to `{EVENT_QUEUE}`: {name}"),
        Measurement::from_rate(rate),
    );
    report.add_measurement(
        "From the last of those releases until the last event is in that queue",
        Measurement::single(events_sent_at - restocked_at, "s"),
    );
    bench_db.close().await;
}
