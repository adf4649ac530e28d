//! gulimall: its order table, queues and messages.

use serde_json::{Value, json};

use super::NOW;
use super::queues::{StartsFirst, declare_bound_queue, start_shop_and_worker};
use crate::harness::*;

const STOCK_QUEUE: &str = "stock.release.stock.queue";
const TABLE: &str = "CREATE TABLE oms_order (id bigint AUTO_INCREMENT PRIMARY KEY, order_sn char(64),
    status tinyint, create_time datetime, modify_time datetime)";

async fn declare_topology(broker: &Broker) {
    broker.declare_exchange(EXCHANGE, "topic").await;
    let delay =
        json!({"x-dead-letter-exchange": EXCHANGE, "x-dead-letter-routing-key": RELEASE_KEY, "x-message-ttl": 60000});
    declare_bound_queue(broker, DELAY_QUEUE, delay, EXCHANGE, CREATE_KEY).await;
    declare_bound_queue(broker, RELEASE_QUEUE, json!({}), EXCHANGE, RELEASE_KEY).await;
    declare_bound_queue(broker, STOCK_QUEUE, json!({}), EXCHANGE, "order.release.other.#").await;
}

fn format_order_sn(id: i64) -> String {
    format!("20270102103000123134567890123456{id}")
}

fn build_message(id: i64) -> Message {
    let order = json!({
        "id": id, "memberId": 1, "orderSn": format_order_sn(id), "couponId": null, "createTime": null, "status": 0,
        "payAmount": 6299.0, "receiverName": "小明", "modifyTime": 1798857000123_i64,
    });
    let mut message = Message::with_body(order.to_string());
    message.properties = message.properties.with_content_type("application/json".into());
    message
}

async fn assert_orders_are_cancelled_and_the_stock_service_is_notified(engine: Engine, first: StartsFirst) {
    let context = TestContext::empty(engine).await.with_config(include_str!("../../../config/gulimall.toml"));
    context.db.execute(TABLE).await;
    context.db.install_audit_trigger("oms_order", "NEW.id", "NEW.status = 4").await;
    // The shop's TTL of one minute is too long for a test. A policy shortens it without changing the queue's
    // arguments.
    context.broker().set_delay_policy(json!({"message-ttl": 2 * SECOND})).await;
    let worker = start_shop_and_worker(&context, first, declare_topology).await;

    // Order 1 is unpaid, order 2 is paid, and order 3 is from a flash sale, which leaves `modify_time` null.
    for (id, status, modified) in [(1, 0, NOW), (2, 1, NOW), (3, 0, "NULL")] {
        let sn = format_order_sn(id);
        context.db.execute(&format!("INSERT INTO oms_order VALUES ({id}, '{sn}', {status}, NULL, {modified})")).await;
    }
    let deadline = context.db.now_ms().await + 2 * SECOND;
    context.broker().publish_all((1..=3).map(build_message)).await;

    context.db.assert_released_after("1", deadline).await;
    worker.wait_for_evaluations(2, &["settled"]).await;
    assert_eq!(context.db.query_lines("SELECT status FROM oms_order ORDER BY id").await, ["4", "1", "0"]);
    let event = context.broker().wait_for_message(STOCK_QUEUE).await;
    assert_eq!(serde_json::from_slice::<Value>(&event.data).unwrap()["orderSn"], format_order_sn(1));
    assert_eq!(event.properties.content_type().as_ref().unwrap().as_str(), "application/json");
    let class = &event.properties.headers().as_ref().unwrap().inner()["__TypeId__"];
    assert_eq!(class.as_long_string().unwrap().to_string(), "com.atguigu.common.to.mq.OrderTo");
    worker.stop().await;
    assert_eq!(context.broker().get_queue_depth(STOCK_QUEUE).await, 0);
}

#[tokio::test]
async fn when_the_shop_starts_first() {
    assert_orders_are_cancelled_and_the_stock_service_is_notified(Engine::Mysql57, StartsFirst::Shop).await;
}

#[tokio::test]
async fn when_the_worker_starts_first() {
    assert_orders_are_cancelled_and_the_stock_service_is_notified(Engine::Mysql, StartsFirst::Worker).await;
}
