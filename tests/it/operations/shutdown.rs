//! On SIGTERM or SIGINT the worker finishes its in-flight work, and exits with code 0.

use crate::harness::*;

on_every_engine!(shutdown_during_a_burst_leaves_unprocessed_messages_queued);

async fn shutdown_during_a_burst_leaves_unprocessed_messages_queued(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.program.run("topology --apply").await;
    let ids = context.db.insert_orders(1500, &[("A", 1)]).await;
    let messages = ids.iter().map(|id| Message::direct(id));
    context.broker().publish_all(messages).await;
    let first = context.program.spawn();
    let has_started = async || context.db.count_rows("cancellations").await > 0;
    wait_until("the first release", has_started).await;

    first.stop().await;

    // Exactly the released orders' messages were acknowledged.
    let remaining_count = 1500 - context.db.count_rows("cancellations").await;
    let queued = async || i64::from(context.broker().get_queue_depth(RELEASE_QUEUE).await);
    wait_until_equal("the number of queued messages", queued, remaining_count).await;
    assert_eq!(context.db.get_stock("A").await, (1510 - remaining_count, remaining_count));
    let _second = context.start_worker().await;
    context.db.wait_for_cancellations(1500).await;
}

#[tokio::test]
async fn in_flight_release_is_finished_and_acknowledged() {
    let context = TestContext::new(Engine::Postgres).await;
    let proxy = Proxy::start(&context.db.url).await;
    let worker = context.program.with_env("DATABASE_URL", &proxy.url).start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    proxy.block_responses_after(b"status = 'cancelled'");
    context.broker().publish(Message::direct("A1")).await;
    proxy.wait_until_triggered().await;

    worker.send_signal("INT");
    context.db.wait_until_time(context.db.now_ms().await + 500).await;
    assert_eq!(worker.exit_status(), None);
    proxy.clear_faults();

    assert_eq!(worker.wait_for_exit().await.code(), Some(0));
    assert_eq!(context.db.get_stock("A").await, (10, 0));
    assert_eq!(context.broker().get_queue_depth(RELEASE_QUEUE).await, 0);
}

#[tokio::test]
async fn shutdown_during_a_database_outage_requeues_messages() {
    let context = TestContext::new(Engine::Postgres).await;
    let proxy = Proxy::start(&context.db.url).await;
    let program = context.program.with_env("DATABASE_URL", &proxy.url);
    let running = program.start_worker().await;
    proxy.disconnect();
    let starting = program.spawn();
    starting.wait_for_address().await;
    context.broker().publish(Message::direct("A1")).await;
    context.broker().wait_until_empty(RELEASE_QUEUE).await;

    tokio::join!(running.stop(), starting.stop());

    let queued = async || context.broker().get_queue_depth(RELEASE_QUEUE).await;
    wait_until_equal("the number of queued messages", queued, 1).await;
}
