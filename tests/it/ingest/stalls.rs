//! A consumer whose undecoded deliveries exceed the byte budget, so that its socket is not read.

use super::packed_bodies::join_batch;
use crate::harness::*;

/// Returns a batch with more orders than the prefetch count, which pauses decoding, and 3.6 MB of bodies behind it.
fn create_backlog(routing_key: &str) -> Vec<Message> {
    let large_body = format!(r#"{{"order_id": "filler", "note": "{}"}}"#, "x".repeat(900_000));
    let bodies = [join_batch(&["filler"; 2500])].into_iter().chain(vec![large_body.into_bytes(); 4]);
    bodies.map(|body| Message::with_body(body).with_route(EXCHANGE, routing_key)).collect()
}

#[tokio::test]
async fn stalled_watch_queue_keeps_the_barrier_closed() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[]).await;
    context.db.execute("ALTER TABLE order_release_timers ADD CONSTRAINT stall CHECK (order_id <> 'filler')").await;

    context.broker().publish_all(create_backlog(CREATE_KEY)).await;
    let deadline = context.publish_order_created("A1", HOUR).await;
    context.broker().publish(Message::direct("A1")).await;

    let has_barrier_timed_out = async || {
        assert_eq!(context.db.count_rows("cancellations").await, 0);
        !worker.find_log_entries("the watch queue has a backlog").is_empty()
    };
    wait_until("the barrier's timeout", has_barrier_timed_out).await;
    context.db.execute("ALTER TABLE order_release_timers DROP CONSTRAINT stall").await;
    worker.wait_for_evaluations(1, &["direct"]).await;
    assert!(context.wait_for_due_time("A1").await >= deadline);
}

#[tokio::test]
async fn locked_orders_table_causes_no_redelivery_loop() {
    let context = TestContext::new(Engine::Postgres).await;
    let program = context.program.with_env("AMQP_URL", &format!("{}?heartbeat=2", context.broker().url));
    let worker = program.start_worker().await;
    context.db.insert_order("filler", &[]).await;
    context.db.insert_order("A1", &[]).await;
    let lock = context.db.begin("LOCK TABLE orders").await;

    context.broker().publish_all(create_backlog(RELEASE_KEY)).await;

    let is_waiting_for_table = async || {
        assert_eq!(worker.find_log_entries("\"subscribed\"").len(), 1);
        let sessions = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        context.db.count_rows(&format!("{sessions} AND query LIKE '%WHERE 1 = 0%'")).await > 0
    };
    wait_until("the wait for the orders table", is_waiting_for_table).await;
    let deadline = context.publish_order_created("A1", HOUR).await;
    lock.rollback().await;
    context.db.wait_for_cancellation("filler").await;
    assert!(context.wait_for_due_time("A1").await >= deadline);
}
