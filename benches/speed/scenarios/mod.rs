//! The scenarios, in execution order.

mod backlog;
mod burst;
mod commands;
mod comparison;
mod footprint;
mod labels;
mod lateness;
mod library;
mod mall;
mod pipelines;
mod redis;
mod variants;

use futures_util::future::LocalBoxFuture;

use crate::harness::Engine::{Mysql, Mysql57, Postgres};
use crate::report::Report;
use crate::workload::Workload;

type Scenario = for<'a> fn(&'a mut Report) -> LocalBoxFuture<'a, ()>;

pub const SCENARIOS: &[(&str, Scenario)] = &[
    ("backlog-postgres-spread", |report| {
        Box::pin(backlog::measure_full_queue(report, Postgres, Workload::spread, &[12.0, 4.0]))
    }),
    ("backlog-postgres-hot", |report| {
        Box::pin(backlog::measure_full_queue(report, Postgres, Workload::hot, &[20.0, 8.0]))
    }),
    ("backlog-mysql-spread", |report| Box::pin(backlog::measure_full_queue(report, Mysql, Workload::spread, &[6.0]))),
    ("backlog-mysql-hot", |report| Box::pin(backlog::measure_full_queue(report, Mysql, Workload::hot, &[12.0]))),
    ("backlog-mysql57-spread", |report| {
        Box::pin(backlog::measure_full_queue(report, Mysql57, Workload::spread, &[6.0]))
    }),
    ("backlog-mysql57-hot", |report| Box::pin(backlog::measure_full_queue(report, Mysql57, Workload::hot, &[12.0]))),
    ("events", |report| Box::pin(backlog::measure_with_events(report))),
    ("redis-latency", |report| Box::pin(redis::measure_latency(report))),
    ("redis-hot", |report| Box::pin(redis::measure_hot_backlog(report))),
    ("pipeline", |report| Box::pin(burst::measure_pipeline(report))),
    ("instant", |report| Box::pin(burst::measure_simultaneous_expiry(report))),
    ("lateness-one", |report| Box::pin(lateness::measure_single_ttl(report))),
    ("lateness-mixed", |report| Box::pin(lateness::measure_mixed_ttls(report))),
    ("lateness-burst", |report| Box::pin(lateness::measure_mixed_burst(report))),
    ("lateness-flood", |report| Box::pin(lateness::measure_invalid_flood(report))),
    ("checkouts-postgres-spread", |report| Box::pin(burst::measure_checkouts(report, Postgres, Workload::spread))),
    ("checkouts-postgres-hot", |report| Box::pin(burst::measure_checkouts(report, Postgres, Workload::hot))),
    ("checkouts-mysql-spread", |report| Box::pin(burst::measure_checkouts(report, Mysql, Workload::spread))),
    ("checkouts-mysql-hot", |report| Box::pin(burst::measure_checkouts(report, Mysql, Workload::hot))),
    ("checkouts-mysql57-spread", |report| Box::pin(burst::measure_checkouts(report, Mysql57, Workload::spread))),
    ("checkouts-mysql57-hot", |report| Box::pin(burst::measure_checkouts(report, Mysql57, Workload::hot))),
    ("idle", |report| Box::pin(footprint::measure_idle(report))),
    ("idle-pipelines", |report| Box::pin(pipelines::measure_idle(report))),
    ("producer", |report| Box::pin(library::measure_producer(report))),
    ("place-pay", |report| Box::pin(library::measure_place_and_pay(report))),
    ("publish-file", |report| Box::pin(commands::measure_publish_file(report))),
    ("sweep", |report| Box::pin(commands::measure_sweep_all(report))),
    ("start-up", |report| Box::pin(commands::measure_start_up(report))),
    ("mall", |report| Box::pin(mall::measure_full_queue(report))),
    ("sqlite", |report| Box::pin(variants::measure_sqlite(report))),
    ("long-orders", |report| Box::pin(variants::measure_long_orders(report))),
    ("mostly-paid", |report| Box::pin(variants::measure_mostly_paid(report))),
    ("slow-link", |report| Box::pin(variants::measure_slow_link(report))),
    ("million-waiting", |report| Box::pin(footprint::measure_million_waiting(report))),
    ("million-overdue", |report| Box::pin(footprint::measure_million_overdue(report))),
    ("million-swept", |report| Box::pin(footprint::measure_million_swept(report))),
];
