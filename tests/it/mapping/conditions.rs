//! The mapping's conditions define which orders are unpaid, and are evaluated under the order's row lock.

use super::*;

on_every_engine!(
    order_excluded_by_the_condition_is_not_released,
    order_on_hold_is_released_once_the_hold_ends_unpaid,
    cancel_that_leaves_the_order_unpaid_restores_no_stock,
);
on_servers!(payment_row_written_under_the_orders_lock_is_never_missed);

async fn create_shop_with_payments(engine: Engine) -> TestContext {
    let columns = "on_delivery integer DEFAULT 0, deposit integer DEFAULT 0";
    let mapping = "orders.unpaid = '''state = 101 AND on_delivery = 0 AND deposit = 0
        AND NOT EXISTS (SELECT 1 FROM payment WHERE payment.sale_no = sale.no)'''";
    let context = create_shop_with_columns(engine, columns, mapping).await;
    let payments = "CREATE TABLE payment (sale_no bigint PRIMARY KEY)";
    context.db.execute(payments).await;
    context
}

async fn order_excluded_by_the_condition_is_not_released(engine: Engine) {
    let context = create_shop_with_payments(engine).await;
    insert_sale(&context, "1", "has a payment", &[]).await;
    insert_sale(&context, "2", "cash on delivery", &[("on_delivery", "1")]).await;
    insert_sale(&context, "3", "part-paid", &[("deposit", "5")]).await;
    insert_sale(&context, "4", "unknown", &[("deposit", "NULL")]).await;
    insert_sale(&context, "5", "unpaid", &[]).await;
    context.db.execute("INSERT INTO payment VALUES (1)").await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2", "3", "4", "5"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["unpaid"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

/// Each payment commits about when the worker locks its order, and does not update the order's row. A worker that
/// evaluated the subquery in its locking statement would miss some of the payments.
async fn payment_row_written_under_the_orders_lock_is_never_missed(engine: Engine) {
    let context = create_shop_with_payments(engine).await;
    let worker = context.start_worker().await;

    for no in (1..=40).map(|no| no.to_string()) {
        insert_sale(&context, &no, &no, &[]).await;
        let payment_sql = format!("SELECT 1 FROM sale WHERE no = {no} FOR UPDATE; INSERT INTO payment VALUES ({no})");
        let payment = context.db.begin(&payment_sql).await;
        context.broker().publish(Message::direct(&no)).await;
        let jitter = std::time::Duration::from_millis(fastrand::u64(0..10));
        tokio::time::sleep(jitter).await;
        payment.commit().await;
    }

    worker.wait_for_evaluations(40, &["settled"]).await;
    assert!(list_cancelled_labels(&context).await.is_empty());
}

async fn order_on_hold_is_released_once_the_hold_ends_unpaid(engine: Engine) {
    let mapping = "orders.hold = 'busy = 1'\nrelease.park_after = '1s'";
    let context = create_shop_with_columns(engine, "busy integer DEFAULT 1", mapping).await;
    insert_sale(&context, "1", "ends paid", &[]).await;
    insert_sale(&context, "2", "ends unpaid", &[]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2"]).await;
    // A hold is not a failure, so it may last longer than `release.park_after`.
    context.db.wait_until_time(context.db.now_ms().await + 2 * SECOND).await;
    assert!(list_cancelled_labels(&context).await.is_empty());
    let end_holds = "UPDATE sale SET busy = 0, state = CASE no WHEN 1 THEN 201 ELSE state END";
    context.db.execute(end_holds).await;

    worker.wait_for_evaluations(1, &["settled"]).await;
    worker.wait_for_evaluations(1, &["release"]).await;
    assert_eq!(list_cancelled_labels(&context).await, ["ends unpaid"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

async fn cancel_that_leaves_the_order_unpaid_restores_no_stock(engine: Engine) {
    let mapping = "orders.cancel = 'closed = 1'\nrelease.park_after = '1s'";
    let context = create_shop_with_columns(engine, "closed integer DEFAULT 0", mapping).await;
    insert_sale(&context, "1", "1", &[]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1"]).await;

    let reason = context.wait_for_parked(1).await[0]["reason"].to_string();
    assert!(reason.contains("orders.cancel"), "{reason}");
    assert_eq!(context.db.query_value("SELECT closed FROM sale").await, "0");
    assert_eq!(get_stock_amounts(&context).await, ["8", "8"]);
}
