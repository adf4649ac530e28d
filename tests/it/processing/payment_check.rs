//! With a payment check configured, an expired order is released only after the endpoint responds `release`.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;

use crate::harness::{
    Database, Endpoint, Engine, Message, SECOND, TestContext, on_every_engine, wait_until, wait_until_equal,
};

const RELEASE: &str = r#"{"decision": "release"}"#;

async fn create_context_with_endpoint(engine: Engine) -> (TestContext, Endpoint) {
    let endpoint = Endpoint::start().await;
    let settings = format!("payment_check = {{ url = '{}/close', timeout = '2m' }}", endpoint.url);
    (TestContext::new(engine).await.with_config(&settings), endpoint)
}

on_every_engine!(
    payment_made_during_the_check_still_wins,
    wait_response_survives_a_worker_restart,
    paid_response_is_final_and_parks_an_order_that_stays_unpaid,
    nothing_is_released_or_parked_while_the_check_is_down,
);

#[tokio::test]
async fn request_is_signed_and_carries_the_events_fields() {
    let (context, mut endpoint) = create_context_with_endpoint(Engine::Postgres).await;
    let secret = BASE64_STANDARD.encode("a key of the shop's");
    let context =
        context.with_config(&format!("payment_check.secret = 'whsec_{secret}'\nevent.fields.state = 'status'"));
    let _worker = context.start_worker().await;
    let deadline = context.create_order("A1", 200).await;

    let request = endpoint.wait_for_request().await;
    assert!(context.db.now_ms().await >= deadline);
    assert_eq!((&*request.path, request.json()), ("/close", json!({"order_id": "A1", "state": "pending"})));
    let header = |name| request.headers[name].to_str().unwrap();
    let signed = format!("{}.{}.", header("webhook-id"), header("webhook-timestamp"));
    let signature = BASE64_STANDARD.decode(header("webhook-signature").strip_prefix("v1,").unwrap()).unwrap();
    let key = Hmac::<sha2::Sha256>::new_from_slice(b"a key of the shop's").unwrap();
    key.chain_update(signed).chain_update(&request.body).verify_slice(&signature).unwrap();
    assert!((header("webhook-timestamp").parse::<i64>().unwrap() * SECOND - deadline).abs() < 60 * SECOND);

    let responded_at = context.db.now_ms().await;
    request.respond(200, RELEASE);
    context.db.assert_released_after("A1", responded_at).await;
}

async fn payment_made_during_the_check_still_wins(engine: Engine) {
    let (context, mut endpoint) = create_context_with_endpoint(engine).await;
    let worker = context.start_worker().await;
    context.create_order("A1", 100).await;
    let request = endpoint.wait_for_request().await;
    // This would hang if the worker held the order's row lock during the request.
    context.db.execute_transaction(&Database::pay_order_sql("A1", ("A", 2))).await;
    request.respond(200, RELEASE);
    worker.wait_for_evaluations(1, &["settled"]).await;
    assert_eq!((context.db.get_status("A1").await.as_str(), context.db.get_stock("A").await), ("paid", (8, 0)));
}

async fn wait_response_survives_a_worker_restart(engine: Engine) {
    let (context, mut endpoint) = create_context_with_endpoint(engine).await;
    let first = context.start_worker().await;
    context.create_order("A1", 100).await;
    let request = endpoint.wait_for_request().await;
    let not_before = context.db.now_ms().await + 6 * SECOND;
    request.respond(200, r#"{"decision": "wait", "seconds": 6}"#);
    wait_until("the response to be stored", async || !context.get_log_details("A1", "answered").await.is_empty()).await;
    first.kill();

    let _second = context.start_worker().await;
    context.broker().publish(Message::direct("A1")).await;
    let request = endpoint.wait_for_request().await;
    assert!(context.db.now_ms().await >= not_before, "the request was repeated before the wait elapsed");
    request.respond(200, RELEASE);
    context.db.assert_released_after("A1", not_before).await;
}

async fn paid_response_is_final_and_parks_an_order_that_stays_unpaid(engine: Engine) {
    let (context, mut endpoint) = create_context_with_endpoint(engine).await;
    let context = context.with_config("release.park_after = '1s'");
    let worker = context.start_worker().await;
    context.create_order("A1", 100).await;
    endpoint.wait_for_request().await.respond(200, r#"{"decision": "paid"}"#);
    assert!(context.wait_for_parked(1).await[0]["reason"].as_str().unwrap().contains("says that it is paid"));

    let evaluation_count = worker.count_evaluations(&["direct"]).await;
    context.broker().publish(Message::direct("A1")).await;
    worker.wait_for_evaluations(evaluation_count + 1, &["direct"]).await;
    assert!(endpoint.is_idle());
    assert_eq!(context.db.get_status("A1").await, "pending");

    context.program.run("parked replay A1").await;
    endpoint.wait_for_request().await.respond(200, RELEASE);
    context.db.wait_for_cancellation("A1").await;
}

async fn nothing_is_released_or_parked_while_the_check_is_down(engine: Engine) {
    let (context, mut endpoint) = create_context_with_endpoint(engine).await;
    let context = context.with_config("release.park_after = '0s'\npayment_check.concurrency = 1");
    let worker = context.start_worker().await;
    for id in ["A1", "A2", "A3"] {
        context.create_order(id, 100).await;
    }
    for (status, body) in [(500, RELEASE), (200, "<html>"), (302, RELEASE), (200, r#"{"decision": "wait"}"#)] {
        endpoint.wait_for_request().await.respond(status, body);
    }
    let request = endpoint.wait_for_request().await;
    assert_eq!(worker.get_metric("payment_check_up", &[]).await, 0.0);
    assert_eq!((context.db.get_stock("A").await, worker.get_metric("parked", &[]).await), ((4, 6), 0.0));

    request.respond(200, RELEASE);
    for _ in 0..2 {
        endpoint.wait_for_request().await.respond(200, RELEASE);
    }
    wait_until_equal("the stock", async || context.db.get_stock("A").await, (10, 0)).await;
    assert_eq!(worker.get_metric("payment_check_up", &[]).await, 1.0);
}

#[tokio::test]
async fn concurrency_is_bounded_and_a_killed_workers_checks_are_taken_over() {
    let (context, mut endpoint) = create_context_with_endpoint(Engine::Postgres).await;
    let context = context.with_config("payment_check.concurrency = 2");
    let first = context.start_worker().await;
    for id in context.db.insert_orders(5, &[("A", 1)]).await {
        context.publish_order_created(&id, 100).await;
    }
    let _open = [endpoint.wait_for_request().await, endpoint.wait_for_request().await];
    wait_until_equal(
        "the number of timers awaiting the check",
        async || context.db.count_rows("order_release_timers WHERE state = 'asking'").await,
        5,
    )
    .await;
    assert!(endpoint.is_idle());

    first.kill();
    let _second = context.start_worker().await;
    for _ in 0..5 {
        endpoint.wait_for_request().await.respond(200, RELEASE);
    }
    context.db.wait_for_cancellations(5).await;
}

#[tokio::test]
async fn timed_out_request_is_retried_and_a_manual_cancel_is_not_checked() {
    let (context, mut endpoint) = create_context_with_endpoint(Engine::Postgres).await;
    let context = context.with_config("payment_check.timeout = '500ms'");
    let _worker = context.start_worker().await;
    context.create_order("A1", 100).await;
    let _unanswered = [endpoint.wait_for_request().await, endpoint.wait_for_request().await];
    assert_eq!(context.db.get_status("A1").await, "pending");
    assert_eq!(context.program.run_json("order cancel A1").await["outcome"], "cancelled");
}

#[tokio::test]
async fn failing_checks_do_not_starve_a_new_order() {
    let (context, mut endpoint) = create_context_with_endpoint(Engine::Postgres).await;
    let context = context.with_config("payment_check.concurrency = 1");
    let _worker = context.start_worker().await;
    for id in ["bad1", "bad2", "bad3"] {
        context.create_order(id, 100).await;
    }
    for _ in 0..3 {
        endpoint.wait_for_request().await.respond(500, "");
    }
    let in_flight = endpoint.wait_for_request().await;
    context.create_order("good", 100).await;
    wait_until_equal(
        "the number of timers awaiting the check",
        async || context.db.count_rows("order_release_timers WHERE state = 'asking'").await,
        4,
    )
    .await;
    in_flight.respond(500, "");

    assert_eq!(endpoint.wait_for_request().await.json()["order_id"], "good");
}

#[tokio::test]
async fn gauge_recovers_once_no_order_waits_for_the_check() {
    let (context, mut endpoint) = create_context_with_endpoint(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.create_order("A1", 0).await;
    let request = endpoint.wait_for_request().await;
    context.db.execute_transaction(&Database::pay_order_sql("A1", ("A", 2))).await;

    request.respond(500, "");

    wait_until("the failure", async || !worker.find_log_entries("the payment check is failing").is_empty()).await;
    wait_until_equal("the number of timers", async || context.db.count_rows("order_release_timers").await, 0).await;
    wait_until_equal("the gauge", async || worker.get_metric("payment_check_up", &[]).await, 1.0).await;
}
