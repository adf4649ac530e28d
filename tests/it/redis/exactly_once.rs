//! A change is applied once, whatever happens to its reply or its worker.

use super::*;
use crate::harness::{Proxy, Worker};

/// Starts a worker behind a proxy, which withholds the replies to the entries of the next release.
async fn start_worker_without_replies(context: &TestContext, redis: &Redis) -> (Worker, Proxy) {
    let proxy = Proxy::start(&redis.url).await;
    let worker = context.program.with_env("REDIS_URL", &proxy.url).start_worker().await;
    // This release loads the script, so that the next request is executed at once.
    insert_cancelled_order(context, "first", &[("A", 1)]).await;
    wait_for_empty_outbox(context).await;
    proxy.block_responses_after(b"EVALSHA");
    (worker, proxy)
}

#[tokio::test]
async fn a_lost_reply_repeats_no_command() {
    let (context, redis) = create_context(Engine::Postgres, "redis").await;
    let context = context.with_config(BUYERS_ACTION).with_config(CACHE_ACTION);
    let (_worker, proxy) = start_worker_without_replies(&context, &redis).await;
    redis.execute("SADD buyers O1").await;
    redis.execute("SET cache:O1 old").await;

    insert_cancelled_order(&context, "O1", &[("A", 2), ("B", 1)]).await;
    let count_markers = async || redis.query::<Vec<String>>(&["KEYS", "order-release:{*"]).await.len();
    wait_until_equal("the markers of both releases", count_markers, 3 + 4).await;
    proxy.disconnect();
    // The buyer buys again, the cache is filled again, and the missing counter is created for another sale.
    for line in ["SADD buyers O1", "SET cache:O1 7", "SET stock:B 100"] {
        redis.execute(line).await;
    }
    proxy.clear_faults();
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.query::<[i64; 3]>(&["MGET", "stock:A", "stock:B", "cache:O1"]).await, [3, 100, 7]);
    assert_eq!(redis.list_members("buyers").await, ["O1"]);
    let shortfalls = context.get_log_details("O1", "shortfall").await;
    assert_eq!(shortfalls.len(), 1);
    assert_eq!(shortfalls[0]["redis.actions.stock"][0]["redis_key"], "stock:B");
}

#[tokio::test]
async fn an_entry_of_a_killed_worker_is_not_applied_again() {
    let (context, redis) = create_context(Engine::Mysql, "valkey").await;
    let (worker, _proxy) = start_worker_without_replies(&context, &redis).await;

    insert_cancelled_order(&context, "O1", &[("A", 2)]).await;
    redis.wait_for_counter("stock:A", 3).await;
    worker.kill();
    assert_eq!(context.db.count_rows("order_release_outbox_redis").await, 1);
    redis.server.send_command("kill").await;
    redis.server.send_command("start").await;
    let _worker = context.start_worker().await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.get_counter("stock:A").await, Some(3));
}

#[tokio::test]
async fn a_frozen_worker_and_its_successors_apply_each_entry_once() {
    let (context, redis) = create_context(Engine::Postgres, "redis").await;
    let (frozen_worker, proxy) = start_worker_without_replies(&context, &redis).await;
    context.db.insert_orders(300, &[("A", 1)]).await;
    context.program.run("order cancel O1").await;
    proxy.wait_until_triggered().await;
    frozen_worker.send_signal("STOP");

    let _workers = tokio::join!(context.start_worker(), context.start_worker());
    expire_all_orders(&context).await;
    context.db.wait_for_cancellations(301).await;
    frozen_worker.send_signal("CONT");
    proxy.clear_faults();
    wait_for_empty_outbox(&context).await;
    frozen_worker.stop().await;

    assert_eq!(redis.get_counter("stock:A").await, Some(301));
}

#[tokio::test]
async fn an_order_that_is_released_twice_restores_twice() {
    let (context, redis) = create_context(Engine::Sqlite, "redis").await;
    let _worker = context.start_worker().await;
    insert_cancelled_order(&context, "O1", &[("A", 2)]).await;
    redis.wait_for_counter("stock:A", 2).await;

    context.db.execute("UPDATE orders SET status = 'pending'").await;
    context.program.run("order cancel O1").await;

    redis.wait_for_counter("stock:A", 4).await;
}

#[tokio::test]
async fn a_missing_counter_is_logged_and_not_recreated() {
    let (context, redis) = create_context(Engine::Sqlite, "redis").await;
    let context = context.with_config(
        "[redis.actions.seats]
         command = 'HINCRBY'
         rows = \"SELECT order_id, 'seats' AS redis_key, sku AS field, quantity FROM order_items\"",
    );
    redis.execute("HSET seats A 0").await;
    let ids = context.db.insert_orders(2, &[("A", 1), ("B", 1)]).await;
    expire_all_orders(&context).await;

    let _worker = context.start_worker().await;
    wait_until("both releases", async || context.db.count_rows("cancellations").await == 2).await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.get_counter("stock:B").await, None);
    assert_eq!(redis.query::<Vec<String>>(&["HGETALL", "seats"]).await, ["A", "2"]);
    for id in ids {
        let shortfalls = context.get_log_details(&id, "shortfall").await;
        assert_eq!(shortfalls.len(), 2);
        assert_eq!(shortfalls[0]["redis.actions.seats"][0]["field"], "B");
        assert_eq!(shortfalls[1]["redis.actions.stock"][0]["redis_key"], "stock:B");
    }
    assert!(context.program.run("audit").await.stdout.contains("4 changes were skipped"));
}
