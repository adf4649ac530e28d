//! An event that the broker does not accept stays in the outbox, and is retried with a backoff.

use std::collections::HashSet;

use serde_json::json;

use crate::harness::*;

on_every_engine!(
    required_event_stays_in_the_outbox_until_a_queue_is_bound,
    full_subscriber_causes_a_backoff_that_survives_a_restart
);

const EVENT_KEY: &str = "order.released";

async fn wait_for_empty_outbox(context: &TestContext) {
    wait_until_equal("the outbox row count", async || context.db.count_rows("order_release_outbox").await, 0).await;
}

/// Waits until the only outbox row has failed `attempt_count` times, and returns its `last_error`.
async fn wait_for_attempts(context: &TestContext, attempt_count: i64) -> String {
    let sql = format!("SELECT last_error FROM order_release_outbox WHERE attempt_count >= {attempt_count}");
    wait_for_value(&format!("{attempt_count} failed attempts"), async || context.db.query_lines(&sql).await.pop()).await
}

async fn declare_bounded_subscriber(context: &TestContext, max_length: u32) {
    let arguments = json!({"x-max-length": max_length, "x-overflow": "reject-publish"});
    context.broker().declare_queue("bounded", arguments).await;
    context.broker().bind("bounded", EXCHANGE, EVENT_KEY).await;
}

async fn required_event_stays_in_the_outbox_until_a_queue_is_bound(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("event.required = true");
    let _worker = context.start_worker().await;

    context.create_order("A1", 0).await;

    let last_error = wait_for_attempts(&context, 1).await;
    assert!(last_error.contains(EVENT_KEY) && last_error.contains("event.required"), "{last_error}");
    context.subscribe_to_events().await;
    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    wait_for_empty_outbox(&context).await;
}

#[tokio::test]
async fn event_is_required_by_default_if_it_is_the_only_way_to_restore_stock() {
    let context = TestContext::empty(Engine::Mysql).await;
    let context =
        context.with_config(include_str!("../../../config/gulimall.toml")).with_config("database.time_zone = 'UTC'");
    let shop = "CREATE TABLE oms_order (id bigint PRIMARY KEY, order_sn char(64), status tinyint,
                    create_time datetime, modify_time datetime);
                INSERT INTO oms_order VALUES (1, 'sn', 0, NULL, UTC_TIMESTAMP())";
    context.db.execute(shop).await;
    let _worker = context.start_worker().await;

    context.program.run("order cancel 1").await;

    wait_for_attempts(&context, 1).await;
    context.broker().subscribe(EXCHANGE, "order.release.other").await;
    context.broker().wait_for_message("order.release.other").await;
    wait_for_empty_outbox(&context).await;
}

async fn full_subscriber_causes_a_backoff_that_survives_a_restart(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.subscribe_to_events().await;
    declare_bounded_subscriber(&context, 1).await;
    context.broker().publish(Message::with_body("filler").with_route("", "bounded")).await;
    let first_worker = context.start_worker().await;
    let start_time = context.db.now_ms().await;

    context.create_order("A1", 0).await;
    wait_for_attempts(&context, 2).await;
    first_worker.stop().await;
    let _workers = tokio::join!(context.start_worker(), context.start_worker());

    assert!(wait_for_attempts(&context, 3).await.contains("full"));
    let retry_time = context.db.query_number("SELECT claimed_until FROM order_release_outbox").await / 1000;
    assert!(retry_time >= start_time + (1 + 2 + 4) * SECOND);
    let copy_count = i64::from(context.broker().get_queue_depth(EVENT_KEY).await);
    assert!(1 << (copy_count - 1) <= (context.db.now_ms().await - start_time) / SECOND + 1, "{copy_count} copies");
    context.create_order("A2", 0).await;
    while context.wait_for_event().await["order_id"] != "A2" {}

    context.broker().call_api(reqwest::Method::DELETE, "queues/{vhost}/bounded", json!(null)).await;
    wait_for_empty_outbox(&context).await;
}

#[tokio::test]
async fn batch_larger_than_the_subscribers_queue_is_delivered_in_parts() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    declare_bounded_subscriber(&context, 10).await;
    context.db.insert_orders(25, &[("A", 1)]).await;
    context.db.execute("UPDATE orders SET expires_at = now() - interval '1 second'").await;
    context.program.run("sweep --all").await;

    let _worker = context.start_worker().await;

    let mut bodies = HashSet::new();
    while bodies.len() < 25 {
        assert!(
            bodies.insert(context.broker().wait_for_message("bounded").await.data),
            "a confirmed event was sent again"
        );
    }
    wait_for_empty_outbox(&context).await;
}
