//! An id may get a new order-created message when its order is reopened or the id is reused. The latest deadline
//! applies.

use crate::harness::*;

on_every_engine!(
    reopened_order_gets_the_window_of_its_new_message,
    dead_letter_of_a_released_order_does_not_shorten_its_new_window,
    released_order_that_is_unpaid_again_with_no_new_deadline_is_parked,
    order_that_was_missing_gets_a_whole_window_after_a_replay_or_a_pause,
);

const WITHOUT_TIMES: &str =
    "[orders]\ntable = 'orders'\nid = 'id'\nunpaid = \"status = 'pending'\"\ncancel = \"status = 'cancelled'\"";

async fn set_status(context: &TestContext, id: &str, status: &str) {
    context.db.execute(&format!("UPDATE orders SET status = '{status}' WHERE id = '{id}'")).await;
}

/// Sets the order to pending, reserves 2 of SKU A again, and deletes its row in `cancellations`.
async fn reopen_order(context: &TestContext, id: &str) {
    let sql = format!(
        "UPDATE orders SET status = 'pending' WHERE id = '{id}';
         UPDATE inventory SET available = available - 2, reserved = reserved + 2 WHERE sku = 'A';
         DELETE FROM cancellations WHERE order_id = '{id}'"
    );
    context.db.execute_transaction(&sql).await;
}

async fn reopened_order_gets_the_window_of_its_new_message(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.program.run("pause").await;
    let mut deadlines = Vec::new();
    for id in ["by-shop", "by-command", "paid"] {
        context.create_order(id, 4 * SECOND).await;
        context.wait_for_due_time(id).await;
        if id == "by-shop" {
            set_status(&context, id, "cancelled").await;
            context
                .db
                .execute("UPDATE inventory SET available = available + 2, reserved = reserved - 2 WHERE sku = 'A'")
                .await;
        } else {
            context.program.run(&format!("order cancel {id}")).await;
        }
        reopen_order(&context, id).await;
        deadlines.push((id, context.publish_order_created(id, 8 * SECOND).await));
    }
    context.db.execute_transaction(&Database::pay_order_sql("paid", ("A", 2))).await;
    context.program.run("resume --grace 0s").await;

    for (id, deadline) in &deadlines[..2] {
        context.db.assert_released_after(id, *deadline).await;
    }
    context.program.run("audit").await;
    wait_until_equal("the number of timers", async || context.db.count_rows("order_release_timers").await, 0).await;
    worker.stop().await;
    context.program.run("audit").await;
    assert_eq!(context.db.get_stock("A").await, (8, 0));
}

async fn dead_letter_of_a_released_order_does_not_shorten_its_new_window(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    for (id, first_ttl) in [("other-ttl", SECOND), ("same-ttl", HOUR)] {
        context.create_order(id, SECOND).await;
        context.db.wait_for_cancellation(id).await;
        reopen_order(&context, id).await;
        let long_ago = engine.now_plus_sql(-2 * HOUR);
        context.db.execute(&format!("UPDATE orders SET created_at = {long_ago} WHERE id = '{id}'")).await;
        let deadline = context.publish_order_created(id, HOUR).await;
        wait_until("the new deadline", async || context.wait_for_due_time(id).await >= deadline).await;

        let evaluation_count = worker.count_evaluations(&["dead_letter"]).await;
        context.broker().publish(Message::dead_letter(id, first_ttl)).await;
        worker.wait_for_evaluations(evaluation_count + 1, &["dead_letter"]).await;

        assert_eq!(context.db.get_status(id).await, "pending", "{id}");
        assert!(context.wait_for_due_time(id).await >= deadline, "{id}");
    }
}

#[tokio::test]
async fn orders_own_message_that_is_received_after_its_release_does_not_reopen_it() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    for (id, status) in [("paid-late", "paid"), ("reset", "pending")] {
        context.create_order(id, HOUR).await;
        context.program.run(&format!("order cancel {id}")).await;
        set_status(&context, id, status).await;
    }

    let worker = context.start_worker().await;
    context.broker().publish_all(["paid-late", "reset"].map(|id| Message::dead_letter(id, HOUR))).await;
    worker.wait_for_evaluations(2, &["dead_letter"]).await;

    assert_eq!(context.wait_for_parked(0).await.len(), 1);
    let audit = context.program.try_run("audit").await;
    assert!(audit.stdout.contains("order paid-late was released at"), "{audit:?}");
}

#[tokio::test]
async fn message_waiting_in_the_watch_queue_overrides_the_old_timer() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.program.run("pause").await;
    let ids = context.db.insert_orders(1500, &[("A", 1)]).await;
    context.broker().publish_all(ids.iter().map(|id| Message::created(id).with_ttl(SECOND))).await;
    worker.wait_for_evaluations(1500, &["wait", "dead_letter"]).await;
    worker.stop().await;
    context.broker().publish_all(ids.iter().rev().map(|id| Message::created(id).with_ttl(HOUR))).await;
    context.program.run("resume --grace 0s").await;

    let worker = context.start_worker().await;

    worker.wait_for_evaluations(1500, &["timer"]).await;
    assert_eq!(context.db.count_rows("cancellations").await, 0);
}

async fn released_order_that_is_unpaid_again_with_no_new_deadline_is_parked(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.insert_order("expired", &[("A", 2)]).await;
    context.db.set_deadline("expired", 0).await;
    context.db.insert_order("cancelled", &[("A", 2)]).await;
    context.db.set_deadline("cancelled", 3 * SECOND).await;
    context.program.run("order cancel cancelled").await;
    context.db.insert_order("other", &[("A", 4)]).await;
    let _worker = context.start_worker().await;
    context.db.wait_for_cancellations(2).await;

    context.db.execute("UPDATE orders SET status = 'pending'").await;

    for entry in context.wait_for_parked(2).await {
        assert!(entry["reason"].as_str().unwrap().contains("no new deadline or message"), "{entry}");
    }
    assert_eq!((context.db.count_rows("cancellations").await, context.db.get_stock("A").await), (2, (6, 4)));

    context.db.set_deadline("expired", 0).await;
    context.db.wait_for_cancellations(3).await;
    context.program.run("parked replay cancelled").await;
    context.db.wait_for_cancellations(4).await;
}

/// The table lock stops a recheck of the parked order after it has read the log, and before it reads the timer.
#[tokio::test]
async fn replay_during_an_evaluation_is_not_lost() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.set_deadline("A1", 0).await;
    let _worker = context.start_worker().await;
    context.db.wait_for_cancellations(1).await;
    context.db.execute("UPDATE orders SET status = 'pending'").await;
    context.wait_for_parked(1).await;

    let mut replay = context.db.begin("LOCK TABLE orders").await;
    let evaluations = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' \
        AND query LIKE 'SELECT%unnest%' AND query NOT LIKE '%FOR %UPDATE%'";
    wait_until("the evaluation", async || context.db.count_rows(evaluations).await > 0).await;
    replay
        .execute(
            "UPDATE order_release_timers SET state = 'waiting', lane = 0, since = NULL, reason = NULL, version = version + 1;
             INSERT INTO order_release_log (at, order_id, kind, detail) VALUES (0, 'A1', 'replayed', '{}')",
        )
        .await;
    replay.commit().await;

    context.db.wait_for_cancellations(2).await;
}

async fn order_that_was_missing_gets_a_whole_window_after_a_replay_or_a_pause(engine: Engine) {
    const WINDOW: i64 = 4 * SECOND;
    let context = TestContext::new(engine).await.with_config(WITHOUT_TIMES).with_config("release.park_after = '0s'");
    let worker = context.start_worker().await;
    context.publish_order_created("replayed", WINDOW).await;
    context.publish_order_created("paused", WINDOW).await;
    context.wait_for_parked(2).await;
    context.program.run("pause").await;
    context.program.run("parked replay replayed").await;
    let placed_at = context.db.now_ms().await;
    context.db.execute_transaction(&Database::insert_orders_sql(&["replayed"], &[])).await;
    context.program.run("parked replay paused").await;
    context.broker().publish(Message::direct("paused")).await;
    worker.wait_for_evaluations(1, &["wait", "direct"]).await;
    context.db.execute_transaction(&Database::insert_orders_sql(&["paused"], &[])).await;

    context.program.run("resume --grace 0s").await;

    for id in ["replayed", "paused"] {
        context.db.assert_released_after(id, placed_at + WINDOW).await;
    }
}
