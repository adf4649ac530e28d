//! The order lifecycle through the CLI, and the worker's status, metrics and logs.

use std::io::Write;

use tempfile::NamedTempFile;

use crate::harness::*;

on_every_engine!(
    order_commands_return_an_outcome_and_an_exit_code,
    printed_migration_creates_valid_tables,
    cancel_reports_what_was_and_was_not_restored,
);

async fn order_commands_return_an_outcome_and_an_exit_code(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    for (command, outcome, code, stock) in [
        ("place A1 A=2 B=1", "placed", 0, (8, 2)),
        ("place A1 A=2", "already_exists", 1, (8, 2)),
        ("place A2 A=2 B=10", "out_of_stock", 1, (8, 2)),
        ("place A2 A=3", "placed", 0, (5, 5)),
        ("extend A1 --for 2h", "extended", 0, (5, 5)),
        ("pay A1", "paid", 0, (5, 3)),
        ("pay A1", "already_paid", 0, (5, 3)),
        ("cancel A1", "not_unpaid", 1, (5, 3)),
        ("cancel A2", "cancelled", 0, (8, 0)),
        ("extend A2 --for 2h", "not_unpaid", 1, (8, 0)),
        ("pay A2", "too_late", 1, (8, 0)),
        ("pay a1", "not_found", 1, (8, 0)),
    ] {
        let output = context.program.try_run(&format!("order {command} --json")).await;
        assert_eq!(output.json()["outcome"], outcome, "{command}");
        assert_eq!(output.code, Some(code), "{command}");
        assert_eq!(context.db.get_stock("A").await, stock, "{command}");
    }
}

async fn cancel_reports_what_was_and_was_not_restored(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.insert_orders(2, &[("A", 2), ("B", 1)]).await;
    context.db.insert_order("empty", &[]).await;
    context.db.execute("DELETE FROM inventory WHERE sku = 'B'").await;

    let expected = "Order O1 is cancelled.\n\
                    restored      stock: 2 of sku=A\n\
                    NOT restored  stock: 1 of sku=B (the row is missing)\n";
    assert_eq!(context.program.run("order cancel O1").await.stdout, expected);
    let expected = serde_json::json!({
        "outcome": "cancelled",
        "restored": {"stock": [{"sku": "A", "quantity": 2}]},
        "shortfall": {"stock": [{"sku": "B", "taken": 1, "returned": 0, "reason": "the row is missing"}]},
    });
    assert_eq!(context.program.run_json("order cancel O2").await, expected);
    let expected = "Order empty is cancelled, and had nothing to restore.\n";
    assert_eq!(context.program.run("order cancel empty").await.stdout, expected);
}

async fn printed_migration_creates_valid_tables(engine: Engine) {
    let context = TestContext::from_parts(Database::create(engine).await, None);

    let sql = context.program.run(engine.get_print_migration_command()).await.stdout;
    let mut session = context.db.get_session().await;
    assert!(session.try_query_rows("SELECT * FROM orders").await.is_err());
    session.execute(&sql).await;

    context.program.run("stock set A 10").await;
    context.program.run("order place A1 A=2").await;
    context.program.run("order cancel A1").await;
    context.program.run("migrate").await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
    assert_eq!(context.get_log_details("A1", "released").await.len(), 1);
}

#[tokio::test]
async fn publish_accepts_ids_or_a_file_and_place_publishes_automatically() {
    let context = TestContext::new(Engine::Postgres).await;
    let context = context.with_config("sweep.enabled = false");
    let _worker = context.start_worker().await;
    let ids = context.db.insert_orders(4, &[("A", 1)]).await;
    let mut file = NamedTempFile::new().unwrap();
    write!(file, "{{\"orderId\": \"O3\"}}\r\n\nO4").unwrap();

    let deadline = context.db.now_ms().await + 2 * SECOND;
    context.program.run("publish O1 O2 --ttl 2s").await;
    let from_file = format!("publish --file {} --ttl 2s", file.path().display());
    context.program.run(&from_file).await;
    context.program.run("order place O5 A=1 --window 2s").await;

    for id in ids.iter().map(String::as_str).chain(["O5"]) {
        context.db.assert_released_after(id, deadline).await;
    }
    assert!(context.wait_for_parked(0).await.is_empty());
}

#[tokio::test]
async fn status_and_metrics_report_waiting_overdue_and_lateness() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.create_order("waiting", HOUR).await;
    context.wait_for_due_time("waiting").await;
    assert_eq!(context.program.run_json("status").await["waiting"], 1);
    let waiting = async || worker.get_metric("waiting", &[]).await;
    wait_until_equal("the waiting gauge", waiting, 1.0).await;

    context.db.insert_order("stuck", &[("B", 1)]).await;
    let lock = "SELECT 1 FROM orders WHERE id = 'stuck' FOR UPDATE";
    let lock = context.db.begin(lock).await;
    context.publish_order_created("stuck", 0).await;
    let overdue = async || worker.get_metric("oldest_overdue_seconds", &[]).await >= 2.0;
    wait_until("the overdue gauge to rise", overdue).await;
    assert_eq!(context.program.run_json("status").await["overdue"], 1);
    lock.rollback().await;

    let releases = async || worker.get_metric("lateness_seconds_count", &[]).await;
    wait_until_equal("the lateness histogram's count", releases, 1.0).await;
    assert!(worker.get_metric("lateness_seconds_sum", &[]).await >= 2.0);
    assert_eq!(context.program.run_json("status").await["overdue"], 0);
}

#[tokio::test]
async fn printed_definitions_create_all_required_queues() {
    let context = TestContext::new(Engine::Postgres).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.program.try_run("publish A1 --ttl 1s").await.assert_failed(1, EXCHANGE);

    let definitions = context.program.run("topology --definitions").await.json();
    context.broker().call_api(reqwest::Method::POST, "definitions/{vhost}", definitions).await;

    context.program.run("publish A1 --ttl 100ms").await;
    let dead_letters = async || context.broker().get_queue_depth(RELEASE_QUEUE).await;
    wait_until_equal("the dead letters of the delay and watch queues", dead_letters, 2).await;
    let _worker = context.start_worker().await;
    context.db.wait_for_cancellation("A1").await;
}

#[tokio::test]
async fn order_id_is_verbatim_in_json_logs_and_escaped_in_text_logs() {
    // U+202E (right-to-left override) would make a terminal display the rest of the line reversed.
    const ID: &str = "A1\u{202e}";
    let context = TestContext::new(Engine::Sqlite).await;
    let worker = context.start_worker().await;
    context.create_order(ID, 0).await;
    let entry = wait_for_value("a log entry", async || worker.find_log_entries("\"released\"").pop()).await;
    assert_eq!(entry["first"], ID);
    worker.stop().await;

    let worker = context.program.with_config("log.format = 'text'").spawn();
    context.db.insert_order(&format!("{ID}2"), &[]).await;
    context.db.set_deadline(&format!("{ID}2"), 0).await;
    wait_until("a log line", async || worker.read_output().contains(r"A1\u{202e}2")).await;
    assert!(!worker.read_output().contains(ID));
}
