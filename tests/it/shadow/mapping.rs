//! Shadow mode, reminders and `order list` with `orders.delete` and `orders.filter`.

use super::*;
use crate::harness::*;

const MAPPING: &str = r#"
    release.park_after = '0s'

    [orders]
    table = 'orders'
    id = 'id'
    filter = "id <> 'foreign'"
    unpaid = "status = 'pending'"
    deadline = 'expires_at'
    delete = true"#;

async fn create_context() -> TestContext {
    let context = TestContext::new(Engine::Postgres).await.with_config(MAPPING);
    context.program.run("migrate --accept-mapping").await;
    context
}

async fn delete_order(context: &TestContext, id: &str) {
    let sql = format!("DELETE FROM order_items WHERE order_id = '{id}'; DELETE FROM orders WHERE id = '{id}'");
    context.db.execute(&sql).await;
}

#[tokio::test]
async fn a_deletion_by_the_shop_counts_as_its_cancellation_and_parks_nothing() {
    let context = create_context().await;
    let (db, worker) = (&context.db, start_shadow_worker(&context).await);
    db.insert_order("first", &[]).await;
    delete_order(&context, "first").await;
    context.publish_order_created("first", 2 * SECOND).await;
    for id in ["foreign", "both"] {
        insert_due_order(&context, id).await;
    }
    wait_for_decision(&context, "both").await;
    assert_eq!(context.program.run_json("order list --state shadowed").await[0]["order_id"], "both");
    delete_order(&context, "both").await;
    wait_for_log_entry(&context, "both", "observed").await;
    // A message that arrives after the observation creates the timer again.
    context.publish_order_created("both", 2 * SECOND).await;
    context.wait_for_due_time("both").await;

    let active_timers = "order_release_timers WHERE state <> 'stray'";
    wait_until_equal(active_timers, async || db.count_rows(active_timers).await, 0).await;
    assert_eq!(db.count_rows("order_release_timers").await, 0);
    assert_eq!(worker.count_evaluations(&["park"]).await, 0);
    let expected = ["both both_cancelled", "first shop_first"].map(String::from).into();
    assert_eq!(run_audit(&context, "--tolerance 1h").await, (Some(0), expected));
}

#[tokio::test]
async fn a_deleted_or_filtered_order_gets_no_reminder() {
    let mut endpoint = Endpoint::start().await;
    let settings = format!("event.url = '{}'\nrelease.remind_before = ['10m']", endpoint.url);
    let context = create_context().await.with_config(&settings);
    let shadow_worker = start_shadow_worker(&context).await;
    for id in ["deleted", "foreign", "unpaid"] {
        context.db.insert_order(id, &[]).await;
        context.db.set_deadline(id, 5 * MINUTE).await;
        context.publish_order_created(id, 5 * MINUTE).await;
        context.wait_for_due_time(id).await;
    }
    delete_order(&context, "deleted").await;
    shadow_worker.stop().await;
    // The timer of a missing row is listed until its deadline, since the order may commit late.
    assert_eq!(context.program.run_json("order list").await.as_array().unwrap().len(), 3);

    let _live_worker = context.start_worker().await;
    assert_eq!(endpoint.wait_for_request().await.json()["order_id"], "unpaid");
    assert_eq!(context.db.query_lines("SELECT order_id FROM order_release_reminders").await, ["unpaid"]);
}
