//! A release restores the order's reserved stock, and never more.

use crate::harness::*;

on_every_engine!(
    lines_of_the_same_sku_are_summed,
    batch_with_too_many_lines_for_one_transaction_is_released_whole,
    deleted_stock_row_is_recorded_and_the_rest_is_restored,
    restock_is_capped_at_the_reserved_count_and_the_shortfall_is_logged,
    orders_sharing_a_short_reservation_restore_it_only_once,
);

async fn release_orders(context: &TestContext, ids: &[&str]) {
    let messages = ids.iter().map(|id| Message::created(id).with_ttl(0));
    context.broker().publish_all(messages).await;
    for id in ids {
        context.db.wait_for_cancellation(id).await;
    }
}

async fn assert_shortfall(context: &TestContext, id: &str, sku: &str) {
    let shortfalls = context.get_log_details(id, "shortfall").await;
    assert_eq!(shortfalls.len(), 1, "{id}: {shortfalls:?}");
    let detail = shortfalls[0].to_string();
    assert!(detail.contains(&format!("\"{sku}\"")), "{detail}");
}

async fn lines_of_the_same_sku_are_summed(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("equal", &[("A", 2), ("A", 2)]).await;
    context.db.insert_order("unequal", &[("A", 2), ("A", 3)]).await;
    context.db.insert_order("empty", &[]).await;

    release_orders(&context, &["equal"]).await;
    assert_eq!(context.db.get_stock("A").await, (5, 5));
    release_orders(&context, &["unequal", "empty"]).await;
    assert_eq!(context.db.get_stock("A").await, (10, 0));
    let shortfalls = "order_release_log WHERE kind = 'shortfall'";
    assert_eq!(context.db.count_rows(shortfalls).await, 0);
}

async fn deleted_stock_row_is_recorded_and_the_rest_is_restored(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("A1", &[("A", 2), ("B", 1)]).await;
    context.db.execute("DELETE FROM inventory WHERE sku = 'B'").await;

    release_orders(&context, &["A1"]).await;

    assert_eq!(context.db.query_lines("SELECT * FROM inventory").await, ["A 10 0"]);
    assert_shortfall(&context, "A1", "B").await;
}

async fn restock_is_capped_at_the_reserved_count_and_the_shortfall_is_logged(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    for (sku, reserved, expected) in [("short", "1", (9, 0)), ("null", "NULL", (8, 0)), ("negative", "-3", (8, -3))] {
        let id = format!("for-{sku}");
        context.db.insert_order(&id, &[(sku, 2)]).await;
        let stock = format!("INSERT INTO inventory VALUES ('{sku}', 8, {reserved})");
        context.db.execute(&stock).await;

        release_orders(&context, &[&id]).await;

        assert_eq!(context.db.get_stock(sku).await, expected, "{sku}");
        assert_shortfall(&context, &id, sku).await;
    }
}

async fn orders_sharing_a_short_reservation_restore_it_only_once(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    let ids = ["A1", "A2", "A3"];
    let insert_sql = Database::insert_orders_sql(&ids, &[("A", 2)]);
    context.db.execute_transaction(&insert_sql).await;
    context.db.execute("UPDATE inventory SET reserved = 3 WHERE sku = 'A'").await;

    release_orders(&context, &ids).await;

    assert_eq!(context.db.get_stock("A").await, (7, 0));
    let shortfalls = "order_release_log WHERE kind = 'shortfall'";
    assert_eq!(context.db.count_rows(shortfalls).await, 2);
}

async fn batch_with_too_many_lines_for_one_transaction_is_released_whole(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    context.db.insert_orders(200, &[("A", 1); 80]).await;
    context.db.execute(&format!("UPDATE orders SET expires_at = {}", engine.now_plus_sql(-SECOND))).await;

    assert_eq!(context.program.run_json("sweep").await["released"], 200);
    assert_eq!(context.db.get_stock("A").await, (16_010, 0));
}
