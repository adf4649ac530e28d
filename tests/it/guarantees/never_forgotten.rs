//! Once a deadline is known, a lost message or a late commit can delay a release but not prevent it.

use crate::harness::*;

on_every_engine!(
    order_that_commits_after_its_ttl_is_released,
    uncommitted_order_is_parked_as_missing_until_it_exists,
    timer_releases_an_order_whose_message_was_purged,
    sweep_releases_an_order_that_was_never_published,
    order_without_a_deadline_is_released_only_after_unannounced_after,
);

async fn order_that_commits_after_its_ttl_is_released(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    let insert_sql = Database::insert_orders_sql(&["A1"], &[("A", 2)]);
    let checkout = context.db.begin(&insert_sql).await;

    let deadline = context.publish_order_created("A1", 100).await;
    context.db.wait_until_time(deadline + 3 * SECOND).await;
    checkout.commit().await;

    context.db.wait_for_cancellation("A1").await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

async fn uncommitted_order_is_parked_as_missing_until_it_exists(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("release.park_after = '1s'");
    let _worker = context.start_worker().await;

    context.publish_order_created("unknown", 100).await;

    let parked = context.wait_for_parked(1).await;
    assert_eq!(parked.len(), 1);
    assert_eq!(parked[0]["id"], "unknown");
    assert_eq!(parked[0]["kind"], "missing");

    context.db.insert_order("unknown", &[("A", 2)]).await;
    let deadline = context.db.set_deadline("unknown", SECOND).await;
    context.db.assert_released_after("unknown", deadline).await;
    assert!(context.wait_for_parked(0).await.is_empty());
}

async fn timer_releases_an_order_whose_message_was_purged(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("sweep.enabled = false");
    let worker = context.start_worker().await;
    // The first message blocks the head of the delay queue, so A1's cannot expire before the purge.
    context.create_order("ahead", HOUR).await;
    let deadline = context.create_order("A1", 3 * SECOND).await;
    context.wait_for_due_time("ahead").await;

    context.broker().purge(DELAY_QUEUE).await;

    context.db.assert_released_after("A1", deadline).await;
    worker.wait_for_evaluations(1, &["release", "timer"]).await;
}

async fn sweep_releases_an_order_that_was_never_published(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.db.insert_order("overdue", &[("A", 2)]).await;
    context.db.set_deadline("overdue", -HOUR).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("later", &[("A", 2)]).await;
    context.db.set_deadline("later", HOUR).await;
    context.db.insert_order("soon", &[("A", 2)]).await;

    let deadline = context.db.set_deadline("soon", 2 * SECOND).await;

    context.db.assert_released_after("soon", deadline).await;
    context.db.wait_for_cancellation("overdue").await;
    assert_eq!(context.db.get_stock("A").await, (8, 2));
}

async fn order_without_a_deadline_is_released_only_after_unannounced_after(engine: Engine) {
    let context = TestContext::new(engine).await;
    for id in ["old", "announced", "young", "swept"] {
        context.db.insert_order(id, &[("A", 2)]).await;
    }
    let long_ago = engine.now_plus_sql(-2 * HOUR);
    let backdate_sql = format!("UPDATE orders SET created_at = {long_ago} WHERE id <> 'young'");
    context.db.execute(&backdate_sql).await;
    let worker = context.start_worker().await;
    context.publish_order_created("announced", HOUR).await;
    context.wait_for_due_time("announced").await;
    context.db.set_deadline("swept", 0).await;
    context.db.wait_for_cancellation("swept").await;
    worker.stop().await;
    assert_eq!(context.db.get_status("old").await, "pending");

    let context = context.with_config("sweep.unannounced_after = '1h'");
    let worker = context.start_worker().await;

    context.db.wait_for_cancellation("old").await;
    worker.stop().await;
    assert_eq!(context.db.get_status("announced").await, "pending");
    assert_eq!(context.db.get_status("young").await, "pending");
}

#[tokio::test]
async fn timer_survives_a_worker_kill() {
    let context = TestContext::new(Engine::Postgres).await;
    let first = context.start_worker().await;
    context.create_order("ahead", HOUR).await;
    let deadline = context.create_order("A1", 5 * SECOND).await;
    context.wait_for_due_time("A1").await;

    first.kill();
    let _second = context.start_worker().await;

    context.db.assert_released_after("A1", deadline).await;
}

/// With RabbitMQ's default settings the retry takes three minutes, which exceeds the test timeout.
#[tokio::test]
async fn dead_letters_are_retried_soon_after_the_release_queue_is_recreated() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    context.broker().get_channel().await.queue_delete(RELEASE_QUEUE.into(), Default::default()).await.unwrap();
    let deadline = context.create_order("A1", 100).await;
    context.db.wait_until_time(deadline + SECOND).await;

    let worker = context.start_worker().await;

    context.db.wait_for_cancellation("A1").await;
    worker.wait_for_evaluations(1, &["release", "dead_letter"]).await;
}
