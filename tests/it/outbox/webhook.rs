//! `event.url` receives each event at least once, and a failure delays only the event that failed.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use order_release::{Cancellation, Config, Shop};
use serde_json::json;

use crate::harness::*;

on_every_engine!(
    event_is_posted_and_signed_without_a_broker,
    rejected_event_neither_delays_nor_duplicates_other_events,
    claim_is_renewed_during_a_slow_request,
    two_workers_share_a_backlog_without_duplicates,
);
on_servers!(webhook_table_needs_privileges_only_if_event_url_is_set);

pub const TABLE: &str = "order_release_outbox_webhook";
const SIGNING_KEY: &[u8] = b"a key of the shop's";

/// Adds `event.url`. Requests time out only after the test does.
pub async fn add_endpoint(context: TestContext) -> (TestContext, Endpoint) {
    let endpoint = Endpoint::start().await;
    (context.with_config(&format!("event = {{ url = '{}/events', timeout = '2m' }}", endpoint.url)), endpoint)
}

pub async fn cancel_new_order(context: &TestContext, id: &str) {
    context.db.insert_order(id, &[("A", 2)]).await;
    context.program.run(&format!("order cancel {id}")).await;
}

/// Releases orders `O1` to `O{order_count}`, and merges their events into one row, as a batch stores them.
async fn release_batch(context: &TestContext, order_count: usize) {
    let db = &context.db;
    db.insert_orders(order_count, &[("A", 1)]).await;
    db.execute(&format!("UPDATE orders SET expires_at = {}", db.engine.now_plus_sql(-SECOND))).await;
    context.program.run("sweep --all").await;
    let rows = db.query_lines(&format!("SELECT events FROM {TABLE}")).await;
    let events = rows.iter().map(|row| &row[1..row.len() - 1]).collect::<Vec<_>>().join(",");
    let first_id = db.query_number(&format!("SELECT MIN(id) FROM {TABLE}")).await;
    db.execute(&format!("DELETE FROM {TABLE} WHERE id > {first_id}")).await;
    db.execute(&format!("UPDATE {TABLE} SET size = {order_count}, events = '[{events}]'")).await;
}

pub async fn wait_for_empty_outbox(context: &TestContext) {
    wait_until_equal("the outbox row count", async || context.db.count_rows(TABLE).await, 0).await;
}

async fn wait_for_error(context: &TestContext) -> String {
    let sql = format!("SELECT last_error FROM {TABLE} WHERE last_error IS NOT NULL");
    wait_for_value("a failed attempt", async || context.db.query_lines(&sql).await.pop()).await
}

async fn event_is_posted_and_signed_without_a_broker(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(engine).await).await;
    let context = context.with_config(&format!("event.secret = 'whsec_{}'", BASE64_STANDARD.encode(SIGNING_KEY)));
    context.db.insert_order("A1", &[("A", 2)]).await;
    let deadline = context.db.set_deadline("A1", 0).await;

    let _worker = context.start_worker().await;

    let request = endpoint.wait_for_request().await;
    let (event, get_header) = (request.json(), |name| request.headers[name].to_str().unwrap());
    assert_eq!((&*request.path, &event["order_id"]), ("/events", &json!("A1")));
    assert_eq!(event["restored"], json!({"stock": [{"sku": "A", "quantity": 2}]}));
    assert_eq!(event["event_id"], get_header("webhook-id"));
    assert_eq!(["order-release-event", "content-type"].map(get_header), ["order.released", "application/json"]);
    assert!((get_header("webhook-timestamp").parse::<i64>().unwrap() * SECOND - deadline).abs() < MINUTE);
    let prefix = format!("{}.{}.", get_header("webhook-id"), get_header("webhook-timestamp"));
    let signature = BASE64_STANDARD.decode(get_header("webhook-signature").strip_prefix("v1,").unwrap()).unwrap();
    let key = Hmac::<sha2::Sha256>::new_from_slice(SIGNING_KEY).unwrap();
    key.chain_update(prefix).chain_update(&request.body).verify_slice(&signature).unwrap();
    request.respond(204, "");
    wait_for_empty_outbox(&context).await;
    assert_eq!(context.db.count_rows("order_release_outbox").await, 0);
}

async fn rejected_event_neither_delays_nor_duplicates_other_events(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(engine).await).await;
    release_batch(&context, 5).await;

    let _worker = context.start_worker().await;

    let (mut accepted_ids, mut rejected_bodies) = (BTreeSet::new(), Vec::new());
    while rejected_bodies.len() < 2 {
        let request = endpoint.wait_for_request().await;
        if request.json()["order_id"] == "O2" {
            rejected_bodies.push(request.body.clone());
            request.respond(422, "");
        } else {
            assert!(accepted_ids.insert(request.json()["order_id"].to_string()), "an accepted event was sent again");
            request.respond(200, "");
        }
    }
    assert_eq!((accepted_ids.len(), &rejected_bodies[0]), (4, &rejected_bodies[1]));
    assert_eq!(context.db.query_lines(&format!("SELECT size FROM {TABLE}")).await, ["1"]);
    assert!(wait_for_error(&context).await.contains("422"));
}

async fn claim_is_renewed_during_a_slow_request(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(engine).await).await;
    let _workers = tokio::join!(context.start_worker(), context.start_worker());
    cancel_new_order(&context, "slow").await;
    let slow_request = endpoint.wait_for_request().await;

    let claimed_until = context.db.query_number(&format!("SELECT claimed_until FROM {TABLE}")).await;
    context.db.wait_until_time(claimed_until / 1000).await;
    cancel_new_order(&context, "later").await;

    let later_request = endpoint.wait_for_request().await;
    assert_eq!(later_request.json()["order_id"], "later");
    later_request.respond(200, "");
    wait_until_equal("the outbox row count", async || context.db.count_rows(TABLE).await, 1).await;
    slow_request.respond(200, "");
    wait_for_empty_outbox(&context).await;
    assert!(endpoint.is_idle());
}

async fn two_workers_share_a_backlog_without_duplicates(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(engine).await).await;
    let context = context.with_config("event.concurrency = 4");
    let _workers = tokio::join!(context.start_worker(), context.start_worker());
    let build_row = |number| format!(r#"(1, 1, '[{{"id": "e{number}", "body": {{}}}}]')"#);
    let rows = (0..300).map(build_row).collect::<Vec<_>>().join(", ");

    context.db.execute(&format!("INSERT INTO {TABLE} (at, size, events) VALUES {rows}")).await;

    let mut event_ids = BTreeSet::new();
    while event_ids.len() < 300 {
        let request = endpoint.wait_for_request().await;
        assert!(event_ids.insert(request.headers["webhook-id"].clone()), "an event was sent twice");
        request.respond(200, "");
    }
    wait_for_empty_outbox(&context).await;
    assert!(endpoint.is_idle());
}

#[tokio::test]
async fn requests_are_bounded_and_a_slow_one_does_not_block_other_events() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event.concurrency = 2");
    release_batch(&context, 20).await;

    let _worker = context.start_worker().await;

    let slow_request = endpoint.wait_for_request().await;
    for _ in 1..20 {
        let request = endpoint.wait_for_request().await;
        assert_eq!(context.db.count_rows(TABLE).await, 1);
        assert!(endpoint.is_idle(), "a third request is open");
        request.respond(200, "");
    }
    slow_request.respond(200, "");
    wait_for_empty_outbox(&context).await;
}

#[tokio::test]
async fn retries_that_hang_leave_capacity_for_new_events() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event.concurrency = 2");
    release_batch(&context, 12).await;
    context.db.execute(&format!("UPDATE {TABLE} SET attempt_count = 1, claimed_until = 1")).await;
    let copy_row = "(at, size, events, attempt_count, claimed_until) SELECT at, size, events, 1, 1";
    context.db.execute(&format!("INSERT INTO {TABLE} {copy_row} FROM {TABLE}")).await;
    let _worker = context.start_worker().await;
    let _retried_request = endpoint.wait_for_request().await;

    cancel_new_order(&context, "new").await;

    assert_eq!(endpoint.wait_for_request().await.json()["order_id"], "new");
}

#[tokio::test]
async fn event_of_a_killed_worker_is_sent_again_with_the_same_id() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    cancel_new_order(&context, "A1").await;
    let first_worker = context.start_worker().await;
    let first_request = endpoint.wait_for_request().await;

    first_worker.kill();
    let _second_worker = context.start_worker().await;

    let second_request = endpoint.wait_for_request().await;
    assert_eq!(second_request.headers["webhook-id"], first_request.headers["webhook-id"]);
}

#[tokio::test]
async fn worker_that_lost_its_claim_does_not_overwrite_the_row() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Postgres).await).await;
    cancel_new_order(&context, "A1").await;
    let worker = context.start_worker().await;
    let request = endpoint.wait_for_request().await;
    let other_claim = (context.db.now_ms().await + HOUR) * 1000;
    context.db.execute(&format!("UPDATE {TABLE} SET claimed_until = {other_claim}")).await;

    request.respond(500, "");

    wait_until("the attempt's warning", async || !worker.find_log_entries("rejected entries").is_empty()).await;
    let row = context.db.query_value(&format!("SELECT claimed_until, last_error FROM {TABLE}")).await;
    assert_eq!(row, format!("{other_claim} NULL"));
}

#[tokio::test]
async fn timeout_and_redirect_are_retried_within_30_seconds() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event.timeout = '1s'");
    cancel_new_order(&context, "A1").await;
    context.db.execute(&format!("UPDATE {TABLE} SET attempt_count = 1000")).await;
    let _worker = context.start_worker().await;

    let _unanswered_request = endpoint.wait_for_request().await;

    assert!(wait_for_error(&context).await.contains("timed out"));
    let retry_time = context.db.query_number(&format!("SELECT claimed_until FROM {TABLE}")).await / 1000;
    assert!((20 * SECOND..=31 * SECOND).contains(&(retry_time - context.db.now_ms().await)));
    context.db.execute(&format!("UPDATE {TABLE} SET claimed_until = 1, last_error = NULL")).await;
    endpoint.wait_for_request().await.respond(307, "");
    assert!(wait_for_error(&context).await.contains("307"));
}

#[tokio::test]
async fn broker_and_webhook_get_the_same_event_and_do_not_wait_for_each_other() {
    let (context, mut endpoint) = add_endpoint(TestContext::new(Engine::Postgres).await).await;
    let context = context.with_config("event.required = true");
    let _worker = context.start_worker().await;

    context.create_order("A1", 0).await;

    // No queue is bound yet, and the request is never answered.
    let request = endpoint.wait_for_request().await;
    context.subscribe_to_events().await;
    assert_eq!(context.wait_for_event().await, request.json());
}

#[tokio::test]
async fn library_cancellation_is_posted_by_a_worker() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Postgres).await).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let pool = sqlx::PgPool::connect(&context.db.url).await.unwrap();
    let config = Config::from_toml(&context.program.to_toml()).unwrap();
    let shop = Shop::open(&mut pool.acquire().await.unwrap(), &config).await.unwrap();
    let mut transaction = pool.begin().await.unwrap();

    assert_eq!(shop.cancel(&mut transaction, "A1").await.unwrap(), Cancellation::Cancelled);
    transaction.commit().await.unwrap();

    let _worker = context.start_worker().await;
    assert_eq!(endpoint.wait_for_request().await.json()["cause"], "cancelled");
}

async fn webhook_table_needs_privileges_only_if_event_url_is_set(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let (user, url) = context.db.create_account().await;
    for table in [TABLE, "order_release_outbox_redis"] {
        context.db.execute(&format!("REVOKE SELECT, INSERT, UPDATE, DELETE ON {table} FROM {user}")).await;
    }
    let program = context.program.with_env("DATABASE_URL", &url);
    context.db.insert_order("A1", &[("A", 2)]).await;
    let deadline = context.db.set_deadline("A1", 0).await;

    let worker = program.start_worker().await;

    context.db.assert_released_after("A1", deadline).await;
    assert_eq!(program.run_json("status").await["stopped_reason"], json!(null));
    program.run("order show A1").await;
    worker.stop().await;
    let program = program.with_config("event.url = 'http://127.0.0.1:0'");
    program.spawn().wait_until_stopped(TABLE).await;
    assert!(program.try_run("doctor").await.stdout.contains(&format!("DELETE ON {TABLE} TO")));
}

#[tokio::test]
async fn invalid_settings_are_refused_at_start() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    for (settings, expected_error) in [
        ("url = 'ftp://user:hunter2@127.0.0.1'", "event.url: expected an http"),
        ("url = 'http://127.0.0.1:0', secret = 'hunter2!'", "event.secret: expected"),
        ("url = 'http://127.0.0.1:0', routing_key = \"a\\nb\"", "event.routing_key: \"a\\nb\""),
        ("secret = 'hunter2'", "event.secret: is set, but event.url is not"),
        ("timeout = '0s'", "event.timeout"),
        ("concurrency = 0", "event.concurrency"),
        ("body = 'no_such_column'", "event.body"),
    ] {
        let output = context.program.with_config(&format!("event = {{ {settings} }}")).try_run("run").await;
        output.assert_failed(2, expected_error);
        assert!(!output.stderr.contains("hunter2"), "{output:?}");
    }
}

#[tokio::test]
async fn timeouts_are_reported_before_a_large_row_has_been_attempted_in_full() {
    const ORDER_COUNT: usize = 60;
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event = { concurrency = 2, timeout = '1s' }");
    release_batch(&context, ORDER_COUNT).await;

    let _worker = context.start_worker().await;

    wait_for_error(&context).await;
    let mut request_count = 0;
    while !endpoint.is_idle() {
        endpoint.wait_for_request().await;
        request_count += 1;
    }
    assert!(request_count < ORDER_COUNT, "the first error was stored after {request_count} requests");
    let mut accepted_ids = BTreeSet::new();
    while accepted_ids.len() < ORDER_COUNT {
        let request = endpoint.wait_for_request().await;
        accepted_ids.insert(request.json()["order_id"].to_string());
        request.respond(200, "");
    }
}

#[tokio::test]
async fn slow_new_events_do_not_block_a_retry() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event.concurrency = 4");
    let _worker = context.start_worker().await;
    let mut slow_requests = Vec::new();
    for id in ["slow-1", "slow-2"] {
        cancel_new_order(&context, id).await;
        slow_requests.push(endpoint.wait_for_request().await);
    }

    cancel_new_order(&context, "rejected").await;
    endpoint.wait_for_request().await.respond(503, "");

    assert_eq!(endpoint.wait_for_request().await.json()["order_id"], "rejected");
}
