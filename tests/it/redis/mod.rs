//! `[redis.actions.*]`, on real Redis and Valkey servers.

mod commands;
mod configuration;
mod exactly_once;
mod flash_sale;
mod outages;
mod parked;
mod topologies;

use crate::harness::{Engine, Redis, TestContext, wait_until, wait_until_equal};

const STOCK_ACTION: &str = r#"
    [redis.actions.stock]
    command = "INCRBY"
    rows = "SELECT order_id, CONCAT('stock:', sku) AS redis_key, quantity FROM order_items"
"#;

const BUYERS_ACTION: &str = r#"
    [redis.actions.buyers]
    command = "SREM"
    rows = "SELECT id AS order_id, 'buyers' AS redis_key, id AS member FROM orders"
"#;

const CACHE_ACTION: &str = r#"
    [redis.actions.cache]
    command = "DEL"
    rows = "SELECT id AS order_id, CONCAT('cache:', id) AS redis_key FROM orders"
"#;

/// Starts the server that `arguments` describe, in which `stock:A` is 0, and creates a context with [`STOCK_ACTION`].
async fn create_context(engine: Engine, arguments: &str) -> (TestContext, Redis) {
    let (mut context, redis) = tokio::join!(TestContext::without_broker(engine), Redis::start(arguments));
    context.program = redis.configure_program(&context.program).with_config(STOCK_ACTION);
    redis.execute("SET stock:A 0").await;
    (context, redis)
}

async fn insert_cancelled_order(context: &TestContext, id: &str, lines: &[(&str, i64)]) {
    context.db.insert_order(id, lines).await;
    context.program.run(&format!("order cancel {id}")).await;
}

async fn expire_all_orders(context: &TestContext) {
    let now = context.db.engine.now_plus_sql(0);
    context.db.execute(&format!("UPDATE orders SET expires_at = {now} WHERE status = 'pending'")).await;
}

/// Waits until every entry is applied or parked.
async fn wait_for_empty_outbox(context: &TestContext) {
    let waiting_rows = "order_release_outbox_redis WHERE claimed_until IS NOT NULL";
    wait_until_equal(waiting_rows, async || context.db.count_rows(waiting_rows).await, 0).await;
}

/// Waits until an outbox row has a delivery error that contains `text`.
async fn wait_for_delivery_error(context: &TestContext, text: &str) {
    let failed_rows = format!("order_release_outbox_redis WHERE last_error LIKE '%{text}%'");
    wait_until(&failed_rows, async || context.db.count_rows(&failed_rows).await > 0).await;
}
