//! `release.remind_before` sends `order.expiring` once for each deadline and offset, while the order is unpaid.

use std::collections::BTreeSet;

use order_release::{Config, Extension, Shop};
use serde_json::{Value, json};
use sqlx::Connection;

use super::webhook::add_endpoint;
use crate::harness::*;

on_every_engine!(each_row_deadline_and_offset_is_reminded_once_by_two_workers);

const ROUTING_KEY: &str = "order.expiring";
const TABLES: [&str; 3] = ["order_release_reminders", "order_release_remind_amqp", "order_release_remind_webhook"];

async fn create_context(engine: Engine, offsets: &str) -> (TestContext, Endpoint) {
    let context = TestContext::without_broker(engine).await;
    add_endpoint(context.with_config(&format!("release.remind_before = {offsets}"))).await
}

/// Inserts an order that expires in `window_ms`, and returns its deadline.
async fn insert_order(context: &TestContext, id: &str, window_ms: i64) -> i64 {
    context.db.insert_order(id, &[]).await;
    context.db.set_deadline(id, window_ms).await
}

fn parse_time(value: &Value) -> i64 {
    chrono::DateTime::parse_from_rfc3339(value.as_str().unwrap()).unwrap().timestamp_millis()
}

/// Accepts the next request, and returns its order id and its deadline.
async fn accept_reminder(endpoint: &mut Endpoint) -> (String, i64) {
    let request = endpoint.wait_for_request().await;
    let event = request.json();
    assert_eq!(request.headers["order-release-event"], ROUTING_KEY);
    assert_eq!(request.headers["webhook-id"], event["event_id"].as_str().unwrap());
    request.respond(200, "");
    (event["order_id"].as_str().unwrap().into(), parse_time(&event["expires_at"]))
}

/// Inserts an order whose reminder is due, and asserts that its reminder is the only one that is sent.
async fn assert_no_other_reminder(context: &TestContext, endpoint: &mut Endpoint, sentinel_id: &str) {
    let deadline = insert_order(context, sentinel_id, 5 * MINUTE).await;
    assert_eq!(accept_reminder(endpoint).await, (sentinel_id.into(), deadline));
    wait_for_empty_outbox(context).await;
    assert!(endpoint.is_idle());
}

async fn wait_for_empty_outbox(context: &TestContext) {
    wait_until_equal(TABLES[2], async || context.db.count_rows(TABLES[2]).await, 0).await;
}

async fn each_row_deadline_and_offset_is_reminded_once_by_two_workers(engine: Engine) {
    let (context, mut endpoint) = create_context(engine, "['10m', '1h', '20m']").await;
    let db = &context.db;
    let ids = db.insert_orders(20, &[]).await;
    db.execute(&format!("UPDATE orders SET expires_at = {}", engine.now_plus_sql(15 * MINUTE))).await;
    insert_order(&context, "later", 2 * HOUR).await;
    insert_order(&context, "paid", 5 * MINUTE).await;
    db.execute("UPDATE orders SET status = 'paid' WHERE id = 'paid'").await;
    let workers = tokio::join!(context.start_worker(), context.start_worker());

    let mut reminded_ids = BTreeSet::new();
    for _ in &ids {
        reminded_ids.insert(accept_reminder(&mut endpoint).await.0);
    }
    assert_eq!(reminded_ids, BTreeSet::from_iter(ids));
    // Both longer offsets were due, and the shorter one superseded the other.
    let offsets = db.query_lines("SELECT DISTINCT remind_before FROM order_release_reminders").await;
    assert_eq!(offsets, [(20 * MINUTE * 1000).to_string()]);
    let deadline = db.set_deadline("O1", 18 * MINUTE).await;
    assert_eq!(accept_reminder(&mut endpoint).await, ("O1".into(), deadline));
    wait_for_empty_outbox(&context).await;

    drop(workers);
    let _worker = context.start_worker().await;
    assert_no_other_reminder(&context, &mut endpoint, "sentinel").await;
    assert_eq!(db.count_rows("cancellations").await, 0);
}

#[tokio::test]
async fn reminder_for_an_existing_timer_is_published_with_the_event_fields() {
    let context = TestContext::new(Engine::Postgres).await.with_config(
        "event = { fields.state = 'status', body = 'id', required = true }\n\
         sweep.enabled = false\nrelease.grace = '1h'",
    );
    context.subscribe_to_events().await;
    context.broker().subscribe(EXCHANGE, "remind.me").await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[]).await;
    let earliest_deadline = context.db.get_order_time("A1", "created_at").await + 5 * MINUTE;
    context.publish_order_created("A1", 5 * MINUTE).await;
    let latest_deadline = context.wait_for_due_time("A1").await;
    worker.stop().await;
    let timer = context.db.query_value("SELECT * FROM order_release_timers").await;

    let context = context.with_config("release.remind_before = ['10m']\nevent.reminder_routing_key = 'remind.me'");
    let _worker = context.start_worker().await;

    let message = context.broker().wait_for_message("remind.me").await;
    let event: Value = serde_json::from_slice(&message.data).unwrap();
    let event_id = message.properties.message_id().as_ref().unwrap().as_str();
    let expires_at = &event["expires_at"];
    assert_eq!(event, json!({"event_id": event_id, "order_id": "A1", "expires_at": expires_at, "state": "pending"}));
    assert!((earliest_deadline..=latest_deadline).contains(&parse_time(expires_at)), "{event}");
    assert_eq!(context.try_get_event().await, None);
    let reminder = &context.program.run_json("order show A1").await["reminders"][0];
    assert_eq!((&reminder["event_id"], &reminder["remind_before_seconds"]), (&json!(event_id), &json!(600.0)));
    assert!(context.program.run("order show A1").await.stdout.contains("the 10m reminder for the deadline"));
    // Nothing that a 0.1.0 worker reads has been written.
    assert_eq!(context.db.query_value("SELECT * FROM order_release_timers").await, timer);
    assert_eq!(context.db.count_rows("order_release_log").await, 0);
    assert_eq!(context.db.query_value("SELECT is_called::int FROM order_release_outbox_id_seq").await, "0");
}

#[tokio::test]
async fn reminder_is_not_sent_before_its_time_and_each_offset_has_its_own() {
    let (context, mut endpoint) = create_context(Engine::Sqlite, "['1h', '59m 57s']").await;
    let _worker = context.start_worker().await;
    let deadline = insert_order(&context, "A1", HOUR + SECOND).await;

    let last_reminder = wait_for_value("the second reminder", async || {
        let order = context.program.run_json("order show A1").await;
        order["reminders"].as_array()?.iter().find(|reminder| reminder["remind_before_seconds"] == 3597.0).cloned()
    })
    .await;

    assert!(parse_time(&last_reminder["at"]) >= deadline - 3597 * SECOND);
    assert_eq!(context.db.count_rows("order_release_reminders WHERE at < expires_at - remind_before").await, 0);
    assert_eq!(accept_reminder(&mut endpoint).await, ("A1".into(), deadline));
}

#[tokio::test]
async fn reminder_follows_an_extension_that_is_only_in_the_log() {
    let (context, mut endpoint) = create_context(Engine::Mysql, "['10m']").await;
    let _worker = context.start_worker().await;
    assert_no_other_reminder(&context, &mut endpoint, "A1").await;

    let mut connection = sqlx::MySqlConnection::connect(&context.db.url).await.unwrap();
    let shop = Shop::open(&mut connection, &Config::from_toml(&context.program.to_toml()).unwrap()).await.unwrap();
    let mut transaction = connection.begin().await.unwrap();
    let extension = shop.extend(&mut transaction, "A1", std::time::Duration::from_mins(8)).await.unwrap();
    transaction.commit().await.unwrap();

    let Extension::Extended { until } = extension else { panic!("{extension:?}") };
    assert_eq!(context.db.count_rows("order_release_timers").await, 0);
    assert_eq!(accept_reminder(&mut endpoint).await, ("A1".into(), until.timestamp_millis()));
}

#[tokio::test]
async fn reminder_that_became_false_in_the_outbox_is_discarded() {
    let (context, mut endpoint) = create_context(Engine::Postgres, "['10m']").await;
    let (db, program) = (&context.db, &context.program);
    for id in ["paid", "extended", "expired", "unchanged"] {
        insert_order(&context, id, 5 * MINUTE).await;
    }
    let worker = program.with_config("event.url = 'http://127.0.0.1:0/'").start_worker().await;
    let failed_rows = "order_release_remind_webhook WHERE size = 4 AND last_error IS NOT NULL";
    wait_until(failed_rows, async || db.count_rows(failed_rows).await == 1).await;
    worker.stop().await;
    let order = program.run_json("order show paid").await;
    assert_eq!(order["pending_deliveries"][0]["destination"], "webhook_reminders");
    assert_eq!(program.run_json("status").await["destinations"]["webhook_reminders"]["pending"], 4);

    db.execute("UPDATE orders SET status = 'paid' WHERE id = 'paid'").await;
    program.run("order extend extended --for 1h").await;
    // The pause keeps the order unpaid after its deadline.
    program.run("pause").await;
    db.execute(
        "UPDATE orders SET expires_at = '2020-01-01T00:00:00Z' WHERE id = 'expired';
         UPDATE order_release_remind_webhook SET events = regexp_replace(
             events, '(\"expired\",\"expires_at\":\")[^\"]+', '\\12020-01-01T00:00:00.000Z')",
    )
    .await;
    assert_eq!(db.count_rows("order_release_remind_webhook WHERE events LIKE '%\"2020-01-01T%'").await, 1);
    let _worker = context.start_worker().await;

    assert_eq!(accept_reminder(&mut endpoint).await.0, "unchanged");
    wait_for_empty_outbox(&context).await;
    assert!(endpoint.is_idle());
}

#[tokio::test]
async fn reminder_waits_for_the_end_of_a_pause_or_a_hold_and_is_skipped_after_the_deadline() {
    let (context, mut endpoint) = create_context(Engine::Postgres, "['10m']").await;
    let context = context.with_config(
        r#"orders = { table = "orders", id = "id", unpaid = "status = 'pending'", cancel = "status = 'cancelled'", deadline = "expires_at", hold = "is_held" }"#,
    );
    let db = &context.db;
    db.execute("ALTER TABLE orders ADD is_held boolean").await;
    context.program.run("pause").await;
    let deadline = insert_order(&context, "held", 5 * MINUTE).await;
    insert_order(&context, "paused", 5 * MINUTE).await;
    insert_order(&context, "expired", 0).await;
    db.execute("UPDATE orders SET is_held = id <> 'paused'").await;
    let _worker = context.start_worker().await;
    wait_until("the sweep", async || db.count_rows("order_release_timers").await > 0).await;

    let resumed_at = db.now_ms().await;
    context.program.run("resume").await;
    assert_eq!(accept_reminder(&mut endpoint).await.0, "paused");
    assert!(db.query_number("SELECT at / 1000 FROM order_release_reminders").await >= resumed_at);

    db.execute("UPDATE orders SET is_held = false").await;
    assert_eq!(accept_reminder(&mut endpoint).await, ("held".into(), deadline));
    assert_eq!(db.count_rows("order_release_reminders WHERE order_id = 'expired'").await, 0);
}

#[tokio::test]
async fn reminder_that_a_wildcard_binding_returns_is_parked_and_moves_no_deadline() {
    let context = TestContext::new(Engine::Sqlite).await.with_config("release.remind_before = ['10m']");
    let _worker = context.start_worker().await;
    context.broker().bind(RELEASE_QUEUE, EXCHANGE, "*.expiring").await;

    context.create_order("A1", 5 * MINUTE).await;
    let deadline = context.wait_for_due_time("A1").await;

    let parked = context.wait_for_parked(1).await;
    assert!(parked[0]["reason"].as_str().unwrap().contains("event.reminder_routing_key"), "{parked:?}");
    assert_eq!(context.wait_for_due_time("A1").await, deadline);
}

#[tokio::test]
async fn no_reminder_table_is_accessed_while_reminders_are_off() {
    let (context, _endpoint) = create_context(Engine::Sqlite, "[]").await;
    for table in TABLES {
        context.db.execute(&format!("DROP TABLE {table}")).await;
    }
    let worker = context.start_worker().await;

    let deadline = insert_order(&context, "A1", 0).await;

    context.db.assert_released_after("A1", deadline).await;
    context.program.run("order show A1").await;
    assert!(!worker.read_output().contains("remind"));
}

#[tokio::test]
async fn reminders_are_deleted_after_the_log_retention() {
    let (context, _endpoint) = create_context(Engine::Mysql, "['10m']").await;
    let now = context.db.now_ms().await * 1000;
    let rows = format!("('old', 1, 1, 0, 'a'), ('recent', {now}, 1, 0, 'b')");
    context.db.execute(&format!("INSERT INTO order_release_reminders VALUES {rows}")).await;

    let _worker = context.start_worker().await;

    let list_ids = async || context.db.query_lines("SELECT order_id FROM order_release_reminders").await;
    wait_until_equal("the reminders", list_ids, ["recent"]).await;
}

#[tokio::test]
async fn reminder_waits_until_the_watch_queues_backlog_is_stored() {
    let (context, mut endpoint) = add_endpoint(TestContext::new(Engine::Postgres).await).await;
    let worker = context.start_worker().await;
    context.create_order("A1", 5 * MINUTE).await;
    context.wait_for_due_time("A1").await;
    worker.stop().await;
    let backlog = (0..1500).map(|number| Message::created(&format!("other{number}")).with_ttl(HOUR));
    context.broker().publish_all(backlog).await;
    let postponed_until = context.publish_order_created("A1", HOUR).await;

    let context = context.with_config("release.remind_before = ['10m']");
    let _worker = context.start_worker().await;

    assert_no_other_reminder(&context, &mut endpoint, "sentinel").await;
    assert!(context.wait_for_due_time("A1").await >= postponed_until);
    assert_eq!(context.db.count_rows("order_release_reminders WHERE order_id = 'A1'").await, 0);
}

#[tokio::test]
async fn orders_are_released_without_privileges_on_the_reminder_tables() {
    let (context, _endpoint) = create_context(Engine::Postgres, "['10m']").await;
    let (user, url) = context.db.create_account().await;
    context.db.execute(&format!("REVOKE ALL ON {} FROM {user}", TABLES.join(", "))).await;
    insert_order(&context, "reminded", 5 * MINUTE).await;
    let deadline = insert_order(&context, "A1", SECOND).await;

    let worker = context.program.with_env("DATABASE_URL", &url).spawn();

    context.db.assert_released_after("A1", deadline).await;
    wait_until("the warning", async || worker.read_output().contains(TABLES[2])).await;
}
