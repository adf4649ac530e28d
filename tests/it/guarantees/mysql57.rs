//! What MySQL 5.7 does differently: it has no `SKIP LOCKED`, no expression defaults, and reuses auto-increment ids.

use crate::harness::*;
use crate::outbox::webhook::{TABLE, add_endpoint, cancel_new_order};

#[tokio::test]
async fn open_payments_delay_only_their_own_orders() {
    let context = TestContext::new(Engine::Mysql57).await;
    let ids = context.db.insert_orders(100, &[("A", 1)]).await;
    let paying = "id IN ('O1', 'O10', 'O100', 'O50', 'O51', 'O99')";
    let payment =
        context.db.begin(&format!("UPDATE orders FORCE INDEX (PRIMARY) SET status = 'paid' WHERE {paying}")).await;
    context.program.run("topology --apply").await;
    context.broker().publish_all(ids.iter().map(|id| Message::direct(id))).await;

    let _worker = context.start_worker().await;

    context.db.wait_for_cancellations(94).await;
    payment.commit().await;
    assert_eq!(context.db.count_rows(&format!("orders WHERE {paying} AND status = 'paid'")).await, 6);
    assert_eq!(context.db.get_stock("A").await.1, 6);
}

/// Each locked row is probed on a second connection. Together that takes longer than a transaction may be idle.
#[tokio::test]
async fn thousands_of_locked_stock_rows_delay_only_their_order() {
    let context = TestContext::new(Engine::Mysql57).await;
    let db = &context.db;
    let skus: Vec<_> = (0..1500).map(|index| format!("S{index}")).collect();
    let format_rows = |values: &str| Vec::from_iter(skus.iter().map(|sku| format!("('{sku}', {values})"))).join(", ");
    db.insert_order("A1", &[("A", 2)]).await;
    db.insert_order("A2", &[("B", 2)]).await;
    db.execute(&format!("INSERT INTO inventory (sku, available, reserved) VALUES {}", format_rows("0, 1"))).await;
    db.execute(&format!("INSERT INTO order_items (sku, order_id, quantity) VALUES {}", format_rows("'A2', 1"))).await;
    db.execute("UPDATE orders SET expires_at = UTC_TIMESTAMP(6)").await;
    let import =
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN; UPDATE inventory SET available = 5 WHERE sku >= 'S'";
    let mut session = db.get_session().await;
    session.execute(import).await;

    let _worker = context.start_worker().await;

    db.wait_for_cancellation("A1").await;
    assert_eq!(db.get_status("A2").await, "pending");
}

/// The checkout holds a stock row and waits for the order. Even the shortest wait for that row would be a deadlock.
#[tokio::test]
async fn release_does_not_request_a_row_of_a_checkout_that_waits_for_it() {
    let context = TestContext::new(Engine::Mysql57).await;
    let (db, gate) = (&context.db, &context.db.name);
    // The release reads the lines, and so waits at the gate, after it locks the order and before it locks the stock.
    let mapping = include_str!("../../../config/built-in.toml").replace(
        "FROM order_items",
        &format!("FROM order_items WHERE GET_LOCK('{gate}', 60) + RELEASE_LOCK('{gate}')"),
    );
    let _worker = context.program.with_config(&mapping).with_config("database.time_zone = 'UTC'").start_worker().await;
    db.insert_order("A1", &[("A", 2)]).await;
    let available = db.get_stock("A").await.0;
    let mut gatekeeper = db.begin(&format!("DO GET_LOCK('{gate}', 60)")).await;
    let mut checkout = db.begin("UPDATE inventory SET available = available - 1 WHERE sku = 'A'").await;
    let wait_for_session = async |condition: &str| {
        let sessions = format!("information_schema.processlist WHERE db = '{gate}' AND {condition}");
        wait_until(condition, async || db.count_rows(&sessions).await > 0).await;
    };
    context.broker().publish(Message::direct("A1")).await;
    wait_for_session("state = 'User lock'").await;

    let open_gate = async {
        wait_for_session("state = 'updating' AND info LIKE 'UPDATE orders%'").await;
        gatekeeper.execute(&format!("DO RELEASE_LOCK('{gate}')")).await;
    };
    tokio::join!(checkout.execute("UPDATE orders SET status = status WHERE id = 'A1'"), open_gate);
    checkout.commit().await;

    db.wait_for_cancellation("A1").await;
    assert_eq!(db.get_stock("A").await, (available + 1, 0));
}

#[tokio::test]
async fn creation_time_does_not_depend_on_the_sessions_time_zone() {
    let context = TestContext::without_broker(Engine::Mysql57).await;
    let before = context.db.now_ms().await;

    let mut session = context.db.get_session().await;
    session.execute("SET time_zone = '-08:00'; INSERT INTO orders (id) VALUES ('A1')").await;

    assert!((before..=context.db.now_ms().await).contains(&context.db.get_order_time("A1", "created_at").await));
}

#[tokio::test]
async fn delivery_does_not_delete_a_newer_outbox_row_with_the_same_id() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Mysql57).await).await;
    cancel_new_order(&context, "A1").await;
    let worker = context.start_worker().await;
    let request = endpoint.wait_for_request().await;

    // As if another worker had delivered the row, the server had restarted, and a release had got the same id.
    let replace = format!("UPDATE {TABLE} SET at = at + 1, claimed_until = NULL, last_error = 'parked'");
    context.db.execute(&replace).await;
    request.respond(200, "");
    cancel_new_order(&context, "A2").await;
    endpoint.wait_for_request().await.respond(200, "");
    worker.stop().await;

    assert_eq!(context.db.count_rows(&format!("{TABLE} WHERE last_error = 'parked'")).await, 1);
}
