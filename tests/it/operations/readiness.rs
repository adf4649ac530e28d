//! Whenever releasing is stopped, `/readyz`, `status` and a gauge name the cause, and the worker recovers by itself.

use crate::harness::*;

on_servers!(locked_orders_table_is_reported, revoked_privilege_is_reported, view_needs_no_privilege_for_the_probes);
on_every_engine!(missing_table_is_reported_and_not_created_again);

/// `context.program` must connect as `worker` does.
pub async fn assert_stopped(context: &TestContext, worker: &Worker, cause: &str) {
    worker.wait_until_stopped(cause).await;
    assert_eq!(worker.get_metric("releasing_stopped", &[]).await, 1.0);
    assert_eq!(worker.get("/healthz").await.0, 200);
    let status = context.program.try_run("status").await;
    assert!(status.stdout.contains(cause) || status.stderr.contains(cause), "{cause:?} is missing: {status:#?}");
}

/// Waits for the release of `order_id`, and for the reports to clear.
pub async fn assert_recovered(context: &TestContext, worker: &Worker, order_id: &str) {
    context.db.wait_for_cancellation(order_id).await;
    worker.wait_until_ready().await;
    wait_until_equal("the gauge", async || worker.get_metric("releasing_stopped", &[]).await, 0.0).await;
    assert!(context.program.run_json("status").await["stopped_reason"].is_null());
}

async fn locked_orders_table_is_reported(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let mut holder =
        context.db.begin(engine.select_by_dialect("LOCK TABLE orders", "LOCK TABLES orders WRITE", "")).await;
    context.publish_order_created("A1", 0).await;
    assert_stopped(&context, &worker, "orders").await;
    holder.execute(engine.select_by_dialect("COMMIT", "UNLOCK TABLES", "")).await;

    assert_recovered(&context, &worker, "A1").await;
}

async fn revoked_privilege_is_reported(engine: Engine) {
    let mut context = TestContext::new(engine).await;
    let (user, url) = context.db.create_account().await;
    context.program = context.program.with_env("DATABASE_URL", &url);
    let worker = context.start_worker().await;

    context.db.execute(&format!("REVOKE UPDATE ON inventory FROM {user}")).await;
    context.create_order("A1", 0).await;
    assert_stopped(&context, &worker, "inventory").await;
    context.db.execute(&format!("GRANT UPDATE ON inventory TO {user}")).await;

    assert_recovered(&context, &worker, "A1").await;
}

async fn view_needs_no_privilege_for_the_probes(engine: Engine) {
    let context = TestContext::empty(engine).await.with_config(
        "[orders]
         table = 'sale'
         id = 'no'
         unpaid = 'state = 1'
         cancel = 'state = 3'
         also = ['UPDATE sale SET state = 4 WHERE no = :no AND no IN (SELECT no FROM flagged)']",
    );
    let tables = "CREATE TABLE sale (no integer PRIMARY KEY, state integer); CREATE TABLE flag (no integer);
                  CREATE VIEW flagged AS SELECT no FROM flag";
    context.db.execute(tables).await;
    context.program.run("migrate").await;

    let program = context.program.with_env("DATABASE_URL", &context.db.create_account().await.1);

    assert_eq!(program.run_json("status").await["stopped_reason"], serde_json::Value::Null);
}

async fn missing_table_is_reported_and_not_created_again(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    for (table, order_id) in [("order_release_timers", "A1"), ("order_items", "A2")] {
        context.db.insert_order(order_id, &[("A", 2)]).await;

        context.db.execute(&format!("ALTER TABLE {table} RENAME TO renamed")).await;
        context.publish_order_created(order_id, 0).await;
        worker.wait_until_stopped("releasing is stopped").await;
        assert_ne!(context.program.try_run("status").await.code, Some(0));
        context.db.execute(&format!("ALTER TABLE renamed RENAME TO {table}")).await;

        assert_recovered(&context, &worker, order_id).await;
    }
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

#[tokio::test]
async fn read_only_postgres_is_reported_while_no_order_is_due() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    let name = &context.db.name;
    let mut admin = context.db.get_session().await;

    admin.execute(&format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    let sessions = format!("pg_stat_activity WHERE datname = '{name}' AND application_name = 'order-release'");
    admin.execute(&format!("SELECT pg_terminate_backend(pid) FROM {sessions}")).await;
    assert_stopped(&context, &worker, "read-only").await;
    admin.execute(&format!("ALTER DATABASE {name} RESET default_transaction_read_only")).await;

    context.create_order("A1", 0).await;
    assert_recovered(&context, &worker, "A1").await;
}

/// The probes do not run triggers, so only the stage can report this.
#[tokio::test]
async fn stage_that_keeps_failing_is_reported() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    let fail = "RAISE 'the disk is full' USING ERRCODE = '53100'";
    context.db.execute(&Engine::Postgres.create_trigger_sql("fail", "orders", "true", fail)).await;

    context.db.insert_order("A1", &[("A", 2)]).await;
    context.broker().publish(Message::direct("A1")).await;
    worker.wait_until_stopped("the disk is full").await;
    context.db.execute("DROP TRIGGER fail ON orders").await;

    assert_recovered(&context, &worker, "A1").await;
}

#[tokio::test]
async fn pause_is_not_a_failure() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    context.program.run("pause").await;

    let worker = context.start_worker().await;

    assert_eq!(worker.get_metric("releasing_stopped", &[]).await, 0.0);
    assert!(context.program.run_json("status").await["stopped_reason"].is_null());
}
