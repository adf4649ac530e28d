//! A pipeline that is stalled or failing delays no other.

use super::{create_pipeline, insert_order, wait_for_status};
use crate::harness::{Database, Engine, Program, Proxy, TestContext, Worker, on_engines, wait_until};

on_engines!([postgres, mysql]: locked_table_stalls_only_its_pipeline);

async fn wait_for_readiness(worker: &Worker, name: &str, expected_status: u16) {
    let path = format!("/pipelines/{name}/readyz");
    wait_until(&format!("{path} to be {expected_status}"), async || worker.get(&path).await.0 == expected_status).await;
}

async fn release_order(context: &TestContext, db: &Database, name: &str, id: &str) {
    context.broker().publish(insert_order(db, name, id).await).await;
    wait_for_status(db, &format!("{name}_order"), id, "closed").await;
}

async fn locked_table_stalls_only_its_pipeline(engine: Engine) {
    let context = TestContext::empty(engine).await.with_config("database.connections = 2");
    let stalled = create_pipeline(&context.db, &context.program, "stalled").await;
    let healthy = create_pipeline(&context.db, &context.program, "healthy").await;
    let worker = Program::combine([&stalled, &healthy]).start_worker().await;
    let message = insert_order(&context.db, "stalled", "S1").await;

    // A read of the timers has no lock timeout, so each one holds its connection.
    let (table, timers) = ("stalled_order", "order_release_stalled__timers");
    let locks = [format!("LOCK TABLE {table}, {timers}"), format!("LOCK TABLES {table} WRITE, {timers} WRITE")];
    let lock = context.db.begin(engine.select_by_dialect(&locks[0], &locks[1], "")).await;
    context.broker().publish(message).await;
    let waiting_sessions = engine.select_by_dialect(
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
        "information_schema.processlist WHERE db = DATABASE() AND state LIKE 'Waiting for table%'",
        "",
    );
    wait_until("both connections to wait", async || context.db.count_rows(waiting_sessions).await >= 2).await;

    release_order(&context, &context.db, "healthy", "H1").await;
    wait_for_readiness(&worker, "healthy", 200).await;
    assert_eq!(worker.find_log_entries("did not answer"), Vec::<serde_json::Value>::new());
    drop(lock);
    wait_for_status(&context.db, table, "S1", "closed").await;
}

#[tokio::test]
async fn database_outage_stops_only_its_pipeline() {
    let (context, other_db) = tokio::join!(TestContext::empty(Engine::Postgres), Database::create(Engine::Postgres));
    let proxy = Proxy::start(&other_db.url).await;
    let down = create_pipeline(&other_db, &context.program.with_env("DATABASE_URL", &proxy.url), "down").await;
    let healthy = create_pipeline(&context.db, &context.program, "healthy").await;
    proxy.blackhole();

    let worker = Program::combine([&down, &healthy]).spawn();
    wait_for_readiness(&worker, "healthy", 200).await;
    release_order(&context, &context.db, "healthy", "H1").await;
    let (status, causes) = worker.get("/readyz").await;
    assert!(status == 503 && causes.lines().all(|cause| cause.starts_with("down: ")), "{causes}");
    assert_eq!(worker.get_metric("database_up", &["down"]).await, 0.0);
    assert_eq!(worker.get_metric("database_up", &["healthy"]).await, 1.0);

    proxy.disconnect();
    proxy.clear_faults();
    worker.wait_until_ready().await;
    release_order(&context, &other_db, "down", "D1").await;
    proxy.blackhole();
    release_order(&context, &context.db, "healthy", "H2").await;
}

#[tokio::test]
async fn replaced_mapping_stops_only_its_pipeline() {
    let context = TestContext::empty(Engine::Sqlite).await;
    let replaced = create_pipeline(&context.db, &context.program, "replaced").await;
    let healthy = create_pipeline(&context.db, &context.program, "healthy").await;
    let worker = Program::combine([&replaced, &healthy]).start_worker().await;

    context.db.execute("UPDATE order_release_replaced__state SET orders_table = 'other'").await;
    worker.wait_until_stopped("replaced: releasing is stopped: the worker's tables belong to").await;
    release_order(&context, &context.db, "healthy", "H1").await;
    worker.stop().await;
}

#[tokio::test]
async fn unreadable_ca_file_is_retried_after_the_first_start() {
    let directory = tempfile::tempdir().unwrap();
    let ca_file = directory.path().join("ca.pem");
    std::fs::write(&ca_file, "").unwrap();
    let context = TestContext::empty(Engine::Sqlite).await.with_config(&format!("broker.ca_file = {ca_file:?}"));
    let worker = create_pipeline(&context.db, &context.program, "shop").await.start_worker().await;

    std::fs::remove_file(&ca_file).unwrap();
    context.db.execute("CREATE UNIQUE INDEX restart ON shop_order (id, status)").await;
    worker.wait_until_stopped("broker.ca_file").await;
    std::fs::write(&ca_file, "").unwrap();
    worker.wait_until_ready().await;
    release_order(&context, &context.db, "shop", "A1").await;
}
