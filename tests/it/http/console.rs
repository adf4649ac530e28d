//! The console and its API report the same data and perform the same actions as the CLI.

mod access;
pub mod client;

use serde_json::json;

use crate::harness::*;
use client::{ConsoleClient, TOKEN_CONFIG, encode_form};

on_every_engine!(
    overview_aggregates_all_workers,
    ids_with_special_characters_are_found_and_escaped,
    parked_entries_are_listed_replayed_and_dropped,
    pause_blocks_releases_until_resume_and_both_are_logged,
);

#[tokio::test]
async fn scheduled_orders_and_their_reminders_are_shown() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(TOKEN_CONFIG);
    let context = context.with_config("release.remind_before = ['10m']\nevent.url = 'http://127.0.0.1:0/'");
    for (id, window) in [("A<b>", HOUR), ("B1", 5 * MINUTE)] {
        context.db.insert_order(id, &[]).await;
        context.db.set_deadline(id, window).await;
    }
    let worker = context.start_worker().await;
    let (browser, api) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    wait_until("a reminder", async || context.db.count_rows("order_release_reminders").await == 1).await;

    let page = browser.get("/scheduled").await;
    page.assert_contains(200, r#"href="/order?id=A%3Cb%3E">A&#60;b&#62;</a>"#);
    page.assert_contains(200, r#"href="/order?id=B1""#);
    browser.get("/scheduled?state=parked").await.assert_contains(200, "No order matches");
    browser.get("/scheduled?state=soon").await.assert_contains(400, "is not one of waiting");
    browser.get("/order?id=B1").await.assert_contains(200, "Queued the 10m reminder");
    let orders = api.get("/api/orders?state=waiting&limit=1").await.json();
    assert_eq!(orders, context.program.run_json("order list --limit 1").await);
    assert_eq!(orders[0]["order_id"], "B1");
}

async fn overview_aggregates_all_workers(engine: Engine) {
    let context = TestContext::new(engine).await.with_config(TOKEN_CONFIG);
    let first = context.start_worker().await;
    for (id, ttl) in [("A1", 0), ("A2", 0), ("soon", 10 * MINUTE), ("later", 5 * HOUR)] {
        context.create_order(id, ttl).await;
    }
    context.db.wait_for_cancellations(2).await;
    context.wait_for_due_time("later").await;
    first.stop().await;
    // The daily re-evaluation of an order without a deadline does not count as an upcoming deadline.
    context.db.insert_order("endless", &[]).await;
    let next_evaluation_at = (context.db.now_ms().await + 6 * HOUR) * 1000;
    let columns = "order_id, state, lane, next_look_at, tries, version";
    let timer = format!(
        "INSERT INTO order_release_timers ({columns}) VALUES ('endless', 'unannounced', 0, {next_evaluation_at}, 0, 1)"
    );
    context.db.execute(&timer).await;
    let earlier = context.db.now_ms().await / MINUTE - 180;
    let tallies = format!("({earlier}, 1000, 5000, 9000), ({}, 7, 7, 1)", earlier - 24 * 60);
    context.db.execute(&format!("INSERT INTO order_release_tallies VALUES {tallies}")).await;

    let second = context.start_worker().await;
    let browser = ConsoleClient::log_in(&second).await;
    let read_counts = async |path| {
        let page = browser.get(path).await;
        ["waiting", "overdue", "parked", "released", "due"].map(|id| page.get_element_text(id).to_owned())
    };
    wait_until_equal("the last hour", async || read_counts("/").await, ["3", "0", "0", "2", "1"]).await;
    assert_eq!(read_counts("/?range=day").await, ["3", "0", "0", "1,002", "2"]);
    let day = browser.get("/?range=day").await;
    for expected_text in
        [": 1,000 released</title>", ": 5 ms on average, 9 s at worst</title>", "href=\"/order?id=A1\""]
    {
        day.assert_contains(200, expected_text);
    }
    let order = browser.get("/order?id=A1").await;
    for expected_text in ["It was released.", "after its deadline", "Restored to stock", "<td>A</td><td>2</td>"] {
        order.assert_contains(200, expected_text);
    }
    let api_client = ConsoleClient::with_bearer_token(&second).await;
    assert_eq!(api_client.get("/api/status").await.json()["waiting"], 3);
    assert_eq!(api_client.get("/api/order?id=A1").await.json(), context.program.run_json("order show A1").await);
}

async fn ids_with_special_characters_are_found_and_escaped(engine: Engine) {
    let context = TestContext::without_broker(engine).await.with_config(TOKEN_CONFIG);
    let worker = context.start_worker().await;
    let (browser, api_client) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    for id in ["a/b", "..", "../parked", "it's \"x\"", " a b", "50%+&token=#?", "订单", "\"><xmp>", "a\u{202e}b"] {
        let quoted = id.replace('\'', "''");
        context.db.insert_order(&quoted, &[]).await;
        context.db.set_deadline(&quoted, -SECOND).await;
        context.db.wait_for_cancellation(&quoted).await;
        let link = format!("/order?{}", encode_form(&[("id", id)]));
        assert_eq!(api_client.get(&format!("/api{link}")).await.json()["order_id"], id);
        let (page, list) = (browser.get(&link).await, browser.get("/order").await);
        page.assert_contains(200, "It was released.");
        list.assert_contains(200, &format!("href=\"{link}\""));
        assert!(!(page.text + &list.text).contains("<xmp") && !list.text.contains('\u{202e}'), "{id}");
    }
    browser.get("/order?id=%3Cxmp%3E").await.assert_contains(404, "&#60;xmp&#62;");
    assert_eq!(browser.get("/order?id=+a%2Fb%09").await.expect_redirect(), "/order?id=a%2Fb");
    browser.get("/order?id=a%00").await.assert_contains(400, "control character");
    api_client.get("/api/order?id=nobody").await.assert_contains(404, "No order has this id");
    api_client.get("/api/order").await.assert_contains(400, "{\"error\":");
}

async fn parked_entries_are_listed_replayed_and_dropped(engine: Engine) {
    let context = TestContext::new(engine).await.with_config(TOKEN_CONFIG).with_config("release.park_after = '1s'");
    let first_worker = context.start_worker().await;
    let unknown_orders = ["one", "two", "three", "<xmp>/.."].map(|id| Message::created(id).with_ttl(0));
    context.broker().publish_all(unknown_orders).await;
    context.broker().publish(Message::with_body(b"{\"<xmp>\xff\x1b").with_ttl(0)).await;
    let parked = context.wait_for_parked(5).await;
    let unreadable = parked.iter().find(|entry| entry["kind"] == "unreadable").unwrap()["id"].as_str().unwrap();
    first_worker.stop().await;

    // This worker has a long `park_after`, so replayed entries are not parked again during the test.
    let worker = context.program.with_config("release.park_after = '1h'").start_worker().await;
    let (browser, api_client) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    assert_eq!(api_client.get("/api/parked").await.json(), context.program.run_json("parked list").await);
    assert_eq!(api_client.get("/api/parked?limit=2").await.json().as_array().unwrap().len(), 2);
    let page = browser.get("/parked").await;
    page.assert_contains(200, r"&#60;xmp&#62;\xff\u{1b}");
    assert!(!page.text.contains("<xmp"));

    let replayed = browser.submit_form("/parked", &[("action", "replay"), ("id", "one")]).await;
    browser.get(replayed.expect_redirect()).await.assert_contains(200, "Replayed 1.");
    browser
        .submit_form("/parked", &[("action", "replay"), ("id", unreadable)])
        .await
        .assert_contains(409, "still unreadable");
    let dropped = browser.submit_form("/parked", &[("action", "drop"), ("id", unreadable), ("id", "<xmp>/..")]).await;
    browser.get(dropped.expect_redirect()).await.assert_contains(200, "Dropped 2.");
    api_client.post_json("/api/parked/replay", json!({ "ids": ["two"] })).await.assert_contains(200, "\"done\":1");
    let partial_result = api_client.post_json("/api/parked/drop", json!({ "ids": ["three", "two"] })).await;
    partial_result.assert_contains(409, r#"{"done":1,"refused":[["two","#);
    api_client.post_json("/api/parked/drop", json!({ "ids": ["\0"] })).await.assert_contains(400, "control character");

    browser.get("/parked").await.assert_contains(200, "Nothing is parked.");
    let timers = context.db.query_lines("SELECT order_id FROM order_release_timers ORDER BY order_id").await;
    assert_eq!(timers, ["one", "two"]);
    assert_eq!(context.get_log_details("one", "replayed").await, [json!({ "by": "console" })]);
    assert_eq!(context.get_log_details("three", "dropped").await, [json!({ "by": "api" })]);
    let actions = browser.get("/pause").await;
    actions.assert_contains(200, "three, through the API");
    assert!(!actions.text.contains("<xmp"));
}

async fn pause_blocks_releases_until_resume_and_both_are_logged(engine: Engine) {
    let context = TestContext::new(engine).await.with_config(TOKEN_CONFIG);
    let worker = context.start_worker().await;
    let (browser, api_client) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    browser.submit_form("/pause", &[("action", "pause"), ("for", "soon")]).await.assert_contains(400, "not a duration");
    api_client.post_json("/api/pause", json!({ "four": "1h" })).await.assert_contains(400, "unknown field");
    assert_eq!(context.program.run_json("status").await["paused"], false);

    browser.submit_form("/pause", &[("action", "pause"), ("for", "")]).await.expect_redirect();
    context.create_order("A1", 0).await;
    wait_until("an overdue order", async || browser.get("/").await.get_element_text("overdue") == "1").await;
    browser.get("/parked").await.assert_contains(200, "Releasing is paused");
    assert_eq!(context.db.get_status("A1").await, "pending");
    browser.submit_form("/pause", &[("action", "resume"), ("grace", "0s")]).await.expect_redirect();
    context.db.wait_for_cancellation("A1").await;

    let paused = api_client.post_json("/api/pause", json!({ "for": "1h" })).await.json();
    assert!(paused["resumes_at"].is_string());
    assert_eq!(context.program.run_json("status").await["resumes_at"], paused["resumes_at"]);
    assert!(api_client.post("/api/resume", &[]).await.json()["grace_until"].is_string());
    let page = browser.get("/pause").await;
    page.assert_contains(200, "Releasing is running");
    assert_eq!(["in the console", "through the API"].map(|by| page.text.matches(by).count()), [2, 2]);
}

#[tokio::test]
async fn database_outage_returns_503() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    let proxy = Proxy::start(&context.db.url).await;
    proxy.disconnect();
    let worker = Program::new(&proxy.url, None).with_config(TOKEN_CONFIG).spawn();
    let (browser, api_client) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    let assert_down_then_recovers = async || {
        let (page, status) = tokio::join!(browser.get("/"), api_client.get("/api/status"));
        page.assert_contains(503, "The database does not answer");
        status.assert_contains(503, "{\"error\":");
        proxy.clear_faults();
        wait_until("the overview", async || browser.get("/").await.status == 200).await;
    };
    assert_down_then_recovers().await;
    for fault in [Proxy::disconnect, Proxy::blackhole] {
        fault(&proxy);
        assert_down_then_recovers().await;
    }
}

#[tokio::test]
async fn overview_and_timeline_show_a_failing_destination() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(TOKEN_CONFIG);
    let context = context.with_config("event.url = 'http://127.0.0.1:0'");
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.program.run("order cancel A1").await;
    let retry_time = (context.db.now_ms().await + HOUR) * 1000;
    let failure = format!("claimed_until = {retry_time}, last_error = '<b>refused'");
    context.db.execute(&format!("UPDATE order_release_outbox_webhook SET {failure}")).await;
    let worker = context.start_worker().await;
    let browser = ConsoleClient::log_in(&worker).await;

    let (overview, timeline) = (browser.get("/").await, browser.get("/order?id=A1").await);

    assert_eq!(overview.get_element_text("pending"), "1");
    assert!(overview.get_element_text("webhook").starts_with("webhook: 1, the oldest for"));
    overview.assert_contains(200, "Delivery to webhook is failing:</strong> &#60;b&#62;refused");
    timeline.assert_contains(200, "Delivery to webhook is pending: &#60;b&#62;refused");
}

#[tokio::test]
async fn a_parked_redis_entry_is_listed_and_replayed() {
    let (context, redis) = tokio::join!(TestContext::without_broker(Engine::Sqlite), Redis::start("redis"));
    let context = context.with_config(TOKEN_CONFIG).with_config(
        "[redis.actions.seats]
         command = 'HINCRBY'
         rows = \"SELECT order_id, '<b>seats' AS redis_key, sku AS field, quantity FROM order_items\"",
    );
    redis.execute("HSET <b>seats A text").await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.program.run("order cancel A1").await;
    let worker = redis.configure_program(&context.program).start_worker().await;
    let entries = context.wait_for_parked(1).await;
    let browser = ConsoleClient::log_in(&worker).await;

    browser.get("/parked").await.assert_contains(200, "HINCRBY &#60;b&#62;seats A 2");
    browser.get("/order?id=A1").await.assert_contains(200, "Delivery to redis is parked");
    redis.execute("HSET <b>seats A 1").await;
    let fields = [("action", "replay"), ("id", entries[0]["id"].as_str().unwrap())];
    assert_eq!(browser.submit_form("/parked", &fields).await.expect_redirect(), "/parked?replayed=1");

    wait_until_equal("the field", async || redis.query::<i64>(&["HGET", "<b>seats", "A"]).await, 3).await;
}

#[tokio::test]
async fn iso_8601_duration_is_accepted_in_the_file_the_environment_flags_and_requests() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(TOKEN_CONFIG);
    let program = context.program.with_config("release.default_window = 'PT30M'");
    let from_environment = program.with_env("ORDER_RELEASE__RELEASE__DEFAULT_WINDOW", "P1DT0.5S");
    for (program, arguments, expected) in
        [(&program, "A1 A", "30m"), (&from_environment, "A2 A", "1day 500ms"), (&program, "A3 A --window pt2h", "2h")]
    {
        let output = program.run(&format!("order place {arguments}")).await;
        assert!(output.stdout.ends_with(&format!("within {expected}.\n")), "{output:?}");
    }
    for (text, expected) in
        [("P30M", "PT30M"), ("P4000D", "ten years"), ("-PT5M", "not a duration"), ("30M", "ambiguous")]
    {
        program.try_run(&format!("pause --for={text}")).await.assert_failed(2, expected);
    }

    let worker = program.start_worker().await;
    let browser = ConsoleClient::log_in(&worker).await;
    assert_eq!(browser.submit_form("/pause", &[("action", "pause"), ("for", "PT30M")]).await.status, 303);
    let api = ConsoleClient::with_bearer_token(&worker).await;
    let earliest = context.db.now_ms().await + 30 * MINUTE;
    let response = api.post_json("/api/pause", json!({"for": "PT30M"})).await.json();
    let resumes_at = chrono::DateTime::parse_from_rfc3339(response["resumes_at"].as_str().unwrap()).unwrap();
    assert!((0..MINUTE).contains(&(resumes_at.timestamp_millis() - earliest)), "{response}");
}

#[tokio::test]
async fn order_page_names_the_orders_parked_message() {
    let context = TestContext::new(Engine::Sqlite).await.with_config(TOKEN_CONFIG);
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[]).await;
    context.broker().publish(Message::with_body(r#"{"ticket": "A1"}"#).with_ttl(HOUR)).await;
    let parked = context.wait_for_parked(1).await;

    let page = ConsoleClient::log_in(&worker).await.get("/order?id=A1").await;

    assert!(page.text.contains(&format!("parked replay {}", parked[0]["id"].as_str().unwrap())), "{}", page.text);
}
