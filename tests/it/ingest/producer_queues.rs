//! A producer's own delay queue, which dead-letters to the release key.

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn expired_message_is_due_on_arrival_unless_a_later_deadline_is_known() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    for (queue, limit, value) in [("delay_1000", "x-message-ttl", SECOND), ("full", "x-max-length", 0)] {
        let arguments =
            json!({limit: value, "x-dead-letter-exchange": EXCHANGE, "x-dead-letter-routing-key": RELEASE_KEY});
        context.broker().declare_queue(queue, arguments).await;
    }
    context.create_order("announced", HOUR).await;
    let ids = ["expired", "evicted", "longer-ttl", "row-deadline"];
    context.db.execute_transaction(&Database::insert_orders_sql(&ids, &[])).await;
    context.db.set_deadline("row-deadline", HOUR).await;

    let deadline = context.db.now_ms().await + SECOND;
    let messages = [
        Message::created("evicted").with_route("", "full"),
        Message::created("announced").with_route("", "delay_1000"),
        Message::created("row-deadline").with_route("", "delay_1000"),
        Message::created("longer-ttl").with_route("", "delay_1000").with_ttl(HOUR),
        Message::created("expired").with_route("", "delay_1000"),
    ];
    context.broker().publish_all(messages).await;

    context.db.assert_released_after("expired", deadline).await;
    worker.wait_for_evaluations(5, &["dead_letter"]).await;
    assert_eq!(context.db.query_lines("SELECT order_id FROM cancellations").await, ["expired"]);
    assert!(context.wait_for_due_time("evicted").await > deadline + 29 * MINUTE);
}

#[tokio::test]
async fn order_that_is_newer_than_its_expired_message_gets_a_whole_window() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    let arguments =
        json!({"x-message-ttl": 0, "x-dead-letter-exchange": EXCHANGE, "x-dead-letter-routing-key": RELEASE_KEY});
    context.broker().declare_queue("delay", arguments).await;
    let create_message = |id| Message::created(id).with_route("", "delay");
    context.db.insert_order("released", &[]).await;
    context.broker().publish_all([Message::direct("released"), create_message("missing")]).await;
    context.db.wait_for_cancellation("released").await;
    worker.wait_for_evaluations(1, &["dead_letter"]).await;

    let now = context.db.now_ms().await;
    context.db.execute("DELETE FROM orders").await;
    context.db.execute_transaction(&Database::insert_orders_sql(&["released", "missing", "recreated"], &[])).await;
    let mut timestamped = create_message("recreated");
    timestamped.properties = timestamped.properties.with_timestamp(((now - HOUR) / SECOND) as u64);
    context.broker().publish_all([create_message("released"), create_message("missing"), timestamped]).await;

    worker.wait_for_evaluations(4, &["dead_letter"]).await;
    assert_eq!(context.db.query_lines("SELECT order_id FROM cancellations").await, ["released"]);
    for (id, window) in [("released", 30 * MINUTE), ("missing", 30 * MINUTE), ("recreated", HOUR)] {
        let sql = format!("SELECT next_look_at / 1000 FROM order_release_timers WHERE order_id = '{id}'");
        let delay = context.db.query_number(&sql).await - now;
        assert!((window - SECOND..window + 2 * MINUTE).contains(&delay), "{id}: {delay} ms");
    }
}
