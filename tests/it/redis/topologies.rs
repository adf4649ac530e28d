//! Redis and Valkey as one node, behind Sentinel and as a Cluster. Each runs with TLS for one and without for the other.

use super::*;

/// The braces of each SKU put `stock:{SKU}` in another case of the hash tag rules. The keys cover all Cluster nodes.
const SKUS: [&str; 7] = ["A", "C", "{7}", "{}", "}x{", "{{x}}", "{"];

/// Also checks that wrong credentials and a wrong certificate authority are refused at start.
async fn check_delivery(arguments: &str) -> (TestContext, Redis, crate::harness::Worker) {
    let (context, redis) = create_context(Engine::Sqlite, arguments).await;
    for sku in &SKUS[1..] {
        context.db.execute(&format!("INSERT INTO inventory (sku, available) VALUES ('{sku}', 10)")).await;
        redis.execute(&format!("SET stock:{sku} 0")).await;
    }
    let wrong_url = redis.url.replace("worker:", "worker:hunter2");
    let output = context.program.with_env("REDIS_URL", &wrong_url).try_run("run").await;
    output.assert_failed(2, "user name and password in redis.url");
    assert!(!output.stderr.contains("hunter2"), "{output:?}");
    if arguments.contains("--tls") {
        let other_ca = format!("redis.ca_file = '{}'", redis.server.get_property("other_ca"));
        context.program.with_config(&other_ca).try_run("run").await.assert_failed(2, "redis.ca_file");
    }

    let worker = context.start_worker().await;
    insert_cancelled_order(&context, "O1", &SKUS.map(|sku| (sku, 2))).await;
    for sku in SKUS {
        redis.wait_for_counter(&format!("stock:{sku}"), 2).await;
    }
    context.program.run("doctor").await;
    (context, redis, worker)
}

async fn check_failover(arguments: &str) {
    let (context, redis, _worker) = check_delivery(arguments).await;
    wait_for_empty_outbox(&context).await;
    // WAIT covers the writes of its own connection, and so all earlier ones.
    let mut pipeline = redis::pipe();
    pipeline.set("barrier", 1).ignore().cmd("WAIT").arg(1).arg(0);
    assert_eq!(pipeline.query_async::<[i64; 1]>(&mut redis.connect().await).await.unwrap(), [1]);

    redis.server.send_command("kill 1").await;
    insert_cancelled_order(&context, "O2", &[("A", 3)]).await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.get_counter("stock:A").await, Some(5));
}

async fn check_node_restart(arguments: &str) {
    let (context, redis, _worker) = check_delivery(arguments).await;

    redis.server.send_command("kill 2").await;
    insert_cancelled_order(&context, "O2", &SKUS.map(|sku| (sku, 3))).await;
    wait_for_delivery_error(&context, "redis: ").await;
    redis.server.send_command("start 2").await;
    wait_for_empty_outbox(&context).await;

    for sku in SKUS {
        assert_eq!(redis.get_counter(&format!("stock:{sku}")).await, Some(5), "{sku}");
    }
}

#[tokio::test]
async fn redis_standalone_with_tls() {
    check_delivery("redis --tls").await;
}

#[tokio::test]
async fn valkey_standalone() {
    check_delivery("valkey").await;
}

#[tokio::test]
async fn redis_sentinel() {
    check_failover("redis --sentinel").await;
}

#[tokio::test]
async fn valkey_sentinel_with_tls() {
    check_failover("valkey --sentinel --tls").await;
}

#[tokio::test]
async fn redis_cluster() {
    check_node_restart("redis --cluster").await;
}

#[tokio::test]
async fn valkey_cluster_with_tls() {
    check_node_restart("valkey --cluster --tls").await;
}
