//! Shadow mode records each decision once, and changes nothing of the shop's.

use serde_json::json;

use super::*;
use crate::harness::*;
use crate::http::console::client::{ConsoleClient, TOKEN_CONFIG};
use crate::pipelines::{create_pipeline, insert_order};

on_engines!([postgres, mysql, mysql57, mariadb, sqlite]: a_decision_is_recorded_once_with_select_privileges_and_no_row_lock);

/// Returns the URL of an account that may only read the shop's tables. SQLite has no accounts.
async fn create_read_only_account(db: &Database) -> String {
    if db.engine == Engine::Sqlite {
        return db.url.clone();
    }
    let (user, url) = db.create_account().await;
    for table in ["orders", "order_items", "inventory"] {
        db.execute(&format!("REVOKE INSERT, UPDATE, DELETE ON {table} FROM {user}")).await;
    }
    url
}

async fn a_decision_is_recorded_once_with_select_privileges_and_no_row_lock(engine: Engine) {
    let mut context = TestContext::without_broker(engine).await;
    context.program = context.program.with_env("DATABASE_URL", &create_read_only_account(&context.db).await);
    let (db, program) = (&context.db, &context.program);
    program.run("doctor --shadow").await;
    db.insert_order("A1", &[("A", 2), ("B", 1)]).await;
    let deadline = db.set_deadline("A1", SECOND).await;
    // SQLite has one lock for the whole file.
    let _locks = match engine {
        Engine::Sqlite => None,
        _ => Some(db.begin("SELECT id FROM orders FOR UPDATE; SELECT sku FROM inventory FOR UPDATE").await),
    };
    let workers = tokio::join!(start_shadow_worker(&context), start_shadow_worker(&context));

    assert!(wait_for_decision(&context, "A1").await >= deadline);
    wait_for_next_check(&context, "A1").await;
    let details = context.get_log_details("A1", "would_release").await;
    let expected_items = json!([{"sku": "A", "quantity": 2}, {"sku": "B", "quantity": 1}]);
    assert_eq!((details.len(), &details[0]["restored"]["stock"]), (1, &expected_items));
    assert_eq!((&*db.get_status("A1").await, db.get_stock("A").await), ("pending", (8, 2)));
    let read_count = async |worker: &Worker| worker.get_metric("shadow_decisions_total", &[]).await;
    assert_eq!(read_count(&workers.0).await + read_count(&workers.1).await, 1.0);

    assert!(workers.0.is_ready().await);
    let status = program.run_json("status").await;
    assert_eq!((&status["stopped_reason"], &status["shadowed"]), (&json!(null), &json!(1)));
    program.run("doctor").await;
    assert_eq!(run_audit(&context, "--tolerance 1h").await, (Some(0), vec!["A1 pending".into()]));
    if engine != Engine::Sqlite {
        let report = program.try_run("doctor --live").await;
        assert!(report.code == Some(1) && report.stdout.contains("orders.cancel"), "{report:#?}");
    }
}

#[tokio::test]
async fn redis_changes_are_recorded_and_no_destination_or_payment_check_is_called() {
    let (mut context, redis) = tokio::join!(TestContext::new(Engine::Sqlite), Redis::start("redis"));
    let endpoint = Endpoint::start().await;
    context.program = redis.configure_program(&context.program).with_config(&format!(
        r#"event.url = "{0}"
           payment_check.url = "{0}"
           [redis.actions.stock]
           command = "INCRBY"
           rows = "SELECT order_id, 'stock:' || sku AS redis_key, quantity FROM order_items""#,
        endpoint.url
    ));
    redis.execute("SET stock:A 0").await;
    context.subscribe_to_events().await;
    let _worker = start_shadow_worker(&context).await;
    // An explicit cancellation leaves an entry in each outbox, which a shadow worker must not deliver.
    context.db.insert_order("cancelled", &[("A", 1)]).await;
    context.program.run("order cancel cancelled").await;
    context.create_order("A1", 100).await;

    wait_for_decision(&context, "A1").await;
    wait_for_next_check(&context, "A1").await;
    let expected = json!([{"action": "stock", "command": "INCRBY", "key": "stock:A", "element": null, "quantity": 2}]);
    assert_eq!(context.get_log_details("A1", "would_release").await[0]["redis"], expected);
    assert!(endpoint.is_idle());
    assert_eq!((redis.get_counter("stock:A").await, context.try_get_event().await), (Some(0), None));
    for table in ["outbox", "outbox_webhook", "outbox_redis"] {
        assert_eq!(context.db.count_rows(&format!("order_release_{table}")).await, 1, "{table}");
    }
}

#[tokio::test]
async fn a_hold_postpones_a_decision_and_does_not_repeat_one() {
    let mapping = include_str!("../../../config/built-in.toml");
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(mapping);
    let context = context.with_config("database.time_zone = 'UTC'\norders.hold = 'id IN (SELECT id FROM holds)'");
    context.db.execute("CREATE TABLE holds (id text); INSERT INTO holds VALUES ('A1')").await;
    let worker = start_shadow_worker(&context).await;
    insert_due_order(&context, "A1").await;
    worker.wait_for_evaluations(1, &["wait"]).await;
    let hold_ended_at = context.db.now_ms().await;
    context.db.execute("DELETE FROM holds").await;
    assert!(wait_for_decision(&context, "A1").await >= hold_ended_at);

    for sql in ["INSERT INTO holds VALUES ('A1')", "DELETE FROM holds"] {
        context.db.execute(sql).await;
        wait_for_next_check(&context, "A1").await;
    }
    assert_eq!(context.get_log_details("A1", "would_release").await.len(), 1);
}

#[tokio::test]
async fn an_order_whose_lines_fail_is_parked_and_delays_no_other() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    let context = context.with_config(include_str!("../../../config/built-in.toml")).with_config(
        "release.park_after = '0s'
         restore.stock.lines = 'SELECT order_id, sku, 2 / (quantity - 1) AS quantity FROM order_items'",
    );
    context.db.insert_order("failing", &[("A", 1)]).await;
    context.db.insert_order("good", &[("A", 2)]).await;
    context.db.execute("UPDATE orders SET expires_at = now()").await;
    let _worker = start_shadow_worker(&context).await;
    wait_for_decision(&context, "good").await;
    assert_eq!(context.wait_for_parked(1).await[0]["id"], "failing");
    assert_eq!(run_audit(&context, "--tolerance 1h").await.1, ["good pending"]);
}

#[tokio::test]
async fn no_reminder_is_queued_until_a_live_worker_starts() {
    let mut endpoint = Endpoint::start().await;
    let settings = format!("event.url = '{}'\nrelease.remind_before = ['3599s']", endpoint.url);
    let context = TestContext::new(Engine::Sqlite).await.with_config(&settings);
    let shadow_worker = start_shadow_worker(&context).await;
    context.create_order("reminded", HOUR).await;
    context.create_order("due", 3 * SECOND).await;
    wait_for_decision(&context, "due").await;
    shadow_worker.stop().await;
    assert!(endpoint.is_idle());
    assert_eq!(context.db.count_rows("order_release_reminders").await, 0);

    set_status(&context, "due", "cancelled").await;
    let _live_worker = context.start_worker().await;
    assert_eq!(endpoint.wait_for_request().await.json()["order_id"], "reminded");
}

#[tokio::test]
async fn the_flag_applies_to_every_pipeline() {
    let context = TestContext::new(Engine::Sqlite).await;
    let second = create_pipeline(&context.db, &context.program, "second").await;
    let program = Program::combine([&context.program.with_config(TOKEN_CONFIG), &second]);
    let worker = program.with_run_flag("--shadow").start_worker().await;
    context.create_order("A1", SECOND).await;
    context.broker().publish(insert_order(&context.db, "second", "B1").await).await;
    let count_decisions = async || worker.get_metric("shadow_decisions_total", &[]).await;
    wait_until_equal("the number of decisions", count_decisions, 2.0).await;

    assert_eq!(context.db.get_status("A1").await, "pending");
    assert_eq!(context.db.query_value("SELECT status FROM second_order").await, "open");
    let page = ConsoleClient::log_in(&worker).await.get("/pipelines/second/shadow").await;
    page.assert_contains(200, "href=\"/pipelines/second/order?id=B1\"");
}
