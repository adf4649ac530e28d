//! The shop's data in Redis: a counter of restored units for each SKU, and a set of buyers.

use std::collections::HashSet;
use std::ops::Range;

use redis::{AsyncConnectionConfig, AsyncTypedCommands, Client, RedisResult};

use super::history::{SKU_COUNT, format_buyer, format_sku};
use super::test_cluster::sleep_ms;
use crate::harness::Redis;

/// `generation` is 1 after a reopening, so each of an id's two releases removes another member.
pub const ACTIONS: &str = r#"
    [redis.actions.stock]
    command = "INCRBY"
    rows = "SELECT order_id, sku AS redis_key, quantity FROM order_items"

    [redis.actions.buyers]
    command = "SREM"
    rows = "SELECT id AS order_id, 'buyers' AS redis_key, CONCAT(id, ':', generation) AS member FROM orders"
"#;

pub struct RedisSnapshot {
    /// Indexed by SKU index.
    pub counters: Vec<Option<i64>>,
    pub buyers: HashSet<String>,
}

impl RedisSnapshot {
    pub async fn read(redis: &Redis) -> Self {
        let mut connection = redis.connect().await;
        let counters = redis::cmd("MGET").arg(list_counter_keys()).query_async(&mut connection).await.unwrap();
        Self { counters, buyers: connection.smembers("buyers").await.unwrap() }
    }
}

pub async fn create_counters(redis: &Redis) {
    let counters: Vec<_> = list_counter_keys().into_iter().map(|key| (key, 0)).collect();
    redis.connect().await.mset(&counters).await.unwrap();
}

/// Adds the buyers of both generations of `orders`, and retries while Redis is down.
pub async fn add_buyers(redis: &Redis, orders: Range<usize>) {
    let buyers: Vec<_> = orders.flat_map(|order| [0, 1].map(|generation| format_buyer(order, generation))).collect();
    // After a timeout, the request could still be executed and add a buyer that a worker has removed.
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let try_add = async || -> RedisResult<usize> {
        let client = Client::open(redis.server.get_property("nodes"))?;
        client.get_multiplexed_async_connection_with_config(&config).await?.sadd("buyers", &buyers).await
    };
    while try_add().await.is_err() {
        sleep_ms(250).await;
    }
}

fn list_counter_keys() -> Vec<String> {
    (0..SKU_COUNT).map(format_sku).collect()
}
