//! Invalid messages do not delay valid orders, and their storage is bounded.

use crate::harness::{Engine, Message, SECOND, TestContext, on_every_engine, wait_until_equal};

on_every_engine!(
    flood_is_trimmed_to_the_retention_limit_and_valid_orders_are_released,
    retention_keeps_a_parked_order_that_exists
);

async fn flood_is_trimmed_to_the_retention_limit_and_valid_orders_are_released(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("retention.max_strays = 50\nrelease.park_after = '2s'");
    let _worker = context.start_worker().await;
    let build_invalid_messages = |n| {
        [
            Message::with_body(format!("{{\"cut\": {n}")).with_ttl(100),
            Message::created(&format!("unknown-{n}")).with_ttl(100),
        ]
    };
    context.broker().publish_all((0..1000).flat_map(build_invalid_messages)).await;
    let deadline = context.create_order("A1", 100).await;
    context.db.assert_released_after("A1", deadline).await;

    let count_stored_rows = async || {
        (context.db.count_rows("order_release_unreadable").await, context.db.count_rows("order_release_timers").await)
    };
    wait_until_equal("the unreadable and timer row counts", count_stored_rows, (50, 50)).await;
    assert_eq!(context.db.count_rows("order_release_log").await, 1);
}

async fn retention_keeps_a_parked_order_that_exists(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("release.park_after = '0s'");
    let context = context.with_config(
        "[orders]\ntable = 'orders'\nid = 'id'\nunpaid = \"status = 'pending'\"\ncancel = 'status = status'",
    );
    let first = context.start_worker().await;
    context.db.insert_order("stuck", &[("A", 2)]).await;
    context.broker().publish_all([Message::direct("stuck"), Message::direct("unknown"), Message::with_body("{")]).await;
    context.wait_for_parked(3).await;
    first.stop().await;

    context.db.wait_until_time(context.db.now_ms().await + SECOND).await;
    let _second = context.program.with_config("retention = { log = '1s', strays = '1s' }").start_worker().await;
    wait_until_equal("the log", async || context.db.count_rows("order_release_log").await, 0).await;
    let parked = context.wait_for_parked(1).await;
    assert_eq!((parked.len(), &parked[0]["id"]), (1, &"stuck".into()));
}
