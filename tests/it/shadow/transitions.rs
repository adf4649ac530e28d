//! Going live loses no deadline, and a live worker always takes precedence over a shadow worker.

use serde_json::json;

use super::broker::{declare_shop_queues, find_shadow_queue, list_queues, wait_for_queue_depth};
use super::*;
use crate::harness::*;

on_every_engine!(a_live_worker_ends_shadow_mode_and_releases_what_the_shop_missed);

async fn a_live_worker_ends_shadow_mode_and_releases_what_the_shop_missed(engine: Engine) {
    let context = TestContext::without_broker(engine).await.with_config("release.outage_threshold = '4s'");
    let context = context.with_config("release.outage_grace = '0s'");
    let shadow_worker = start_shadow_worker(&context).await;
    insert_due_order(&context, "A1").await;
    wait_for_decision(&context, "A1").await;
    // Going live must not wait for the order's next check.
    context.db.execute("UPDATE order_release_timers SET next_look_at = next_look_at * 2, version = version + 1").await;

    let live_worker = context.start_worker().await;
    context.db.wait_for_cancellation("A1").await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
    assert_eq!(shadow_worker.wait_for_exit().await.code(), Some(2));
    assert!(shadow_worker.read_output().contains("a live worker is running"));
    assert_eq!(run_audit(&context, "--tolerance 1h").await, (Some(0), vec!["A1 released".into()]));

    context.program.try_run("run --shadow").await.assert_failed(2, "a live worker is running");
    assert_eq!(context.program.run_json("status").await["shadow_since"], json!(null));
    assert!(live_worker.is_ready().await);
}

#[tokio::test]
async fn shadow_mode_can_follow_a_live_worker_that_has_stopped() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let live_worker = context.start_worker().await;
    let heartbeats = "order_release_state WHERE heartbeat_at IS NOT NULL";
    wait_until(heartbeats, async || context.db.count_rows(heartbeats).await == 1).await;
    live_worker.stop().await;
    // Shortens the wait for the heartbeat's timeout.
    context.db.execute("UPDATE order_release_state SET heartbeat_at = heartbeat_at - 28000000").await;
    insert_due_order(&context, "A1").await;
    let _worker = start_shadow_worker(&context).await;
    wait_for_decision(&context, "A1").await;
    assert_eq!(context.db.get_status("A1").await, "pending");
}

#[tokio::test]
async fn going_live_keeps_the_deadlines_that_are_stored_queued_or_expired() {
    let context = TestContext::new(Engine::Postgres).await;
    let (db, broker, shadow_worker) = (&context.db, context.broker(), start_shadow_worker(&context).await);
    db.execute("UPDATE inventory SET available = 100").await;
    for id in ["missed", "reopened"] {
        context.create_order(id, 100).await;
        wait_for_decision(&context, id).await;
    }
    let stored_deadline = context.create_order("stored", 4 * SECOND).await;
    context.wait_for_due_time("stored").await;
    shadow_worker.stop().await;

    // The shop has no delay queue, so only the shadow's queues hold these messages.
    let expired_deadline = context.create_order("expired", 100).await;
    wait_for_queue_depth(broker, &find_shadow_queue(broker, RELEASE_QUEUE).await, 1).await;
    let queued_deadline = context.create_order("queued", 4 * SECOND).await;
    // A backlog precedes the message that postpones an order which is due.
    broker.publish_all((0..1500).map(|number| Message::created(&format!("other{number}")).with_ttl(HOUR))).await;
    let postponed_until = context.publish_order_created("reopened", HOUR).await;

    let _workers = tokio::join!(context.start_worker(), context.start_worker());
    for (id, deadline) in
        [("missed", 0), ("expired", expired_deadline), ("stored", stored_deadline), ("queued", queued_deadline)]
    {
        db.assert_released_after(id, deadline).await;
    }
    wait_until_equal("the queues", async || list_queues(broker).await, [DELAY_QUEUE, RELEASE_QUEUE, WATCH_QUEUE]).await;
    assert_eq!(db.get_status("reopened").await, "pending");
    assert!(context.wait_for_due_time("reopened").await >= postponed_until);
    assert_eq!(db.count_rows("order_release_timers WHERE order_id LIKE 'other%'").await, 1500);
}

#[tokio::test]
async fn going_live_on_a_shops_queues_releases_an_order_whose_message_has_no_ttl() {
    let context = TestContext::new(Engine::Sqlite).await;
    let (db, broker) = (&context.db, context.broker());
    declare_shop_queues(broker, 2 * SECOND, (EXCHANGE, RELEASE_KEY)).await;
    let _shadow_worker = start_shadow_worker(&context).await;
    db.insert_order("A1", &[("A", 2)]).await;
    let deadline = db.now_ms().await + 2 * SECOND;
    broker.publish(Message::created("A1")).await;

    let _live_worker = context.start_worker().await;
    db.assert_released_after("A1", deadline).await;
    wait_until_equal("the queues", async || list_queues(broker).await, [DELAY_QUEUE, RELEASE_QUEUE, WATCH_QUEUE]).await;
}

#[tokio::test]
async fn tables_that_a_worker_without_a_heartbeat_may_use_are_refused() {
    for sql in [
        "INSERT INTO order_release_timers (order_id, state, lane, next_look_at, tries, version)
         VALUES ('A1', 'waiting', 0, 0, 0, 1)",
        "INSERT INTO order_release_log (at, order_id, kind, detail) VALUES (0, 'A1', 'released', '{}')",
    ] {
        let context = TestContext::without_broker(Engine::Sqlite).await;
        context.db.execute(sql).await;
        let worker = context.program.with_run_flag("--shadow").spawn();
        assert_eq!(worker.wait_for_exit().await.code(), Some(2));
        assert_eq!(context.db.count_rows("order_release_state WHERE shadow_since IS NULL").await, 1);

        let fix = "UPDATE order_release_state SET shadow_since = installed_at";
        assert!(worker.read_output().contains("0.1.0") && worker.read_output().contains(fix));
        context.db.execute(fix).await;
        start_shadow_worker(&context).await;
    }
}

#[tokio::test]
async fn a_named_pipeline_enters_shadow_mode_although_a_command_has_written_its_log() {
    let context = TestContext::from_parts(Database::create(Engine::Sqlite).await, None).with_config("name = 'second'");
    context.program.run("migrate").await;
    context.program.run("pause").await;

    let _worker = start_shadow_worker(&context).await;

    assert_eq!(context.db.count_rows("order_release_second__state WHERE shadow_since IS NOT NULL").await, 1);
}

#[tokio::test]
async fn a_restarted_shadow_worker_exits_once_shadow_mode_has_ended() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    let worker = start_shadow_worker(&context).await;
    context.db.execute(&Engine::Postgres.create_trigger_sql("noop", "inventory", "false", "PERFORM 1")).await;
    wait_until("the restart", async || worker.read_output().contains("restarting the stages")).await;

    // The state that a live worker leaves when it stops.
    context.db.execute("UPDATE order_release_state SET shadow_since = NULL, heartbeat_at = 1").await;

    assert_eq!(worker.wait_for_exit().await.code(), Some(2));
    assert_eq!(context.db.count_rows("order_release_state WHERE shadow_since IS NULL").await, 1);
}
