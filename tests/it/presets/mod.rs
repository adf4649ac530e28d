//! The presets, each against its shop's tables. The expected rows are those that the shop's own code would leave.

mod crmeb;
mod gulimall;
mod litemall;
mod mall;
mod newbee_mall_plus;
mod queues;
mod ruoyi_vue_pro;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::*;

/// The shops write local times, in a zone that the user must name.
const ZONE: &str = "database.time_zone = 'Asia/Shanghai'";
const NOW: &str = "UTC_TIMESTAMP() + INTERVAL 8 HOUR";
/// The note of `doctor` about the small table of settings from which a preset reads its window.
const SETTINGS_SCAN: &str = "scans all of s for";

/// Creates a shop without a broker.
async fn create_shop(engine: Engine, preset: &str, tables: &str) -> TestContext {
    let context = TestContext::from_parts(Database::create(engine).await, None).with_config(preset);
    context.db.execute(tables).await;
    context
}

/// Runs `orders_sql` while a worker runs, and asserts that exactly the orders `expected_ids` are released, none early.
/// Their deadline must be `@due` in `ZONE`, which is `@due_seconds` as Unix time. Needs the audit trigger.
async fn assert_orders_are_released(context: &TestContext, orders_sql: &str, expected_ids: &[i64]) -> Worker {
    let worker = context.start_worker().await;
    let due_seconds = context.db.now_ms().await / SECOND + 3;
    let variables = format!("SET @due_seconds = {due_seconds}, @due = FROM_UNIXTIME({due_seconds}) + INTERVAL 8 HOUR");
    context.db.execute_transaction(&format!("{variables}; {orders_sql}")).await;
    for id in expected_ids {
        context.db.assert_released_after(&id.to_string(), due_seconds * SECOND).await;
    }
    // If another order were due, the worker might not have reached it yet.
    context.program.run("sweep --all").await;
    let released_ids = context.db.query_lines("SELECT order_id FROM cancellations ORDER BY order_id + 0").await;
    assert_eq!(released_ids, Vec::from_iter(expected_ids.iter().map(i64::to_string)));
    worker
}

/// Asserts that `doctor` succeeds, and that each of its notes contains one of `allowed_notes`.
async fn assert_doctor_is_clean(context: &TestContext, allowed_notes: &[&str]) {
    let report = context.program.run_json("doctor").await;
    let is_unexpected = |finding: &&Value| {
        let message = finding["message"].as_str().unwrap();
        // The fixtures' orders are backdated, and their webhooks are unsigned.
        let is_about_fixture = message.contains("If it is really newer") || message.contains("not signed");
        finding["level"] != "ok" && !is_about_fixture && !allowed_notes.iter().any(|note| message.contains(note))
    };
    let unexpected: Vec<_> = report["findings"].as_array().unwrap().iter().filter(is_unexpected).collect();
    assert!(unexpected.is_empty(), "{unexpected:#?}");
}

/// Accepts requests until `count` orders were reported, and returns their events by order id. Later requests,
/// such as that of `doctor`, are accepted too.
async fn collect_events(mut endpoint: Endpoint, count: usize) -> BTreeMap<String, Value> {
    let mut events = BTreeMap::new();
    while events.len() < count {
        let request = endpoint.wait_for_request().await;
        let event = request.json();
        events.insert(event["order_id"].as_str().unwrap().to_owned(), event);
        request.respond(200, "");
    }
    tokio::spawn(async move {
        loop {
            endpoint.wait_for_request().await.respond(200, "");
        }
    });
    events
}

/// SQL that is 1 if `column` has the current time in `ZONE`, and otherwise 0.
fn is_current_sql(column: &str) -> String {
    format!("coalesce(abs(TIMESTAMPDIFF(MINUTE, {column}, {NOW})) < 5, 0)")
}
