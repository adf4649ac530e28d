//! A short window never waits behind a long one. The benchmarks measure the latency.

use crate::harness::*;

on_every_engine!(
    short_ttl_does_not_wait_behind_a_long_one,
    earlier_deadline_overrides_the_ttl,
    workers_that_are_down_for_half_the_window_keep_the_original_deadline,
);

async fn assert_short_overtakes_long(context: TestContext) {
    let worker = context.start_worker().await;
    context.create_order("long", HOUR).await;
    let deadline = context.create_order("short", 2 * SECOND).await;

    context.db.assert_released_after("short", deadline).await;

    assert_eq!(context.db.get_status("long").await, "pending");
    assert_eq!(context.db.get_stock("A").await, (8, 2));
    worker.wait_for_evaluations(1, &["release", "timer"]).await;
}

async fn short_ttl_does_not_wait_behind_a_long_one(engine: Engine) {
    assert_short_overtakes_long(TestContext::new(engine).await).await;
}

#[tokio::test]
async fn short_ttl_does_not_wait_behind_a_long_one_in_classic_queues() {
    let context = TestContext::new(Engine::Postgres).await;
    assert_short_overtakes_long(context.with_config("broker.queue_type = 'classic'")).await;
}

#[tokio::test]
async fn message_without_a_ttl_gets_thirty_minutes_and_blocks_nothing() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("no-ttl", &[("A", 2)]).await;

    let published = context.db.now_ms().await;
    context.broker().publish(Message::created("no-ttl")).await;
    let deadline = context.create_order("short", SECOND).await;

    context.db.assert_released_after("short", deadline).await;
    let window = context.wait_for_due_time("no-ttl").await - published;
    assert!((30 * MINUTE..31 * MINUTE).contains(&window), "{window}");
    assert_eq!(context.db.get_status("no-ttl").await, "pending");
}

#[tokio::test]
async fn message_without_a_ttl_is_due_after_the_configured_window() {
    let context = TestContext::new(Engine::Postgres).await;
    let context = context.with_config("release.default_window = '2s'");
    let _worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    let deadline = context.db.now_ms().await + 2 * SECOND;
    context.broker().publish(Message::created("A1")).await;

    context.db.assert_released_after("A1", deadline).await;
}

#[tokio::test]
async fn latest_deadline_of_several_messages_applies() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;

    context.create_order("A1", 2 * SECOND).await;
    let deadline = context.publish_order_created("A1", 4 * SECOND).await;
    context.publish_order_created("A1", 0).await;

    context.db.assert_released_after("A1", deadline).await;
}

async fn earlier_deadline_overrides_the_ttl(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.set_deadline("A1", HOUR).await;
    context.publish_order_created("A1", HOUR).await;
    context.wait_for_due_time("A1").await;

    let deadline = context.db.set_deadline("A1", 2 * SECOND).await;

    context.db.assert_released_after("A1", deadline).await;
}

async fn workers_that_are_down_for_half_the_window_keep_the_original_deadline(engine: Engine) {
    const WINDOW: i64 = 10 * SECOND;
    let context = TestContext::new(engine).await;
    context.program.run("topology --apply").await;
    let deadline = context.create_order("A1", WINDOW).await;
    context.db.wait_until_time(deadline - WINDOW / 2).await;

    let worker = context.start_worker().await;

    // A timer would start a full new window at the worker's start, so the dead letter must trigger the release.
    context.db.assert_released_after("A1", deadline).await;
    worker.wait_for_evaluations(1, &["release", "dead_letter"]).await;
}

#[tokio::test]
async fn uniform_ttl_releases_by_dead_letter_rather_than_timer() {
    const ORDER_COUNT: u64 = 20;
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;

    // If machine load stalls the broker, the timer correctly releases first. The test therefore repeats until one round
    // has no stall.
    let mut placed = 0;
    wait_until("a round released by dead letters only", async || {
        let ids: Vec<_> = (placed..placed + ORDER_COUNT).map(|n| n.to_string()).collect();
        placed += ORDER_COUNT;
        context.db.execute_transaction(&Database::insert_orders_sql(&ids, &[])).await;
        let before = worker.count_evaluations(&["release", "dead_letter"]).await;

        let messages = ids.iter().map(|id| Message::created(id).with_ttl(SECOND));
        context.broker().publish_all(messages).await;

        worker.wait_for_evaluations(placed, &["release"]).await;
        worker.count_evaluations(&["release", "dead_letter"]).await - before == ORDER_COUNT
    })
    .await;
    assert_eq!(context.db.count_rows("cancellations").await, placed as i64);
}
