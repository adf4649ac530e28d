//! macrozheng/mall: its tables, queues and message bytes.

use serde_json::json;

use super::NOW;
use super::queues::{StartsFirst, declare_bound_queue, start_shop_and_worker};
use crate::harness::*;

const TABLES: &str = "
    CREATE TABLE oms_order (id bigint AUTO_INCREMENT PRIMARY KEY, order_sn varchar(64), member_id bigint NOT NULL,
        member_username varchar(64), coupon_id bigint, use_integration int, status int,
        delete_status int NOT NULL DEFAULT 0, create_time datetime) CHARSET = utf8mb3;
    CREATE TABLE oms_order_item (id bigint AUTO_INCREMENT PRIMARY KEY, order_id bigint, product_sku_id bigint,
        product_quantity int);
    CREATE TABLE pms_sku_stock (id bigint PRIMARY KEY, stock int, lock_stock int);
    CREATE TABLE ums_member (id bigint PRIMARY KEY, integration int);
    CREATE TABLE sms_coupon_history (id bigint PRIMARY KEY, coupon_id bigint, member_id bigint, use_status int,
        use_time datetime, KEY (member_id), KEY (coupon_id));
    INSERT INTO pms_sku_stock VALUES (98, 500, 8), (99, 500, NULL);
    INSERT INTO ums_member VALUES (1, 900), (2, NULL);
    INSERT INTO sms_coupon_history VALUES (1, 7, 2, 1, NULL), (2, 7, 1, 1, NULL), (3, 7, 1, 1, NULL)";

async fn declare_topology(broker: &Broker) {
    broker.declare_exchange("mall.order.direct", "direct").await;
    broker.declare_exchange("mall.order.direct.ttl", "direct").await;
    declare_bound_queue(broker, "mall.order.cancel", json!({}), "mall.order.direct", "mall.order.cancel").await;
    let arguments =
        json!({"x-dead-letter-exchange": "mall.order.direct", "x-dead-letter-routing-key": "mall.order.cancel"});
    declare_bound_queue(broker, "mall.order.cancel.ttl", arguments, "mall.order.direct.ttl", "mall.order.cancel.ttl")
        .await;
}

/// Builds the shop's message. The last 8 bytes of a serialized `java.lang.Long` are its value.
fn build_message(id: i64, ttl: i64) -> Message {
    let sample = include_bytes!("../../samples/long-738529527931269425.ser");
    let body = [&sample[..sample.len() - 8], &id.to_be_bytes()].concat();
    let mut message =
        Message::with_body(body).with_ttl(ttl).with_route("mall.order.direct.ttl", "mall.order.cancel.ttl");
    message.properties = message.properties.with_content_type("application/x-java-serialized-object".into());
    message
}

async fn assert_orders_are_closed_and_all_counters_restored(context: TestContext, first: StartsFirst) {
    let context = context.with_config(include_str!("../../../config/mall.toml"));
    context.db.execute(TABLES).await;
    context.db.install_audit_trigger("oms_order", "NEW.id", "NEW.status = 4").await;
    let worker = start_shop_and_worker(&context, first, declare_topology).await;
    context.broker().subscribe("mall.order.direct", "order.released").await;

    let orders = format!(
        "INSERT INTO oms_order VALUES (1, 'waits', 1, 'ann', NULL, NULL, 0, 0, {NOW}),
             (2, 'coupon', 1, 'ann', 7, 100, 0, 0, {NOW}), (3, 'plain', 2, '小明', NULL, NULL, 0, 0, {NOW}),
             (4, 'paid', 1, 'ann', 7, 100, 1, 0, {NOW}), (5, 'deleted', 1, 'ann', 7, 100, 0, 1, {NOW});
         INSERT INTO oms_order_item (order_id, product_sku_id, product_quantity)
             VALUES (1, 98, 1), (2, 98, 2), (3, 98, 3), (3, 99, 1), (4, 98, 1), (5, 98, 2)"
    );
    context.db.execute_transaction(&orders).await;
    let deadline = context.db.now_ms().await + 2 * SECOND;
    let ttl = |id| if id == 1 { 2 * HOUR } else { 2 * SECOND };
    context.broker().publish_all((1..=5).map(|id| build_message(id, ttl(id)))).await;

    for id in ["2", "3"] {
        context.db.assert_released_after(id, deadline).await;
    }
    worker.wait_for_evaluations(2, &["settled"]).await;
    assert_eq!(context.db.query_lines("SELECT status FROM oms_order ORDER BY id").await, ["0", "4", "4", "1", "0"]);
    let stock = "SELECT stock, coalesce(lock_stock, 0) FROM pms_sku_stock ORDER BY id";
    assert_eq!(context.db.query_lines(stock).await, ["500 3", "500 0"]);
    assert_eq!(
        context.db.query_lines("SELECT coalesce(integration, 0) FROM ums_member ORDER BY id").await,
        ["1000", "0"]
    );
    assert_eq!(context.db.query_lines("SELECT use_status FROM sms_coupon_history ORDER BY id").await, ["1", "0", "1"]);
    let mut members = [context.wait_for_event().await, context.wait_for_event().await]
        .map(|event| event["memberUsername"].to_string());
    members.sort();
    assert_eq!(members, ["\"ann\"", "\"小明\""]);
    assert_eq!(context.db.count_rows("order_release_outbox_redis").await, 0);
}

#[tokio::test]
async fn member_is_evicted_from_redis_only_if_points_are_refunded() {
    let (mut context, redis) = tokio::join!(TestContext::empty(Engine::Mysql), Redis::start("redis"));
    context.program = redis.configure_program(&context.program).with_config(include_str!("../../../config/mall.toml"));
    context.db.execute(TABLES).await;
    let orders = format!(
        "INSERT INTO oms_order VALUES (1, 'points', 1, '小明', NULL, 100, 0, 0, {NOW}),
             (2, 'null', 2, 'ann', NULL, NULL, 0, 0, {NOW}), (3, 'zero', 2, 'ann', NULL, 0, 0, 0, {NOW}),
             (4, 'paid', 2, 'ann', NULL, 100, 1, 0, {NOW})"
    );
    context.db.execute(&orders).await;
    redis.execute("MSET mall:ums:member:小明 cached mall:ums:member:ann cached").await;
    let worker = start_shop_and_worker(&context, StartsFirst::Shop, declare_topology).await;

    context.broker().publish_all((1..=4).map(|id| build_message(id, 1))).await;

    worker.wait_for_evaluations(3, &["release"]).await;
    worker.wait_for_evaluations(1, &["settled"]).await;
    wait_until_equal("the outbox row count", async || context.db.count_rows("order_release_outbox_redis").await, 0)
        .await;
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "mall:*"]).await, ["mall:ums:member:ann"]);
    assert_eq!(context.db.query_number("SELECT integration FROM ums_member WHERE id = 1").await, 1000);
}

#[tokio::test]
async fn when_the_shop_starts_first_on_the_servers_that_it_ships() {
    let (db, server) =
        tokio::join!(Database::create(Engine::Mysql57), Server::start_dedicated("rabbitmq --version 3.9"));
    let context = TestContext::from_parts(db, Some(Broker::create_on(&server).await));
    assert_orders_are_closed_and_all_counters_restored(context, StartsFirst::Shop).await;
}

#[tokio::test]
async fn when_the_worker_starts_first() {
    assert_orders_are_closed_and_all_counters_restored(TestContext::empty(Engine::Mysql).await, StartsFirst::Worker)
        .await;
}

on_engines!([mysql, mysql57]: coupon_is_restored_while_another_member_checks_out_with_the_same_coupon);

async fn coupon_is_restored_while_another_member_checks_out_with_the_same_coupon(engine: Engine) {
    let context = TestContext::empty(engine).await.with_config(include_str!("../../../config/mall.toml"));
    context.db.execute(TABLES).await;
    // With many rows per coupon and per member, MySQL tends to choose an index merge.
    let coupon_rows: Vec<_> =
        (4..5000).map(|id| format!("({id}, {}, {}, 0, NULL)", 1 + id % 7, 1 + id % 250)).collect();
    let shop = format!(
        "INSERT INTO sms_coupon_history VALUES {};
         ANALYZE TABLE sms_coupon_history;
         INSERT INTO oms_order VALUES (1, 'coupon', 1, 'ann', 7, NULL, 0, 0, {NOW})",
        coupon_rows.join(", ")
    );
    context.db.execute(&shop).await;
    let _checkout = context.db.begin("UPDATE sms_coupon_history SET use_time = NOW() WHERE id = 1").await;
    let worker = start_shop_and_worker(&context, StartsFirst::Shop, declare_topology).await;

    context.broker().publish_all([build_message(1, 1)]).await;

    worker.wait_for_evaluations(1, &["release"]).await;
    assert_eq!(
        context.db.query_lines("SELECT id FROM sms_coupon_history WHERE use_status = 1 ORDER BY id").await,
        ["1", "3"]
    );
}
