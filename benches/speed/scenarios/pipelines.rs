//! The resource usage of one process with many idle pipelines.

use crate::bench_database::BenchDatabase;
use crate::harness::{Broker, EXCHANGE, Engine, HOUR, Program};
use crate::process::Process;
use crate::queues::build_message;
use crate::report::{Measurement, Report};
use crate::resource_usage::{read_cpu_seconds, read_peak_memory_mb};
use crate::timing::{now, sleep_until, wait_until};
use crate::workload::Workload;

const PIPELINE_COUNT: usize = 32;
/// Longer than a pipeline stays active after its last message.
const SETTLING_SECONDS: f64 = 12.0;
const IDLE_SECONDS: f64 = 20.0;
const MAX_MEMORY_MB: f64 = 128.0;
const MAX_CPU_PERCENT: f64 = 3.0;

/// Each pipeline has its own tables and queues on the same servers, and a timer that is due in an hour.
pub async fn measure_idle(report: &mut Report) {
    let (bench_db, broker) =
        tokio::join!(BenchDatabase::load(Engine::Postgres, Workload::spread(1000)), Broker::create());
    let base = Program::new(&bench_db.url, Some(&broker.url));
    let programs: Vec<_> = (1..=PIPELINE_COUNT).map(|number| base.with_config(&build_config(number))).collect();
    let mut worker = Process::spawn(&Program::combine(&programs), &["run"]);
    wait_until("every pipeline to subscribe", async || {
        worker.assert_running();
        worker.count_log_entries("subscribed") >= PIPELINE_COUNT
    })
    .await;
    for number in 1..=PIPELINE_COUNT {
        broker.publish(build_message(number).with_ttl(HOUR).with_route(EXCHANGE, &format!("create.{number}"))).await;
        let timers = format!("order_release_p{number}__timers");
        wait_until(&timers, async || bench_db.db.count_rows(&timers).await == 1).await;
    }

    sleep_until(now() + SETTLING_SECONDS).await;
    let cpu_seconds_before = read_cpu_seconds(worker.pid());
    sleep_until(now() + IDLE_SECONDS).await;
    let cpu_percent = (read_cpu_seconds(worker.pid()) - cpu_seconds_before) / IDLE_SECONDS * 100.0;
    let memory_mb = read_peak_memory_mb(worker.pid());
    worker.stop().await;
    assert_eq!(bench_db.db.count_rows("orders WHERE status = 'cancelled'").await, 0);
    bench_db.close().await;

    let label = format!("{PIPELINE_COUNT} idle pipelines");
    report.add_with_limit(&label, Measurement::single(cpu_percent, "% of a core"), MAX_CPU_PERCENT);
    report.add_with_limit(&format!("Peak memory with {label}"), Measurement::single(memory_mb, "MB"), MAX_MEMORY_MB);
}

fn build_config(number: usize) -> String {
    format!(
        "name = 'p{number}'
         database.time_zone = 'UTC'
         [broker]
         create_key = 'create.{number}'
         release_key = 'release.{number}'
         delay_queue = 'delay.{number}'
         watch_queue = 'watch.{number}'
         release_queue = 'release.{number}'"
    )
}
