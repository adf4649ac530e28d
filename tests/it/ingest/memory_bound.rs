//! A worker's memory use does not depend on the size or the number of message bodies.
#![cfg(target_os = "linux")]

use sha2::{Digest, Sha256};

use super::packed_bodies::{compress_gzip, join_batch};
use crate::harness::*;

const MIB: usize = 1 << 20;
const MAX_RSS_MIB: usize = 128;
/// Mapped files count up to their size in a release build. An unoptimized build has more code.
const RELEASE_CODE_MIB: usize = 27;

fn assert_peak_rss_is_bounded(worker: &Worker) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", worker.pid())).unwrap();
    let read_mib = |field: &str| {
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() / 1024
    };
    let peak_mib = read_mib("VmHWM") - read_mib("RssFile").saturating_sub(RELEASE_CODE_MIB);
    println!("peak RSS: {peak_mib} MiB");
    assert!(peak_mib <= MAX_RSS_MIB, "peak RSS: {peak_mib} MiB");
}

/// Uses classic queues, which accept large bodies faster.
async fn create_context() -> TestContext {
    let context = TestContext::new(Engine::Postgres).await.with_config("broker.queue_type = 'classic'");
    context.program.run("topology --apply").await;
    context
}

/// Returns a body without an order id, which differs from the others only in its last byte.
fn create_unreadable_body(size: usize, index: u8) -> Vec<u8> {
    let mut body = vec![b'{'; size];
    body[size - 1] = index;
    body
}

#[tokio::test]
async fn large_readable_bodies_while_the_orders_table_is_locked() {
    let context = create_context().await;
    let ids = context.db.insert_orders(150, &[("A", 1)]).await;
    let worker = context.start_worker().await;
    let mut lock = context.db.begin("LOCK TABLE orders").await;

    for id in &ids {
        let body = format!(r#"{{"order_id": "{id}", "note": "{}"}}"#, "x".repeat(MIB - 100));
        context.broker().publish(Message::with_body(body).with_route(EXCHANGE, RELEASE_KEY)).await;
    }
    context.broker().wait_until_empty(RELEASE_QUEUE).await;
    lock.execute("ROLLBACK").await;

    context.db.wait_for_cancellations(150).await;
    assert_peak_rss_is_bounded(&worker);
}

#[tokio::test]
async fn huge_unreadable_bodies_while_the_database_is_unreachable() {
    let context = create_context().await;
    let proxy = Proxy::start(&context.db.url).await;
    let worker = context.program.with_env("DATABASE_URL", &proxy.url).start_worker().await;
    proxy.disconnect();

    for index in 0..12 {
        let body = create_unreadable_body(15 * MIB, index);
        let routing_key = if index % 2 == 0 { CREATE_KEY } else { RELEASE_KEY };
        context.broker().publish(Message::with_body(body).with_route(EXCHANGE, routing_key)).await;
    }
    // The worker stops reading at its memory budget, so its connections time out. It must close them although the
    // budget is still exceeded.
    let get_consumer_count = async || context.broker().count_consumers(RELEASE_QUEUE).await;
    wait_until_equal("the consumer count", get_consumer_count, 0).await;
    proxy.clear_faults();

    let parked_count = async || context.db.count_rows("order_release_unreadable").await;
    wait_until_equal("the parked message count", parked_count, 12).await;
    assert_peak_rss_is_bounded(&worker);
    let digest = Sha256::digest(create_unreadable_body(15 * MIB, 0));
    let digest: String = digest[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    let sql = format!(
        "SELECT size, length(decode(body, 'base64')), reason FROM order_release_unreadable WHERE digest = 'message-{digest}'"
    );
    let row = context.db.query_lines(&sql).await.concat();
    assert!(row.starts_with(&format!("{0} {1} the body has {0} bytes", 15 * MIB, 4 * MIB)), "{row}");
}

#[tokio::test]
async fn backlog_above_the_budget_in_both_queues_does_not_block_the_start() {
    let context = create_context().await;
    for index in 0..20 {
        let routing_key = if index % 2 == 0 { CREATE_KEY } else { RELEASE_KEY };
        let body = create_unreadable_body(2 * MIB, index);
        context.broker().publish(Message::with_body(body).with_route(EXCHANGE, routing_key)).await;
    }
    let deadline = context.create_order("A1", 0).await;

    let worker = context.start_worker().await;

    context.db.assert_released_after("A1", deadline).await;
    let parked_count = async || context.db.count_rows("order_release_unreadable").await;
    wait_until_equal("the parked message count", parked_count, 20).await;
    assert_peak_rss_is_bounded(&worker);
    assert_eq!(worker.find_log_entries("\"subscribed\"").len(), 1);
}

#[tokio::test]
async fn compressed_bodies_and_batches_that_expand_a_hundredfold() {
    let context = create_context().await;
    let unreadable = (0..140).map(|index| compress_gzip(vec![index % 2 + b'<'; MIB]));
    let oversized = compress_gzip(vec![b' '; MIB]).repeat(200);
    let messages = unreadable.chain([oversized]).map(|body| Message::with_body(body).with_route(EXCHANGE, RELEASE_KEY));
    context.broker().publish_all(messages).await;
    let batch = Message::with_body(compress_gzip(join_batch(&["A1"; 20_000]))).with_ttl(HOUR);
    context.broker().publish_all(vec![batch; 40]).await;

    let worker = context.start_worker().await;

    context.wait_for_due_time("A1").await;
    context.broker().wait_until_empty(WATCH_QUEUE).await;
    let oversized_count =
        async || context.db.count_rows("order_release_unreadable WHERE reason LIKE '%decompr%'").await;
    wait_until_equal("the oversized message count", oversized_count, 1).await;
    assert_peak_rss_is_bounded(&worker);
}
