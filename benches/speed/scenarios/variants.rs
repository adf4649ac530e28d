//! Variants of the full release queue scenario, each at a small and a large size.

use std::time::Duration;

use super::backlog::measure_drain_rate;
use super::labels::describe_workload;
use crate::bench_database::BenchDatabase;
use crate::harness::{Engine, Proxy, Session};
use crate::implementation::Implementation;
use crate::report::{Measurement, Report};
use crate::timing::{compute_median, measure_seconds};
use crate::workload::Workload;

pub async fn measure_sqlite(report: &mut Report) {
    for order_count in [700, 30_000] {
        report_drain_rate(report, "", BenchDatabase::load(Engine::Sqlite, Workload::spread(order_count)).await).await;
    }
}

pub async fn measure_long_orders(report: &mut Report) {
    for order_count in [30, 2000] {
        let workload = Workload { lines_per_order: 200, ..Workload::spread(order_count) };
        report_drain_rate(report, "", BenchDatabase::load(Engine::Postgres, workload).await).await;
    }
}

pub async fn measure_mostly_paid(report: &mut Report) {
    for order_count in [700, 60_000] {
        let workload = Workload { unpaid_every: 10, ..Workload::spread(order_count) };
        report_drain_rate(report, ", 90% paid", BenchDatabase::load(Engine::Postgres, workload).await).await;
    }
}

pub async fn measure_slow_link(report: &mut Report) {
    for order_count in [700, 40_000] {
        let mut bench_db = BenchDatabase::load(Engine::Postgres, Workload::spread(order_count)).await;
        let proxy = Proxy::start(&bench_db.url).await;
        // Tokio's timers round up to the next millisecond, which adds at least 0.5 ms on average.
        proxy.add_latency(Duration::from_micros(500));
        bench_db.url.clone_from(&proxy.url);
        let (mut session, mut round_trips_ms) = (Session::connect(&proxy.url).await.unwrap(), Vec::new());
        for _ in 0..25 {
            round_trips_ms.push(measure_seconds(session.execute("SELECT 1")).await * 1e3);
        }
        let variant = format!(", with a round trip of {:.1} ms to the database", compute_median(&round_trips_ms));
        report_drain_rate(report, &variant, bench_db).await;
    }
}

async fn report_drain_rate(report: &mut Report, variant: &str, bench_db: BenchDatabase) {
    let label = format!("Full release queue{variant}: {}", describe_workload(bench_db.db.engine, bench_db.workload));
    report.add_measurement(&label, Measurement::from_rate(measure_drain_rate(&bench_db, Implementation::Worker).await));
    bench_db.close().await;
}
