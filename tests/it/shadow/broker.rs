//! Shadow mode takes no message from the shop's consumer, causes it no extra one, and leaves no queue behind.

use serde_json::json;

use super::*;
use crate::harness::*;

/// Declares a shop's delay and release queues. `dead_letter_route` is an exchange and a routing key.
pub(super) async fn declare_shop_queues(broker: &Broker, ttl: i64, dead_letter_route: (&str, &str)) {
    let (exchange, key) = dead_letter_route;
    broker.declare_exchange(EXCHANGE, "topic").await;
    broker.declare_queue(RELEASE_QUEUE, json!({})).await;
    let arguments = json!({"x-message-ttl": ttl, "x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key});
    broker.declare_queue(DELAY_QUEUE, arguments).await;
    broker.bind(DELAY_QUEUE, EXCHANGE, CREATE_KEY).await;
    if !exchange.is_empty() {
        broker.bind(RELEASE_QUEUE, exchange, key).await;
    }
}

/// The queues' names, sorted.
pub(super) async fn list_queues(broker: &Broker) -> Vec<String> {
    let queues = broker.get("queues/{vhost}?columns=name").await;
    let mut names: Vec<String> =
        queues.as_array().unwrap().iter().map(|queue| queue["name"].as_str().unwrap().into()).collect();
    names.sort();
    names
}

pub(super) async fn find_shadow_queue(broker: &Broker, live_name: &str) -> String {
    let prefix = format!("{live_name}.shadow.");
    list_queues(broker).await.into_iter().find(|name| name.starts_with(&prefix)).unwrap()
}

pub(super) async fn wait_for_queue_depth(broker: &Broker, queue: &str, expected: u32) {
    wait_until_equal(&format!("the depth of {queue}"), async || broker.get_queue_depth(queue).await, expected).await;
}

#[tokio::test]
async fn the_shops_consumer_gets_each_message_once_whether_or_not_a_shadow_worker_runs() {
    let context = TestContext::new(Engine::Sqlite).await;
    let (db, broker) = (&context.db, context.broker());
    declare_shop_queues(broker, SECOND, (EXCHANGE, RELEASE_KEY)).await;
    let worker = start_shadow_worker(&context).await;
    db.insert_order("running", &[]).await;
    let deadline = db.now_ms().await + SECOND;
    broker.publish(Message::created("running")).await;
    assert!(wait_for_decision(&context, "running").await >= deadline);
    assert_eq!(broker.count_consumers(RELEASE_QUEUE).await, 0);

    worker.stop().await;
    context.create_order("stopped", 100).await;
    // The delay queue's dead letter, and the expired watch copy.
    wait_for_queue_depth(broker, &find_shadow_queue(broker, RELEASE_QUEUE).await, 2).await;
    wait_for_queue_depth(broker, RELEASE_QUEUE, 2).await;
    let _worker = start_shadow_worker(&context).await;
    wait_for_decision(&context, "stopped").await;
    for id in ["running", "stopped"] {
        let delivery = broker.wait_for_message(RELEASE_QUEUE).await;
        assert_eq!((delivery.data, delivery.redelivered), (Message::created(id).body, false));
    }
    assert!(broker.try_get_message(RELEASE_QUEUE).await.is_none());

    // The shop's consumer is no problem until going live.
    let channel = broker.get_channel().await;
    let consume = channel.basic_consume(RELEASE_QUEUE.into(), "shop".into(), Default::default(), Default::default());
    let _consumer = consume.await.unwrap();
    context.program.run("doctor").await;
    assert!(context.program.try_run("doctor --live").await.stdout.contains("consumers that are not workers"));
}

#[tokio::test]
async fn dead_letters_that_cannot_be_copied_are_replaced_by_the_queues_ttl_and_no_binding_is_added() {
    let context = TestContext::new(Engine::Sqlite).await;
    let broker = context.broker();
    declare_shop_queues(broker, SECOND, ("", RELEASE_QUEUE)).await;
    let _worker = start_shadow_worker(&context).await;
    context.db.insert_order("A1", &[]).await;
    let deadline = context.db.now_ms().await + SECOND;
    broker.publish(Message::created("A1")).await;
    assert!(wait_for_decision(&context, "A1").await >= deadline);
    assert_eq!(broker.get(&format!("bindings/{{vhost}}/e/{EXCHANGE}/q/{RELEASE_QUEUE}")).await, json!([]));
}

#[tokio::test]
async fn a_shop_without_queues_gets_none_but_the_shadows_and_those_expire_after_it_stops() {
    let context = TestContext::new(Engine::Sqlite).await.with_config("broker.shadow_expiry = '3s'");
    let (broker, worker) = (context.broker(), start_shadow_worker(&context).await);
    let deadline = context.create_order("A1", SECOND).await;
    assert!(wait_for_decision(&context, "A1").await >= deadline);
    let expected = [find_shadow_queue(broker, RELEASE_QUEUE).await, find_shadow_queue(broker, WATCH_QUEUE).await];
    assert_eq!(list_queues(broker).await, expected);

    worker.kill();
    wait_until_equal("the queues", async || list_queues(broker).await, [""; 0]).await;
}

#[tokio::test]
async fn an_existing_watch_queue_is_consumed_so_that_its_copies_do_not_reach_the_shop() {
    let context = TestContext::new(Engine::Sqlite).await;
    context.program.run("topology --apply").await;
    let (broker, worker) = (context.broker(), start_shadow_worker(&context).await);
    assert_eq!(worker.find_log_entries("watch queue exists").len(), 1);
    assert_eq!((broker.count_consumers(WATCH_QUEUE).await, broker.count_consumers(RELEASE_QUEUE).await), (1, 0));
    context.create_order("A1", SECOND).await;
    wait_for_decision(&context, "A1").await;
    wait_for_next_check(&context, "A1").await;
    wait_for_queue_depth(broker, RELEASE_QUEUE, 1).await;
}

#[tokio::test]
async fn the_documented_broker_permissions_suffice() {
    let mut context = TestContext::new(Engine::Sqlite).await;
    declare_shop_queues(context.broker(), HOUR, (EXCHANGE, RELEASE_KEY)).await;
    let account = context.broker().create_account(
        r"\.shadow\.|^order\.delay\.queue$",
        r"\.shadow\.|^amq\.default$",
        r"\.shadow\.|^order-event-exchange$",
    );
    context.program = context.program.with_env("AMQP_URL", &account.await);
    let _worker = start_shadow_worker(&context).await;
    let deadline = context.create_order("A1", SECOND).await;
    assert!(wait_for_decision(&context, "A1").await >= deadline);
}

#[tokio::test]
async fn a_watch_queue_without_a_recorded_owner_is_not_consumed() {
    let context = TestContext::new(Engine::Sqlite).await;
    let broker = context.broker();
    // A 0.1.0 worker creates its watch queue, and records no owner.
    declare_shop_queues(broker, HOUR, (EXCHANGE, RELEASE_KEY)).await;
    broker.declare_queue(WATCH_QUEUE, json!({})).await;
    broker.bind(WATCH_QUEUE, EXCHANGE, CREATE_KEY).await;
    let _worker = start_shadow_worker(&context).await;
    assert_eq!(broker.count_consumers(WATCH_QUEUE).await, 0);
    context.create_order("A1", HOUR).await;
    context.wait_for_due_time("A1").await;
    wait_for_queue_depth(broker, WATCH_QUEUE, 1).await;
}

#[tokio::test]
async fn each_missing_broker_permission_is_refused_with_the_permissions_of_shadow_mode() {
    let context = TestContext::new(Engine::Sqlite).await;
    declare_shop_queues(context.broker(), HOUR, (EXCHANGE, RELEASE_KEY)).await;
    // The refused operations are declare, bind and consume.
    for (configure, read) in [("^$", ".*"), (".*", r"\.shadow\."), (".*", "^order-event-exchange$")] {
        let account = context.broker().create_account(configure, ".*", read).await;
        let output = context.program.with_env("AMQP_URL", &account).try_run("run --shadow").await;
        output.assert_failed(2, "configure, write and read");
        assert!(!format!("{output:?}").contains("topology --apply"), "{output:#?}");
    }
}

#[tokio::test]
async fn a_refused_bind_of_an_existing_shadow_queue_is_an_error() {
    let context = TestContext::new(Engine::Sqlite).await;
    start_shadow_worker(&context).await.stop().await;
    let account = context.broker().create_account(".*", ".*", r"\.shadow\.").await;
    let worker = context.program.with_env("AMQP_URL", &account).with_run_flag("--shadow").spawn();
    assert_eq!(worker.wait_for_exit().await.code(), Some(2));
    assert!(worker.read_output().contains("order-event-exchange"));
}
