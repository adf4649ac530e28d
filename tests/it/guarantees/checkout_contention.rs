//! The worker yields locks to checkout transactions, adopts existing queues unchanged, and needs few privileges.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::*;

on_servers!(
    checkout_with_the_opposite_lock_order_does_not_fail,
    orders_are_released_under_continuous_stock_contention,
    worker_needs_no_privilege_to_create_tables_or_queues,
);

fn decrement_stock_sql(sku: &str) -> String {
    format!("UPDATE inventory SET available = available - 1 WHERE sku = '{sku}'")
}

async fn checkout_with_the_opposite_lock_order_does_not_fail(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    let ids = context.db.insert_orders(20, &[("A", 2), ("B", 1)]).await;
    let mut checkout = context.db.begin(&decrement_stock_sql("B")).await;

    let messages = ids.iter().map(|id| Message::direct(id));
    context.broker().publish_all(messages).await;
    worker.wait_for_evaluations(1, &["wait"]).await;
    checkout.execute(&decrement_stock_sql("A")).await;
    checkout.commit().await;

    context.db.wait_for_cancellations(20).await;
    assert_eq!(context.db.get_stock("A").await, (49, 0));
    assert_eq!(context.db.get_stock("B").await, (29, 0));
}

async fn orders_are_released_under_continuous_stock_contention(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    let ids = context.db.insert_orders(50, &[("A", 2), ("B", 1)]).await;
    let (sold, released) = (Cell::new(0), Cell::new(false));

    let checkouts = async || {
        let mut session = context.db.get_session().await;
        while !released.get() {
            for statement in ["BEGIN", &decrement_stock_sql("B"), &decrement_stock_sql("A"), "COMMIT"] {
                session.execute(statement).await;
            }
            sold.set(sold.get() + 1);
        }
    };
    let releases = async {
        wait_until("checkouts to begin", async || sold.get() > 10).await;
        let messages = ids.iter().map(|id| Message::direct(id));
        context.broker().publish_all(messages).await;
        context.db.wait_for_cancellations(50).await;
        released.set(true);
    };
    tokio::join!(join_all((0..4).map(|_| checkouts())), releases);

    assert_eq!(context.db.get_stock("A").await, (110 - sold.get(), 0));
    assert_eq!(context.db.get_stock("B").await, (60 - sold.get(), 0));
}

async fn worker_needs_no_privilege_to_create_tables_or_queues(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.program.run("topology --apply").await;
    context.subscribe_to_events().await;
    let (user, database) = (unique_name(), &context.db.name);
    let grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON";
    let account = match engine {
        Engine::Postgres => {
            format!("CREATE ROLE {user} LOGIN PASSWORD '{user}'; {grant} ALL TABLES IN SCHEMA public TO {user}")
        }
        _ => format!("CREATE USER {user} IDENTIFIED BY '{user}'; {grant} {database}.* TO {user}"),
    };
    context.db.execute(&account).await;
    let login = json!({"password": user, "tags": ""});
    context.broker().put(&format!("users/{user}"), login).await;
    let permissions = json!({
        "configure": "^$",
        "write": format!("^{EXCHANGE}$"),
        "read": format!("^({WATCH_QUEUE}|{RELEASE_QUEUE})$"),
    });
    let path = format!("permissions/{{vhost}}/{user}");
    context.broker().put(&path, permissions).await;

    let restricted_program = (context.program)
        .with_env("DATABASE_URL", &with_credentials(&context.db.url, &user))
        .with_env("AMQP_URL", &with_credentials(&context.broker().url, &user));
    let _worker = restricted_program.start_worker().await;

    context.create_order("long", HOUR).await;
    let deadline = context.create_order("short", SECOND).await;
    context.db.assert_released_after("short", deadline).await;
    assert_eq!(context.wait_for_event().await["order_id"], "short");
}

#[tokio::test]
async fn existing_queues_are_adopted_unchanged() {
    let context = TestContext::new(Engine::Postgres).await.with_config(
        "[broker]
         exchange = 'shop.wait'
         create_key = 'placed'
         delay_queue = 'waiting'
         watch_queue = 'watching'
         release_exchange = 'shop.due'
         release_key = 'overdue'
         release_queue = 'cancelling'",
    );
    let broker = context.broker();
    let arguments = json!({
        "x-dead-letter-exchange": "shop.due",
        "x-dead-letter-routing-key": "overdue",
        "x-message-ttl": 2 * SECOND,
        "x-queue-type": "classic",
    });
    broker.declare_exchange("shop.wait", "direct").await;
    broker.declare_exchange("shop.due", "direct").await;
    broker.declare_queue("waiting", arguments.clone()).await;
    broker.bind("waiting", "shop.wait", "placed").await;

    let _worker = context.start_worker().await;

    let waiting = broker.get("queues/{vhost}/waiting").await;
    assert_eq!(waiting["arguments"], arguments);
    // A classic queue that dead-letters to a quorum queue loses the messages that expire while the broker is down.
    let cancelling = broker.get("queues/{vhost}/cancelling").await;
    assert_eq!(cancelling["type"], "classic");

    context.db.insert_order("A1", &[("A", 2)]).await;
    let deadline = context.db.now_ms().await + 2 * SECOND;
    let without_ttl = Message::created("A1").with_route("shop.wait", "placed");
    broker.publish(without_ttl).await;
    context.db.assert_released_after("A1", deadline).await;
}

#[tokio::test]
async fn default_queues_have_at_least_once_dead_lettering_and_no_delivery_limit() {
    let context = TestContext::empty(Engine::Postgres).await;

    let _worker = context.start_worker().await;

    for name in [DELAY_QUEUE, WATCH_QUEUE, RELEASE_QUEUE] {
        let queue = context.broker().get(&format!("queues/{{vhost}}/{name}")).await;
        let arguments = &queue["arguments"];
        assert_eq!(queue["type"], "quorum", "{name}");
        if name != RELEASE_QUEUE {
            assert_eq!(arguments["x-dead-letter-strategy"], "at-least-once");
            assert_eq!(arguments["x-overflow"], "reject-publish");
        }
        if name != DELAY_QUEUE {
            assert_eq!(arguments["x-delivery-limit"], i32::MAX, "{name}");
        }
    }
}
