//! A backlog uses the batched fast paths, with the same result as releasing each order individually.

use crate::harness::*;

on_every_engine!(backlog_handles_paid_extended_deleted_and_shortfall_orders);
on_servers!(
    backlog_skips_locked_orders,
    backlog_skips_stock_locked_by_a_checkout,
    workers_share_a_backlog,
    release_proceeds_while_another_worker_holds_the_state_row_lock
);

/// Large enough that the worker reaches its maximum batch size well before the end.
const ORDER_COUNT: usize = 6000;

/// Inserts `ORDER_COUNT` orders for one unit of SKU A each, and publishes their messages to the release queue.
async fn create_backlog(engine: Engine) -> (TestContext, Vec<String>) {
    let context = TestContext::new(engine).await;
    context.db.execute(&format!("UPDATE inventory SET available = {ORDER_COUNT} WHERE sku = 'A'")).await;
    let ids: Vec<_> = (0..ORDER_COUNT).map(|n| format!("O{n:05}")).collect();
    context.db.execute_transaction(&Database::insert_orders_sql(&ids, &[("A", 1)])).await;
    context.program.run("topology --apply").await;
    context.broker().publish_all(ids.iter().map(|id| Message::direct(id))).await;
    (context, ids)
}

fn insert_line_sql(id: &str, sku: &str, quantity: i64) -> String {
    format!("INSERT INTO order_items (order_id, sku, quantity) VALUES ('{id}', '{sku}', {quantity})")
}

async fn backlog_handles_paid_extended_deleted_and_shortfall_orders(engine: Engine) {
    let (context, ids) = create_backlog(engine).await;
    let (paid, extended, deleted, orphan, short) = (&ids[3000], &ids[3001], &ids[3002], &ids[3600], &ids[5990]);
    context.db.execute_transaction(&Database::pay_order_sql(paid, ("A", 1))).await;
    context.db.set_deadline(extended, HOUR).await;
    context.db.execute(&format!("DELETE FROM orders WHERE id = '{deleted}'")).await;
    context.db.execute(&insert_line_sql(orphan, "gone", 1)).await;
    context.db.execute("INSERT INTO inventory (sku, available, reserved) VALUES ('short', 0, 1)").await;
    context.db.execute(&insert_line_sql(short, "short", 2)).await;

    let _worker = context.start_worker().await;

    context.db.wait_for_cancellations(ORDER_COUNT as i64 - 3).await;
    assert_eq!([context.db.get_status(paid).await, context.db.get_status(extended).await], ["paid", "pending"]);
    assert_eq!(context.db.get_stock("A").await, (ORDER_COUNT as i64 - 3, 2));
    assert_eq!(context.db.get_stock("short").await, (1, 0));
    let shortfalls = "SELECT order_id FROM order_release_log WHERE kind = 'shortfall' ORDER BY order_id";
    assert_eq!(context.db.query_lines(shortfalls).await, [orphan.as_str(), short]);
    let timer_ids_sql = "SELECT order_id FROM order_release_timers ORDER BY order_id";
    wait_until("the remaining timers", async || {
        context.db.query_lines(timer_ids_sql).await == [extended.as_str(), deleted]
    })
    .await;
}

async fn backlog_skips_locked_orders(engine: Engine) {
    let (context, ids) = create_backlog(engine).await;
    let (paying, touched) = (&ids[4000], &ids[5000]);
    let payment = context.db.begin(&format!("UPDATE orders SET status = 'paid' WHERE id = '{paying}'")).await;
    let noop_update = context.db.begin(&format!("UPDATE orders SET status = 'pending' WHERE id = '{touched}'")).await;

    let _worker = context.start_worker().await;

    context.db.wait_for_cancellations(ORDER_COUNT as i64 - 2).await;
    payment.commit().await;
    noop_update.commit().await;
    context.db.wait_for_cancellation(touched).await;
    wait_until("the timers to be deleted", async || context.db.count_rows("order_release_timers").await == 0).await;
    assert_eq!(context.db.get_status(paying).await, "paid");
    assert_eq!(context.db.get_stock("A").await, (ORDER_COUNT as i64 - 1, 1));
}

async fn backlog_skips_stock_locked_by_a_checkout(engine: Engine) {
    let (context, ids) = create_backlog(engine).await;
    // The worker is at its maximum batch size by the first of these orders, and every later batch contains one.
    let blocked_ids: Vec<_> = ids[3000..].iter().step_by(100).collect();
    context
        .db
        .execute(&format!("UPDATE inventory SET available = 0, reserved = {} WHERE sku = 'B'", blocked_ids.len()))
        .await;
    context.db.execute(&blocked_ids.iter().map(|id| insert_line_sql(id, "B", 1)).collect::<Vec<_>>().join("; ")).await;
    let checkout = context.db.begin("UPDATE inventory SET available = available + 1 WHERE sku = 'B'").await;

    let _worker = context.start_worker().await;

    context.db.wait_for_cancellations((ORDER_COUNT - blocked_ids.len()) as i64).await;
    checkout.commit().await;
    context.db.wait_for_cancellations(ORDER_COUNT as i64).await;
    assert_eq!(context.db.get_stock("A").await, (ORDER_COUNT as i64, 0));
    assert_eq!(context.db.get_stock("B").await, (blocked_ids.len() as i64 + 1, 0));
}

async fn workers_share_a_backlog(engine: Engine) {
    let (context, _) = create_backlog(engine).await;

    let _workers = tokio::join!(context.start_worker(), context.start_worker(), context.start_worker());

    context.db.wait_for_cancellations(ORDER_COUNT as i64).await;
    assert_eq!(context.db.get_stock("A").await, (ORDER_COUNT as i64, 0));
}

async fn release_proceeds_while_another_worker_holds_the_state_row_lock(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    let _state_lock = context.db.begin("SELECT id FROM order_release_state FOR UPDATE").await;

    context.create_order("A1", 0).await;

    context.db.wait_for_cancellation("A1").await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}
