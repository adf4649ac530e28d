//! A standard delay header sets the deadline, on either routing key.

use lapin::types::AMQPValue;

use crate::harness::*;

#[tokio::test]
async fn delay_header_sets_the_deadline() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    let deadline = context.db.now_ms().await + 2 * HOUR;
    let eta = chrono::DateTime::from_timestamp_millis(deadline).unwrap().to_rfc3339();
    let headers = [
        ("x-delay", AMQPValue::LongInt(7_200_000)),
        ("x-delay", AMQPValue::Double(7.2e6)),
        ("x-delay", AMQPValue::LongString("7200000".into())),
        ("x-opt-delivery-time", AMQPValue::LongLongInt(deadline)),
        ("eta", AMQPValue::LongString(eta.into())),
    ];
    let mut messages = vec![("expiration".to_owned(), Message::direct("expiration").with_ttl(2 * HOUR))];
    for (index, (name, value)) in headers.into_iter().enumerate() {
        for form in ["created", "short-ttl", "direct"] {
            let id = format!("{name}-{index}-{form}");
            let message = match form {
                "created" => Message::created(&id),
                "short-ttl" => Message::created(&id).with_ttl(100),
                _ => Message::direct(&id),
            };
            messages.push((id, message.with_header(name, value.clone())));
        }
    }

    for (id, message) in messages {
        context.db.insert_order(&id, &[]).await;
        context.broker().publish(message).await;
        let lateness = context.wait_for_due_time(&id).await - deadline;
        assert!((0..MINUTE).contains(&lateness), "{id}: {lateness} ms");
    }
    assert_eq!(context.db.count_rows("cancellations").await, 0);
}

#[tokio::test]
async fn negative_delay_is_due_now_and_a_malformed_one_is_parked() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    context.db.execute_transaction(&Database::insert_orders_sql(&["created", "direct", "malformed"], &[])).await;

    let negative = [Message::created("created"), Message::direct("direct")];
    context
        .broker()
        .publish_all(negative.map(|message| message.with_header("x-delay", AMQPValue::LongInt(-7_200_000))))
        .await;
    context
        .broker()
        .publish(Message::direct("malformed").with_header("x-delay", AMQPValue::LongString("2h".into())))
        .await;

    context.db.wait_for_cancellations(2).await;
    let parked = context.wait_for_parked(1).await;
    assert!(parked[0]["reason"].as_str().unwrap().contains("x-delay is \"2h\""), "{parked:?}");
    assert_eq!(context.db.get_status("malformed").await, "pending");
}

#[tokio::test]
async fn direct_message_does_not_overtake_an_earlier_order_created_message() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    let ids = context.db.insert_orders(400, &[("A", 1)]).await;
    let (backlog, live) = ids.split_at(200);
    let publish = async |ids: &[String]| {
        context.broker().publish_all(ids.iter().map(|id| Message::created(id).with_ttl(HOUR))).await;
        context.broker().publish_all(ids.iter().rev().map(|id| Message::direct(id))).await;
    };
    publish(backlog).await;

    let worker = context.start_worker().await;
    for id in live.chunks(20) {
        publish(id).await;
    }

    worker.wait_for_evaluations(400, &["direct"]).await;
    assert_eq!(context.db.count_rows("cancellations").await, 0);
}

#[tokio::test]
async fn direct_message_waits_for_the_watch_queue_after_the_broker_was_unreachable() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    let ids = context.db.insert_orders(3000, &[("A", 1)]).await;
    context.broker().publish_all(ids.iter().map(|id| Message::created(id).with_ttl(HOUR))).await;
    context.broker().publish_all(ids.iter().rev().take(200).map(|id| Message::direct(id))).await;
    let proxy = Proxy::start(&context.broker().url).await;
    proxy.disconnect();
    let worker = context.program.with_env("AMQP_URL", &proxy.url).spawn();
    // Its release shows that evaluations have stopped waiting for the broker.
    context.db.insert_order("swept", &[]).await;
    context.db.set_deadline("swept", 0).await;
    context.db.wait_for_cancellation("swept").await;

    proxy.clear_faults();

    worker.wait_for_evaluations(200, &["direct"]).await;
    assert_eq!(context.db.query_lines("SELECT order_id FROM cancellations").await, ["swept"]);
}
