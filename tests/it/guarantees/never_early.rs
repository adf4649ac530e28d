//! No order is released before its deadline, by the database's clock.

use serde_json::json;

use crate::harness::*;

on_every_engine!(
    postponed_deadline_overrides_the_ttl,
    policy_with_a_shorter_ttl_releases_nothing_early,
    extension_overrides_the_ttl_and_a_second_message,
);

async fn postponed_deadline_overrides_the_ttl(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.program.run("topology --apply").await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.set_deadline("A1", 100).await;
    context.publish_order_created("A1", 100).await;
    context.db.set_deadline("A1", HOUR).await;

    let worker = context.start_worker().await;
    worker.wait_for_evaluations(1, &["wait", "dead_letter"]).await;
    assert_eq!(context.db.get_status("A1").await, "pending");

    let deadline = context.db.set_deadline("A1", 2 * SECOND).await;
    context.db.assert_released_after("A1", deadline).await;
}

/// The first order's message leaves the delay queue an hour early.
async fn assert_ttls_apply_despite_early_dead_lettering(context: TestContext) {
    let worker = context.start_worker().await;
    let before_placing = context.db.now_ms().await;
    context.create_order("long", HOUR).await;
    context.create_order("short", 3 * SECOND).await;

    let deadline = before_placing + 3 * SECOND;
    context.db.assert_released_after("short", deadline).await;
    context.broker().wait_until_empty(DELAY_QUEUE).await;
    context.broker().wait_until_empty(RELEASE_QUEUE).await;
    worker.stop().await;
    assert_eq!(context.db.get_status("long").await, "pending");
    assert!(context.wait_for_due_time("long").await >= before_placing + HOUR);
}

async fn policy_with_a_shorter_ttl_releases_nothing_early(engine: Engine) {
    let context = TestContext::new(engine).await;
    let policy = json!({"message-ttl": SECOND});
    context.broker().set_delay_policy(policy).await;
    assert_ttls_apply_despite_early_dead_lettering(context).await;
}

#[tokio::test]
async fn delay_queue_that_overflows_releases_nothing_early() {
    let context = TestContext::new(Engine::Postgres).await;
    // The worker's own queues use `reject-publish` on overflow, so the test declares this one as a shop would.
    let arguments =
        json!({"x-dead-letter-exchange": EXCHANGE, "x-dead-letter-routing-key": RELEASE_KEY, "x-max-length": 1});
    context.broker().declare_queue(DELAY_QUEUE, arguments).await;
    assert_ttls_apply_despite_early_dead_lettering(context).await;
}

async fn extension_overrides_the_ttl_and_a_second_message(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.create_order("A1", 3 * SECOND).await;

    let extended_deadline = context.db.now_ms().await + 4 * SECOND;
    context.program.run("order extend A1 --for 4s").await;
    context.publish_order_created("A1", 0).await;

    context.db.assert_released_after("A1", extended_deadline).await;
}

#[tokio::test]
async fn release_queue_bound_to_the_create_key_releases_nothing_early_and_warns_once() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.broker().bind(RELEASE_QUEUE, EXCHANGE, CREATE_KEY).await;

    let first = context.create_order("A1", 2 * SECOND).await;
    let second = context.create_order("A2", 2 * SECOND).await;
    context.create_order("A3", HOUR).await;

    context.db.assert_released_after("A1", first).await;
    context.db.assert_released_after("A2", second).await;
    assert_eq!(context.db.get_status("A3").await, "pending");
    let mut warnings = worker.find_log_entries(CREATE_KEY);
    warnings.retain(|entry| entry["level"] == "WARN");
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(warnings[0].to_string().contains(RELEASE_QUEUE));
}

#[tokio::test]
async fn direct_message_releases_only_an_order_that_has_no_deadline() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.create_order("has-timer", HOUR).await;
    context.wait_for_due_time("has-timer").await;
    context.db.insert_order("has-deadline", &[("A", 2)]).await;
    context.db.set_deadline("has-deadline", HOUR).await;
    context.db.insert_order("has-neither", &[("A", 2)]).await;

    let messages = ["has-timer", "has-deadline", "has-neither"].map(Message::direct);
    context.broker().publish_all(messages).await;

    worker.wait_for_evaluations(3, &["direct"]).await;
    let cancelled = context.db.query_lines("SELECT order_id FROM cancellations").await;
    assert_eq!(cancelled, ["has-neither"]);
}

#[tokio::test]
async fn grace_period_is_added_to_a_ttl_and_to_a_deadline() {
    let context = TestContext::new(Engine::Postgres).await;
    let context = context.with_config("release.grace = '2s'");
    let _worker = context.start_worker().await;
    context.db.insert_order("by-deadline", &[("A", 2)]).await;

    let deadline = context.db.set_deadline("by-deadline", 100).await;
    let ttl_end = context.create_order("by-ttl", 100).await;

    for (id, due) in [("by-deadline", deadline), ("by-ttl", ttl_end)] {
        context.db.assert_released_after(id, due + 2 * SECOND).await;
    }
}

on_every_engine!(
    new_message_resets_the_timer_of_a_missing_order,
    reused_id_gets_a_full_window_before_its_new_message_arrives,
);

async fn reused_id_gets_a_full_window_before_its_new_message_arrives(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("release.park_after = '0s'");
    let _worker = context.start_worker().await;
    context.publish_order_created("A1", 4 * SECOND).await;
    context.wait_for_parked(1).await;

    let before_placing = context.db.now_ms().await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    context.db.assert_released_after("A1", before_placing + 4 * SECOND).await;
}

#[tokio::test]
async fn dead_letter_without_its_ttl_does_not_shorten_the_window() {
    let context = TestContext::new(Engine::Postgres).await.with_config("release.default_window = '0s'");
    context.broker().set_delay_policy(json!({"message-ttl": 100})).await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.broker().publish_all([Message::created("A1").with_ttl(HOUR).with_route("", WATCH_QUEUE)]).await;
    let due = context.wait_for_due_time("A1").await;

    context.broker().publish_all([Message::created("A1").with_route("", DELAY_QUEUE)]).await;

    worker.wait_for_evaluations(1, &["dead_letter"]).await;
    assert_eq!((context.db.get_status("A1").await.as_str(), context.wait_for_due_time("A1").await), ("pending", due));
}

async fn new_message_resets_the_timer_of_a_missing_order(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("release.park_after = '0s'");
    let _worker = context.start_worker().await;
    context.publish_order_created("A1", 100).await;
    context.wait_for_parked(1).await;

    let deadline = context.publish_order_created("A1", 5 * SECOND).await;
    wait_until("the new due time", async || context.wait_for_due_time("A1").await >= deadline).await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    context.db.assert_released_after("A1", deadline).await;
}
