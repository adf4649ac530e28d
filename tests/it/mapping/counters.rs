//! The counters that a release restores, and the contents of its event.

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use super::*;

on_every_engine!(
    stock_is_restored_only_to_its_own_warehouse,
    points_and_a_coupon_are_restored_with_the_stock,
    statement_runs_only_for_orders_that_met_its_condition_before_the_cancel,
    quantities_may_be_decimal,
    event_has_the_shops_own_key_headers_and_fields,
    tables_may_have_reserved_names_and_no_primary_key,
    keys_equal_under_the_collation_update_one_row,
);

async fn stock_is_restored_only_to_its_own_warehouse(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "").await;
    // Keys (1, 2) and (2, 1) must not also match (1, 1) and (2, 2).
    let extra_rows = "INSERT INTO shelf VALUES (2, 1, 8), (2, 2, 8);
                INSERT INTO sale_line VALUES (1, 2, 1, 3)";
    context.db.execute(extra_rows).await;
    insert_sale(&context, "1", "1", &[]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1"]).await;

    let stock_sql = "SELECT * FROM shelf ORDER BY product, depot";
    let expected = ["1 1 8", "1 2 10", "2 1 11", "2 2 8"];
    assert_eq!(context.db.query_lines(stock_sql).await, expected);
}

async fn points_and_a_coupon_are_restored_with_the_stock(engine: Engine) {
    let mapping = r#"
        orders.also = ["UPDATE coupon SET used = used - 1, note = 'at 12:30 :label' WHERE id = :coupon_id"]

        [restore.points]
        lines = "SELECT no AS order_id, buyer AS id, points AS quantity FROM sale"
        table = "buyer"
        key = ["id"]
        raise = "points"
        set = "refunded = 1""#;
    let columns = "buyer integer DEFAULT 1, points integer, coupon_id integer";
    let context = create_shop_with_columns(engine, columns, mapping).await;
    let tables = "
        CREATE TABLE buyer (id integer PRIMARY KEY, points integer, refunded integer);
        CREATE TABLE coupon (id integer PRIMARY KEY, used integer, note varchar(40));
        INSERT INTO buyer VALUES (1, 0, 0), (2, 5, 0);
        INSERT INTO coupon VALUES (1, 1, '-'), (2, 1, '-')";
    context.db.execute(tables).await;
    insert_sale(&context, "1", "1", &[("points", "30"), ("coupon_id", "2")]).await;
    insert_sale(&context, "2", "2", &[("points", "12")]).await;
    insert_sale(&context, "3", "3", &[("buyer", "2")]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2", "3"]).await;
    evaluate_orders(&context, &worker, &["1"]).await;

    let buyers = context.db.query_lines("SELECT * FROM buyer ORDER BY id").await;
    assert_eq!(buyers, ["1 42 1", "2 5 0"]);
    let coupons = context.db.query_lines("SELECT * FROM coupon ORDER BY id").await;
    assert_eq!(coupons, ["1 1 -", "2 0 at 12:30 :label"]);
    assert_eq!(get_stock_amounts(&context).await, ["8", "14"]);
}

async fn statement_runs_only_for_orders_that_met_its_condition_before_the_cancel(engine: Engine) {
    let mapping = r#"
        event.fields.label = "label"
        orders.also = [
            { when = "state = 101 AND points > 0", run = "INSERT INTO note VALUES (:no, 'points')" },
            "INSERT INTO note VALUES (:no, 'any')",
            { when = "no IN (SELECT sale_no FROM gift)", run = "INSERT INTO note VALUES (:no, 'gift')" },
        ]"#;
    let context = create_shop_with_columns(engine, "points integer", mapping).await;
    let tables = "
        CREATE TABLE note (sale_no bigint, kind varchar(40));
        CREATE TABLE gift (sale_no bigint);
        INSERT INTO gift VALUES (2)";
    context.db.execute(tables).await;
    insert_sale(&context, "1", "1", &[("points", "30")]).await;
    insert_sale(&context, "2", "2", &[("points", "0")]).await;
    insert_sale(&context, "3", "3", &[]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2", "3"]).await;

    let notes = context.db.query_lines("SELECT * FROM note ORDER BY 1, 2").await;
    assert_eq!(notes, ["1 any", "1 points", "2 any", "2 gift", "3 any"]);
}

async fn quantities_may_be_decimal(engine: Engine) {
    let amount_type = "decimal(12, 3)";
    let context = Tables { amount_type, ..DEFAULT_TABLES }.create(engine, "").await;
    insert_sale(&context, "1", "1", &[]).await;
    let fractional_lines = "INSERT INTO sale_line VALUES (1, 1, 2, 0.1), (1, 1, 2, 0.025)";
    context.db.execute(fractional_lines).await;
    context.subscribe_to_events().await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1"]).await;

    assert_eq!(get_stock_amounts(&context).await[1], "10.125");
    let items = json!([{"product": 1, "depot": 2, "quantity": 2.125}]);
    assert_eq!(context.wait_for_event().await["items"], items);
}

async fn event_has_the_shops_own_key_headers_and_fields(engine: Engine) {
    let mapping = "
        [event]
        routing_key = 'sale.closed'
        headers = { __TypeId__ = 'shop.SaleClosed' }
        fields = { saleSn = 'label', buyerId = 'buyer', note = 'note', shout = 'upper(label)' }";
    let context = create_shop_with_columns(engine, "buyer bigint, note varchar(40)", mapping).await;
    insert_sale(&context, "1", "sn-1", &[("buyer", "9007199254740993")]).await;
    let worker = context.start_worker().await;
    context.broker().subscribe(EXCHANGE, "sale.closed").await;

    evaluate_orders(&context, &worker, &["1"]).await;

    let delivery = context.broker().wait_for_message("sale.closed").await;
    let headers = delivery.properties.headers().as_ref().unwrap();
    let class = AMQPValue::LongString("shop.SaleClosed".into());
    assert_eq!(headers.inner().get("__TypeId__"), Some(&class));
    assert_eq!(*delivery.properties.delivery_mode(), Some(2));
    let event: Value = serde_json::from_slice(&delivery.data).unwrap();
    assert_eq!(event["saleSn"], "sn-1");
    assert_eq!(event["shout"], "SN-1");
    assert_eq!(event["buyerId"], 9_007_199_254_740_993_i64);
    assert_eq!(event.get("note"), Some(&Value::Null));
}

async fn tables_may_have_reserved_names_and_no_primary_key(engine: Engine) {
    let quote_identifiers = |sql: &str| sql.replace('`', engine.select_by_dialect("\"", "`", "\""));
    let mapping = quote_identifiers(
        "[orders]
         table = 'order'
         id = 'key'
         unpaid = '`check` = 0'
         cancel = '`check` = 1'

         [restore.stock]
         lines = 'SELECT `key` AS order_id, `group`, 2 AS quantity FROM `order`'
         table = 'table'
         key = ['group']
         lower = 'limit'",
    );
    let context = TestContext::empty(engine).await.with_config(&mapping);
    let tables = "CREATE TABLE `order` (`key` integer, `check` integer, `group` integer);
                  CREATE TABLE `table` (`group` integer, `limit` integer);
                  INSERT INTO `order` VALUES (1, 0, 7), (2, 0, 7);
                  INSERT INTO `table` VALUES (7, 4), (8, 4)";
    context.db.execute(&quote_identifiers(tables)).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["2"]).await;

    assert_eq!(
        context.db.query_lines(&quote_identifiers("SELECT * FROM `order` ORDER BY 1")).await,
        ["1 0 7", "2 1 7"]
    );
    assert_eq!(context.db.query_lines(&quote_identifiers("SELECT * FROM `table` ORDER BY 1")).await, ["7 2", "8 4"]);
}

async fn keys_equal_under_the_collation_update_one_row(engine: Engine) {
    let mapping = "[restore.stock]
        lines = 'SELECT order_id, sku, quantity FROM line'
        table = 'sku'
        key = ['sku']";
    let context = DEFAULT_TABLES.create(engine, mapping).await;
    if engine == Engine::Postgres {
        context.db.execute("CREATE EXTENSION citext").await;
    }
    let case_insensitive_type = engine.select_by_dialect("citext", "varchar(40)", "text COLLATE nocase");
    let tables = format!(
        "CREATE TABLE sku (sku {case_insensitive_type} PRIMARY KEY, amount integer);
         CREATE TABLE line (order_id bigint, sku varchar(40), quantity integer);
         INSERT INTO sku VALUES ('Tea', 0);
         INSERT INTO line VALUES (1, 'tea', 1), (1, 'TEA', 2), (2, 'Tea', 4)"
    );
    context.db.execute(&tables).await;
    insert_sale(&context, "1", "1", &[]).await;
    insert_sale(&context, "2", "2", &[]).await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2"]).await;

    // On MySQL 5.7, the probe of one spelling finds the row locked under another, which can defer the order once.
    context.db.wait_for_cancellations(2).await;
    assert_eq!(context.db.query_lines("SELECT * FROM sku").await, ["Tea 7"]);
}
