//! The worker's resource usage when idle, and with a million orders.

use super::backlog::{BACKLOG_ORDERS, measure_drain_rate};
use super::labels::{describe_workload, get_engine_label};
use crate::bench_database::{BenchDatabase, bulk_load};
use crate::harness::{Engine, HOUR, WATCH_QUEUE};
use crate::implementation::Implementation;
use crate::options::scale_count;
use crate::process::Process;
use crate::queues::{Queues, build_message};
use crate::report::{Measurement, Report, Target, format_number};
use crate::resource_usage::{read_cpu_seconds, read_peak_memory_mb};
use crate::timing::{now, sleep_until, wait_until};
use crate::workload::Workload;

const MILLION: usize = 1_000_000;
const MAX_MEMORY_MB: f64 = 64.0;
/// Covers one cycle of the worker's periodic checks.
const IDLE_SECONDS: f64 = 10.0;
const MAX_IDLE_REQUESTS_PER_SECOND: f64 = 10.0;

pub async fn measure_idle(report: &mut Report) {
    for (engine, cpu_fraction, requests) in
        <[_; 2]>::from(tokio::join!(sample_idle_usage(Engine::Postgres), sample_idle_usage(Engine::Mysql)))
    {
        let label = format!("Idle on {}", get_engine_label(engine));
        report.add_with_limit(&label, Measurement::single(cpu_fraction * 100.0, "% of a core"), 1.0);
        report.add_with_limit(
            &label,
            Measurement::single(requests, engine.select_by_dialect("transactions/s", "statements/s", "")),
            MAX_IDLE_REQUESTS_PER_SECOND,
        );
    }
}

/// Returns `engine`, the worker's CPU usage as a fraction of one core, and the server's requests per second.
async fn sample_idle_usage(engine: Engine) -> (Engine, f64, f64) {
    let counter_sql = engine.select_by_dialect(
        "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()",
        "SELECT variable_value FROM performance_schema.global_status WHERE variable_name = 'Questions'",
        "",
    );
    let bench_db = BenchDatabase::load(engine, Workload::spread(1000)).await;
    let queues = Queues::create_empty(&bench_db).await;
    let worker = start_worker_with_timers(&bench_db, &queues).await;
    // A PostgreSQL session can delay reporting its statistics by ten seconds. Those of the setup must be reported
    // first.
    sleep_until(now() + engine.select_by_dialect(11.0, 2.0, 0.0)).await;
    let mut session = bench_db.db.get_session().await;
    let mut read_counters =
        async || (read_cpu_seconds(worker.pid()), session.query_rows(counter_sql).await[0][0].parse::<f64>().unwrap());
    let before = read_counters().await;
    sleep_until(now() + IDLE_SECONDS).await;
    let after = read_counters().await;
    worker.stop().await;
    bench_db.verify_released(0).await;
    bench_db.close().await;
    (engine, (after.0 - before.0) / IDLE_SECONDS, (after.1 - before.1) / IDLE_SECONDS)
}

/// Starts a worker and waits until it has a timer for every order. Publishes only to the watch queue, because the
/// worker does not receive the delay queue's copy before it expires.
async fn start_worker_with_timers(bench_db: &BenchDatabase, queues: &Queues) -> Process {
    let ((worker, _), order_count) = (Process::start_worker(&queues.program).await, bench_db.workload.order_count);
    queues.publish((1..=order_count).map(|n| build_message(n).with_ttl(HOUR).with_route("", WATCH_QUEUE))).await;
    wait_until("the watch queue to empty", async || queues.broker.get_queue_depth(WATCH_QUEUE).await == 0).await;
    wait_until("the timers", async || bench_db.db.count_rows("order_release_timers").await == order_count as i64).await;
    worker
}

pub async fn measure_million_waiting(report: &mut Report) {
    let bench_db = BenchDatabase::load(Engine::Postgres, Workload::hot(MILLION)).await;
    let queues = Queues::create_empty(&bench_db).await;
    let worker = start_worker_with_timers(&bench_db, &queues).await;
    let (order_count, seconds) = (bench_db.workload.order_count as f64, now() - worker.started_at);
    // Lets the sweep and the metrics queries run several times on the full table.
    sleep_until(now() + 3.0).await;
    let memory = Measurement::single(read_peak_memory_mb(worker.pid()), "MB");
    worker.stop().await;
    bench_db.verify_released(0).await;
    report.add_with_limit(
        &format!("Peak memory with {} orders waiting", format_number(order_count)),
        memory,
        MAX_MEMORY_MB,
    );
    report.add_measurement(
        "Publishing those orders and storing their timers",
        Measurement::from_rate(order_count / seconds),
    );
    bench_db.close().await;
}

/// Ten times the standard backlog, in tables that also hold nine million historical orders.
pub async fn measure_million_overdue(report: &mut Report) {
    let reference_rate = get_reference_rate(report).await;
    let (workload, history_count) = (Workload::spread(MILLION), scale_count(9 * MILLION));
    let bench_db = BenchDatabase::load(Engine::Postgres, workload).await;
    let [orders_sql, lines_sql] = workload.insert_history_sql(history_count);
    tokio::join!(bulk_load(&bench_db.db, &orders_sql), bulk_load(&bench_db.db, &lines_sql));
    let queues = Queues::create_with_backlog(&bench_db, workload.order_count).await;

    let spawned_at = now();
    let mut run = Implementation::Worker.start(&bench_db, &queues).await;
    let start_up = Measurement::single((run.subscribed_at - spawned_at) * 1e3, "ms");
    let rate = Measurement::from_rate(run.wait_and_measure_rate(run.subscribed_at).await);
    let memory = Measurement::single(read_peak_memory_mb(run.pid().unwrap()), "MB");
    run.stop_and_verify().await;

    let table = format!("a table of {} orders", format_number((workload.order_count + history_count) as f64));
    let label = format!("Full release queue: {}, in {table}", describe_workload(Engine::Postgres, workload));
    report.add_comparison(
        &label,
        &rate,
        "order-release on a tenth of the orders",
        &reference_rate,
        Some(Target::AtLeast(0.8)),
    );
    report.add_with_limit(
        &format!("Peak memory with {} orders overdue", format_number(workload.order_count as f64)),
        memory,
        MAX_MEMORY_MB,
    );
    report.add_measurement(&format!("Start-up until subscribed, on {table}"), start_up);
    bench_db.close().await;
}

/// A million orders with expired deadlines in their rows and no messages, so only the sweep and the timers release
/// them.
pub async fn measure_million_swept(report: &mut Report) {
    let bench_db =
        BenchDatabase::load(Engine::Postgres, Workload { has_deadlines: true, ..Workload::hot(MILLION) }).await;
    let queues = Queues::create_empty(&bench_db).await;
    let mut run = Implementation::Worker.start(&bench_db, &queues).await;
    let rate = Measurement::from_rate(run.wait_and_measure_rate(run.subscribed_at).await);
    let memory = Measurement::single(read_peak_memory_mb(run.pid().unwrap()), "MB");
    run.stop_and_verify().await;
    let description =
        format!("{} orders overdue, and no messages", format_number(bench_db.workload.order_count as f64));
    report.add_with_limit(&format!("Peak memory with {description}"), memory, MAX_MEMORY_MB);
    report
        .add_measurement(&format!("Releasing them: {}", describe_workload(Engine::Postgres, bench_db.workload)), rate);
    bench_db.close().await;
}

/// The worker's rate on the standard backlog. Reuses the measurement of an earlier scenario if there is one.
async fn get_reference_rate(report: &Report) -> Measurement {
    let workload = Workload::spread(BACKLOG_ORDERS);
    if let Some(backlog) =
        report.backlogs.iter().find(|backlog| backlog.label == describe_workload(Engine::Postgres, workload))
    {
        return backlog.rates[0].1.clone();
    }
    let bench_db = BenchDatabase::load(Engine::Postgres, workload).await;
    let rate = measure_drain_rate(&bench_db, Implementation::Worker).await;
    bench_db.close().await;
    Measurement::from_rate(rate)
}
