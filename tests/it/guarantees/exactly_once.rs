//! The status change, the restock and the log entry happen once, however often a message is delivered.

use std::collections::HashSet;

use crate::harness::*;

on_every_engine!(
    duplicate_messages_two_workers_and_a_manual_cancel_cancel_once,
    kill_between_commit_and_ack_releases_once_and_publishes_the_event,
    competing_workers_release_each_order_of_a_burst_once,
);
on_servers!(lost_commit_response_restocks_once);

async fn duplicate_messages_two_workers_and_a_manual_cancel_cancel_once(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.subscribe_to_events().await;
    let (one, two) = tokio::join!(context.start_worker(), context.start_worker());
    context.db.insert_order("other", &[("A", 2)]).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    // The workers and the command all contend for this row lock, and race when it is released.
    let lock = "UPDATE orders SET status = status WHERE id = 'A1'";
    let lock = context.db.begin(lock).await;

    let copies = async {
        let copies = vec![Message::created("A1").with_ttl(100); 5];
        context.broker().publish_all(copies).await;
        context.broker().wait_until_empty(DELAY_QUEUE).await;
        lock.rollback().await;
    };
    let (cancel_output, ()) = tokio::join!(context.program.try_run("order cancel A1 --json"), copies);

    let outcome = &cancel_output.json()["outcome"];
    assert!(outcome == "cancelled" || outcome == "not_unpaid");
    let event = context.wait_for_event().await;
    context.broker().wait_until_empty(RELEASE_QUEUE).await;
    tokio::join!(one.stop(), two.stop());
    while let Some(duplicate) = context.try_get_event().await {
        assert_eq!(duplicate, event);
    }
    assert_eq!(context.db.count_rows("cancellations").await, 1);
    assert_eq!(context.db.get_stock("A").await, (8, 2));
    assert_eq!(context.get_log_details("A1", "released").await.len(), 1);
}

async fn kill_between_commit_and_ack_releases_once_and_publishes_the_event(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.subscribe_to_events().await;
    let proxy = Proxy::start(&context.broker().url).await;
    let first_worker = context.program.with_env("AMQP_URL", &proxy.url).start_worker().await;
    context.db.insert_order("other", &[("A", 2)]).await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    proxy.block(Direction::ToServer);
    context.broker().publish(Message::direct("A1")).await;
    context.db.wait_for_cancellation("A1").await;
    first_worker.kill();
    proxy.disconnect();
    let count_requeued = async || context.broker().get_queue_depth(RELEASE_QUEUE).await;
    wait_until_equal("the number of requeued messages", count_requeued, 1).await;
    assert_eq!(context.try_get_event().await, None);

    let second_worker = context.start_worker().await;
    second_worker.wait_for_evaluations(1, &["settled"]).await;
    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    assert_eq!(context.db.count_rows("cancellations").await, 1);
    assert_eq!(context.db.get_stock("A").await, (8, 2));
}

async fn competing_workers_release_each_order_of_a_burst_once(engine: Engine) {
    const ORDER_COUNT: usize = 300;
    let context = TestContext::new(engine).await;
    context.subscribe_to_events().await;
    let _workers = tokio::join!(context.start_worker(), context.start_worker(), context.start_worker());
    context.db.insert_order("other", &[("A", 2), ("B", 1)]).await;
    let ids = context.db.insert_orders(ORDER_COUNT, &[("A", 2), ("B", 1)]).await;

    let twice = ids.iter().chain(ids.iter().rev());
    let messages = twice.map(|id| Message::created(id).with_ttl(fastrand::i64(0..SECOND)));
    context.broker().publish_all(messages).await;

    let (mut orders, mut events) = (HashSet::new(), HashSet::new());
    while orders.len() < ORDER_COUNT {
        let event = context.wait_for_event().await;
        orders.insert(event["order_id"].to_string());
        events.insert(event["event_id"].to_string());
    }
    assert_eq!(events.len(), ORDER_COUNT);
    assert_eq!(context.db.count_rows("cancellations").await, ORDER_COUNT as i64);
    assert_eq!(context.db.get_stock("A").await, (608, 2));
    assert_eq!(context.db.get_stock("B").await, (309, 1));
}

async fn lost_commit_response_restocks_once(engine: Engine) {
    let context = TestContext::new(engine).await.with_config("sweep.enabled = false");
    context.subscribe_to_events().await;
    let proxy = Proxy::start(&context.db.url).await;
    let plaintext_url = format!("{}?sslmode=disable{}", proxy.url, engine.select_by_dialect("", "d", ""));
    let program = context.program.with_env("DATABASE_URL", &plaintext_url);
    let worker = program.start_worker().await;
    context.db.insert_order("other", &[("A", 2)]).await;
    context.db.insert_order("A1", &[("A", 2)]).await;

    proxy.block_responses_after_sequence(&[b"INSERT INTO order_release_outbox", b"COMMIT"]);
    context.broker().publish(Message::direct("A1")).await;
    proxy.wait_until_triggered().await;
    context.db.wait_for_cancellation("A1").await;
    proxy.disconnect();
    proxy.clear_faults();

    worker.wait_for_evaluations(1, &["settled"]).await;
    assert_eq!(context.wait_for_event().await["order_id"], "A1");
    assert_eq!(context.db.count_rows("cancellations").await, 1);
    assert_eq!(context.db.get_stock("A").await, (8, 2));
}
