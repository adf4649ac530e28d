//! Each release's event is published at least once, and publishing never blocks a release.

use chrono::DateTime;
use serde_json::json;

use crate::harness::*;

on_every_engine!(event_has_the_order_id_time_cause_and_items);

async fn wait_until_events_sent(context: &TestContext) {
    let unsent = async || context.program.run_json("status").await["unsent_events"].clone();
    wait_until_equal("the number of unsent events", unsent, 0).await;
}

async fn event_has_the_order_id_time_cause_and_items(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.subscribe_to_events().await;
    let _worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2), ("B", 1), ("A", 3)]).await;

    let deadline = context.publish_order_created("A1", 500).await;

    let mut event = context.wait_for_event().await;
    let at = DateTime::parse_from_rfc3339(event["released_at"].as_str().unwrap()).unwrap();
    assert!((deadline..=context.db.now_ms().await).contains(&at.timestamp_millis()));
    for pointer in ["/items", "/restored/stock"] {
        event.pointer_mut(pointer).unwrap().as_array_mut().unwrap().sort_by_key(|item| item["sku"].to_string());
    }
    let expected = json!({
        "event_id": event["event_id"],
        "order_id": "A1",
        "cause": "expired",
        "released_at": event["released_at"],
        "items": [{"sku": "A", "quantity": 5}, {"sku": "B", "quantity": 1}],
        "restored": {"stock": event["items"]},
    });
    assert_eq!(event, expected);
    wait_until_events_sent(&context).await;
}

#[tokio::test]
async fn cancellation_without_a_running_worker_is_published_later_with_its_cause() {
    let context = TestContext::new(Engine::Postgres).await;
    context.subscribe_to_events().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.program.run("order cancel A1").await;

    let _worker = context.start_worker().await;

    let event = context.wait_for_event().await;
    assert_eq!(event["order_id"], "A1");
    assert_eq!(event["cause"], "cancelled");
}

#[tokio::test]
async fn unroutable_event_counts_as_sent() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;

    context.create_order("A1", 0).await;

    context.db.wait_for_cancellation("A1").await;
    wait_until_events_sent(&context).await;
}

#[tokio::test]
async fn rejected_event_is_retried() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    let arguments = json!({"x-max-length": 1, "x-overflow": "reject-publish"});
    context.broker().declare_queue("full", arguments).await;
    context.broker().bind("full", EXCHANGE, "order.released").await;
    let filler = Message::with_body("filler").with_route("", "full");
    context.broker().publish(filler).await;

    for id in ["A1", "A2"] {
        context.create_order(id, 0).await;
        context.db.wait_for_cancellation(id).await;
    }

    assert_eq!(context.program.run_json("status").await["unsent_events"], 2);
    context.broker().subscribe(EXCHANGE, "order.released").await;
    let queue_path = "queues/{vhost}/full";
    context.broker().call_api(reqwest::Method::DELETE, queue_path, json!(null)).await;
    let mut orders = std::collections::HashSet::new();
    while orders.len() < 2 {
        orders.insert(context.wait_for_event().await["order_id"].to_string());
    }
    wait_until_events_sent(&context).await;
}

#[tokio::test]
async fn blocked_broker_delays_events_but_not_releases() {
    let server = Server::start_dedicated("rabbitmq").await;
    let broker = Broker::create_on(&server).await;
    let context = TestContext::from_parts(Database::create(Engine::Postgres).await, Some(broker));
    let context = context.with_builtin_tables().await;
    context.subscribe_to_events().await;
    let worker = context.start_worker().await;

    server.send_command("alarm on").await;
    for id in ["A1", "A2"] {
        context.db.insert_order(id, &[("A", 2)]).await;
        let deadline = context.db.set_deadline(id, 0).await;
        context.db.assert_released_after(id, deadline).await;
    }
    let unsent = async || worker.get_metric("unsent_events", &[]).await;
    wait_until_equal("the unsent events gauge", unsent, 2.0).await;

    server.send_command("alarm off").await;
    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    wait_until_events_sent(&context).await;
}
