//! An order is released only if it is unpaid under its row lock.

use crate::harness::*;

on_every_engine!(
    paid_order_is_not_released,
    order_that_the_shop_cancelled_is_not_restocked_again,
    payment_after_the_release_is_too_late_and_changes_nothing,
);
on_servers!(open_payment_determines_its_orders_outcome_and_blocks_no_other);

async fn paid_order_is_not_released(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    context.db.execute_transaction(&Database::pay_order_sql("A1", ("A", 2))).await;

    context.publish_order_created("A1", 100).await;
    worker.wait_for_evaluations(1, &["settled", "dead_letter"]).await;

    assert_eq!(context.db.get_status("A1").await, "paid");
    assert_eq!(context.db.get_stock("A").await, (8, 0));
    let timers = async || context.db.count_rows("order_release_timers").await;
    wait_until_equal("the number of timers", timers, 0).await;
}

async fn order_that_the_shop_cancelled_is_not_restocked_again(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.db.insert_order("other", &[("A", 2)]).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let own_cancel = "UPDATE orders SET status = 'cancelled' WHERE id = 'A1';
        UPDATE inventory SET available = available + 2, reserved = reserved - 2 WHERE sku = 'A'";
    context.db.execute_transaction(own_cancel).await;

    context.publish_order_created("A1", 100).await;
    worker.wait_for_evaluations(1, &["settled", "dead_letter"]).await;

    assert_eq!(context.db.get_stock("A").await, (8, 2));
    assert_eq!(context.db.count_rows("cancellations").await, 1);
    assert!(context.get_log_details("A1", "released").await.is_empty());
}

async fn payment_after_the_release_is_too_late_and_changes_nothing(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.create_order("A1", 100).await;
    context.db.wait_for_cancellation("A1").await;

    let payment = context.program.try_run("order pay A1 --json").await;

    assert_eq!(payment.json()["outcome"], "too_late");
    assert_eq!(payment.code, Some(1));
    assert_eq!(context.db.get_status("A1").await, "cancelled");
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

async fn open_payment_determines_its_orders_outcome_and_blocks_no_other(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    context.db.execute("INSERT INTO inventory VALUES ('C', 10, 0)").await;
    let orders = [("commits", "A"), ("aborts", "B"), ("other", "C")];
    for (id, sku) in orders {
        context.db.insert_order(id, &[(sku, 2)]).await;
    }
    let commits = context.db.begin(&Database::pay_order_sql("commits", ("A", 2))).await;
    let aborts = context.db.begin(&Database::pay_order_sql("aborts", ("B", 2))).await;

    let messages = orders.map(|(id, _)| Message::created(id).with_ttl(100));
    context.broker().publish_all(messages).await;
    context.db.wait_for_cancellation("other").await;
    worker.wait_for_evaluations(2, &["wait", "dead_letter"]).await;
    commits.commit().await;
    aborts.rollback().await;

    context.db.wait_for_cancellation("aborts").await;
    let timers = async || context.db.count_rows("order_release_timers").await;
    wait_until_equal("the number of timers", timers, 0).await;
    assert_eq!(context.db.get_status("commits").await, "paid");
    assert_eq!(context.db.get_stock("A").await, (8, 0));
    assert_eq!(context.db.get_stock("B").await, (10, 0));
}

/// SQLite allows one writer at a time, so the worker waits for the payment's transaction.
#[tokio::test]
async fn open_payment_on_sqlite_wins_when_it_commits() {
    let context = TestContext::new(Engine::Sqlite).await;
    let worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let payment = context.db.begin(&Database::pay_order_sql("A1", ("A", 2))).await;

    let deadline = context.publish_order_created("A1", 100).await;
    context.db.wait_until_time(deadline + SECOND).await;
    payment.commit().await;

    worker.wait_for_evaluations(1, &["settled"]).await;
    assert_eq!(context.db.get_status("A1").await, "paid");
    assert_eq!(context.db.get_stock("A").await, (8, 0));
}
