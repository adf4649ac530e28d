//! The duration of subcommands, and of the worker's start-up.

use std::io::Write;

use tempfile::NamedTempFile;

use super::labels::{describe_workload, get_engine_label};
use crate::bench_database::{BenchDatabase, drop_database};
use crate::harness::{Broker, DELAY_QUEUE, Database, Engine, Program};
use crate::options::scale_count;
use crate::process::Process;
use crate::queues::{Queues, UNUSED_DATABASE_URL};
use crate::report::{Measurement, Report, format_number};
use crate::timing::measure_seconds;
use crate::workload::{Workload, format_order_id};

pub async fn measure_publish_file(report: &mut Report) {
    for lines in [10, 50_000].map(scale_count) {
        let (queues, mut file) = (Queues::create(UNUSED_DATABASE_URL, "").await, NamedTempFile::new().unwrap());
        let bodies: String = (1..=lines).map(|n| format!("{{\"order_id\": \"{}\"}}\n", format_order_id(n))).collect();
        file.write_all(bodies.as_bytes()).unwrap();
        let arguments = ["publish", "--ttl", "1h", "--file", file.path().to_str().unwrap()];
        let seconds = measure_seconds(Process::run_to_completion(&queues.program, &arguments)).await;
        assert_eq!(queues.broker.get_queue_depth(DELAY_QUEUE).await as usize, lines);
        report.add_measurement(
            &format!("`publish --file`: {} lines", format_number(lines as f64)),
            Measurement::single(seconds, "s"),
        );
    }
}

pub async fn measure_sweep_all(report: &mut Report) {
    for (engine, order_count) in [(Engine::Postgres, 700), (Engine::Postgres, 150_000), (Engine::Mysql, 30_000)] {
        let bench_db =
            BenchDatabase::load(engine, Workload { has_deadlines: true, ..Workload::spread(order_count) }).await;
        let queues = Queues::create_empty(&bench_db).await;
        let seconds = measure_seconds(Process::run_to_completion(&queues.program, &["sweep", "--all"])).await;
        bench_db.verify_released(bench_db.workload.order_count).await;
        report.add_measurement(
            &format!("`sweep --all`: {}", describe_workload(engine, bench_db.workload)),
            Measurement::single(seconds, "s"),
        );
        bench_db.close().await;
    }
}

pub async fn measure_start_up(report: &mut Report) {
    for engine in [Engine::Postgres, Engine::Mysql, Engine::Sqlite] {
        let (db, broker) = tokio::join!(Database::create(engine), Broker::create());
        let program = Program::new(&db.url, Some(&broker.url));
        for (variant, start_count) in [("creating tables and queues", 1), ("with existing tables and queues", 3)] {
            let mut values = Vec::new();
            for _ in 0..start_count {
                let (worker, subscribed_at) = Process::start_worker(&program).await;
                values.push((subscribed_at - worker.started_at) * 1e3);
                worker.stop().await;
            }
            let label = format!("Start-up until subscribed: {}, {variant}", get_engine_label(engine));
            report.add_measurement(&label, Measurement { values, unit: "ms" });
        }
        drop_database(db).await;
    }
}
