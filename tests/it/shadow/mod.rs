//! `run --shadow` and `audit --shadow`.

mod audit;
mod broker;
mod decisions;
mod mapping;
mod transitions;

use serde_json::Value;

use crate::harness::{TestContext, Worker, wait_until};

async fn start_shadow_worker(context: &TestContext) -> Worker {
    context.program.with_run_flag("--shadow").start_worker().await
}

/// Inserts an order for 2 units of SKU A whose row deadline is now.
async fn insert_due_order(context: &TestContext, id: &str) {
    context.db.insert_order(id, &[("A", 2)]).await;
    context.db.set_deadline(id, 0).await;
}

async fn set_status(context: &TestContext, id: &str, status: &str) {
    context.db.execute(&format!("UPDATE orders SET status = '{status}' WHERE id = '{id}'")).await;
}

/// Waits for the order's log entry of `kind`, asserts that it has only one, and returns its time in milliseconds.
async fn wait_for_log_entry(context: &TestContext, id: &str, kind: &str) -> i64 {
    let entries = format!("order_release_log WHERE order_id = '{id}' AND kind = '{kind}'");
    wait_until(&entries, async || context.db.count_rows(&entries).await > 0).await;
    context.db.query_number(&format!("SELECT at FROM {entries}")).await / 1000
}

async fn wait_for_decision(context: &TestContext, id: &str) -> i64 {
    wait_for_log_entry(context, id, "would_release").await
}

/// Waits until a worker has rescheduled the order's timer again.
async fn wait_for_next_check(context: &TestContext, id: &str) {
    let sql = format!("SELECT version FROM order_release_timers WHERE order_id = '{id}'");
    let version = context.db.query_number(&sql).await;
    wait_until("the next check", async || context.db.query_number(&sql).await > version).await;
}

/// Returns the exit code of `audit --shadow`, and each order as "ID OUTCOME".
async fn run_audit(context: &TestContext, flags: &str) -> (Option<i32>, Vec<String>) {
    let output = context.program.try_run(&format!("audit --shadow --json {flags}")).await;
    let format_order = |order: &Value| ["order_id", "outcome"].map(|name| order[name].as_str().unwrap()).join(" ");
    (output.code, output.json()["orders"].as_array().unwrap().iter().map(format_order).collect())
}
