//! Entries that need an operator.

use super::*;
use crate::harness::{SECOND, on_every_engine};

on_every_engine!(a_wrong_value_parks_only_its_entry);

async fn a_wrong_value_parks_only_its_entry(engine: Engine) {
    let (context, redis) = create_context(engine, "redis").await;
    context.db.execute("INSERT INTO inventory (sku, available) VALUES ('C', 10), ('D', 10)").await;
    for line in ["SADD stock:B x", "SADD stock:C x", "SET stock:D 1.5"] {
        redis.execute(line).await;
    }
    let _worker = context.start_worker().await;

    insert_cancelled_order(&context, "O1", &[("A", 1), ("B", 2), ("C", 3), ("D", 4)]).await;
    let entries = context.wait_for_parked(3).await;
    let find_id = |text: &str| {
        let entry = entries.iter().find(|entry| entry["reason"].as_str().unwrap().contains(text));
        entry.unwrap_or_else(|| panic!("no {text:?} in {entries:?}"))["id"].as_str().unwrap()
    };
    assert!(entries.iter().all(|entry| entry["kind"] == "redis"));
    assert_eq!(redis.get_counter("stock:A").await, Some(1));
    assert_eq!(context.get_log_details("O1", "parked").await.len(), 3);
    assert_eq!(context.program.run_json("status").await["parked"], 3);

    redis.execute("MSET stock:B 10 stock:C 10").await;
    context.program.run(&format!("parked replay {}", find_id("stock:B"))).await;
    context.program.run(&format!("parked drop {}", find_id("stock:C"))).await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.query::<[String; 3]>(&["MGET", "stock:B", "stock:C", "stock:D"]).await, ["12", "10", "1.5"]);
    let remaining = context.wait_for_parked(1).await;
    assert_eq!(remaining.iter().map(|entry| &entry["id"]).collect::<Vec<_>>(), [find_id("not an integer")]);
    context.program.run("parked drop --all").await;
    assert_eq!(context.db.count_rows("order_release_outbox_redis").await, 0);
}

#[tokio::test]
async fn redis_refuses_an_entry_that_was_first_sent_before_marker_ttl() {
    let (context, redis) = create_context(Engine::Sqlite, "redis").await;
    let context = context.with_config("redis.marker_ttl = '5s'");
    redis.execute("ACL SETUSER worker resetkeys ~order-release:*").await;
    let _worker = context.start_worker().await;
    insert_cancelled_order(&context, "O1", &[("A", 2)]).await;
    wait_for_delivery_error(&context, "docs/redis.md").await;

    context.db.wait_until_time(context.db.now_ms().await + 6 * SECOND).await;
    redis.execute("ACL SETUSER worker allkeys").await;

    let entries = context.wait_for_parked(1).await;
    assert!(entries[0]["reason"].as_str().unwrap().contains("redis.marker_ttl"), "{entries:?}");
    assert_eq!(redis.get_counter("stock:A").await, Some(0));
    context.program.run("parked replay --all").await;
    redis.wait_for_counter("stock:A", 2).await;
}
