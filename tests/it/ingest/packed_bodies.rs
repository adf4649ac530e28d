//! Compressed bodies and Spring batches.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use lapin::types::AMQPValue;
use serde_json::json;

use crate::harness::*;

/// `{"order_id":"zip"}`, as Java's `ZipOutputStream` writes it.
const ZIP_BODY: &[u8] = include_bytes!("../../samples/order.zip");

pub fn compress_gzip(body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn compress_zlib(body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(body.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn join_batch(fragments: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let encode = |fragment: &[u8]| [&(fragment.len() as u32).to_be_bytes(), fragment].concat();
    fragments.iter().flat_map(|fragment| encode(fragment.as_ref())).collect()
}

fn create_encoded_message(body: impl Into<Vec<u8>>, encoding: &str) -> Message {
    let mut message = Message::with_body(body);
    message.properties = message.properties.with_content_encoding(encoding.into());
    message
}

fn create_batch_message(body: Vec<u8>, encoding: &str) -> Message {
    create_encoded_message(body, encoding)
        .with_header("springBatchFormat", AMQPValue::LongString("lengthHeader4".into()))
}

fn create_celery_message(body: impl Into<Vec<u8>>, compression: &str) -> Message {
    create_encoded_message(body, "utf-8").with_header("compression", AMQPValue::LongString(compression.into()))
}

#[tokio::test]
async fn compressed_bodies_are_read() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    let messages = [
        ("gzip", create_encoded_message(compress_gzip("gzip"), "gzip")),
        ("colon", create_encoded_message(compress_gzip(r#"{"orderId":"colon"}"#), "gzip:UTF-8")),
        ("java", create_encoded_message(compress_gzip(b"\xac\xed\x00\x05t\x00\x04java"), "gzip")),
        ("zip", create_encoded_message(ZIP_BODY, "zip, UTF-8")),
        ("deflate", create_encoded_message(compress_zlib("deflate"), "deflate, UTF-8")),
        ("twice", create_encoded_message(compress_zlib(compress_gzip("twice")), "deflate, gzip, UTF-8")),
        ("kombu", create_celery_message(compress_zlib(r#"{"order_id":"kombu"}"#), "application/x-gzip")),
        ("gbk", create_encoded_message(b"{\"order_id\":\"gbk\",\"name\":\"\xb6\xa9\"}", "GBK")),
        ("mislabeled", create_encoded_message("mislabeled", "application/json")),
        // These two bytes are also a zlib header.
        ("x^1", create_encoded_message("x^1", "UTF-8")),
    ];
    let ids = messages.each_ref().map(|(id, _)| *id);
    context.db.execute_transaction(&Database::insert_orders_sql(&ids, &[("A", 1)])).await;

    let deadline = context.db.now_ms().await + SECOND;
    context.broker().publish_all(messages.map(|(_, message)| message.with_ttl(SECOND))).await;

    for id in ids {
        context.db.assert_released_after(id, deadline).await;
    }
    assert!(context.wait_for_parked(0).await.is_empty());
}

#[tokio::test]
async fn body_that_cannot_be_unpacked_is_parked_whole_with_the_cause() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("A1", &[]).await;
    let mut wrong_zip = ZIP_BODY.to_vec();
    wrong_zip[36] ^= 1;
    let cases = [
        (create_encoded_message(b"\x0b\x01\x80A1\x03", "br, UTF-8"), "encoding \"br\""),
        (create_celery_message(b"BZh91AY&SY\x00\xff", "application/x-bz2"), "encoding \"application/x-bz2\""),
        (create_encoded_message(&compress_gzip("A1")[..14], "gzip"), "gzip data is truncated or corrupt"),
        (create_encoded_message(&compress_zlib("A1")[..7], "deflate"), "deflate data is truncated or corrupt"),
        (create_encoded_message(wrong_zip, "zip"), "zip data is truncated or corrupt"),
        (create_encoded_message(compress_gzip(format!("A1{}", " ".repeat(1 << 20))), "gzip"), "after decompression"),
        // The first length is too short for the id A12.
        (create_batch_message(b"\0\0\0\x02A12\0\0\0\x02A3".into(), "UTF-8"), "Spring batch"),
    ];

    context.broker().publish_all(cases.iter().map(|(message, _)| message.clone().with_ttl(0))).await;

    let parked = context.wait_for_parked(cases.len()).await;
    for (message, expected) in cases {
        let entry = parked.iter().find(|entry| entry["body_base64"] == BASE64_STANDARD.encode(&message.body)).unwrap();
        assert!(entry["reason"].as_str().unwrap().contains(expected), "{expected}: {entry}");
    }
    assert_eq!(context.db.get_status("A1").await, "pending");
}

#[tokio::test]
async fn batch_releases_every_order_and_parks_only_its_bad_fragments_for_replay() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    let ids = context.db.insert_orders(8, &[("A", 1)]).await;
    let ticket = |id| json!({ "ticket": id }).to_string();
    let messages = [
        create_batch_message(join_batch(&["O1", r#"{"orderId":"O2"}"#, "O1"]), "UTF-8"),
        create_batch_message(compress_gzip(join_batch(&["O3", &ticket("O7"), "null", "O4"])), "gzip:UTF-8"),
        create_batch_message(join_batch(&["O5", "O6"].map(compress_gzip)), "gzip"),
        create_encoded_message(compress_gzip(ticket("O8")), "gzip"),
    ];

    let deadline = context.db.now_ms().await + 2 * SECOND;
    context.broker().publish_all(messages.map(|message| message.with_ttl(2 * SECOND))).await;

    for id in &ids[..6] {
        context.db.assert_released_after(id, deadline).await;
    }
    assert_eq!(context.wait_for_parked(3).await.len(), 3);
    worker.stop().await;
    let program = context.program.with_config("message.id_pointer = '/ticket'");
    assert_eq!(program.try_run("parked replay --all --json").await.json()["done"], 2);
    let _worker = program.start_worker().await;
    context.db.wait_for_cancellations(8).await;
    assert_eq!(context.wait_for_parked(1).await[0]["body_base64"], BASE64_STANDARD.encode("null"));
}

#[tokio::test]
async fn batch_is_not_acknowledged_until_every_order_is_stored() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.db.insert_order("free", &[]).await;
    context.create_order("locked", 10 * MINUTE).await;
    context.wait_for_due_time("locked").await;
    let lock = context.db.begin("UPDATE order_release_timers SET tries = 0 WHERE order_id = 'locked'").await;

    let deadline = context.db.now_ms().await + HOUR;
    context.broker().publish(create_batch_message(join_batch(&["free", "locked"]), "UTF-8").with_ttl(HOUR)).await;
    assert!(context.wait_for_due_time("free").await >= deadline);
    worker.stop().await;

    wait_until_equal("the requeued messages", async || context.broker().get_queue_depth(WATCH_QUEUE).await, 1).await;
    lock.rollback().await;
    let _worker = context.start_worker().await;
    wait_until("the later deadline", async || context.wait_for_due_time("locked").await >= deadline).await;
}

#[tokio::test]
async fn direct_message_does_not_overtake_any_order_of_a_batch() {
    let context = TestContext::new(Engine::Postgres).await;
    context.program.run("topology --apply").await;
    let ids = context.db.insert_orders(4000, &[]).await;
    let batches = ids.chunks(2000).map(|ids| create_batch_message(join_batch(ids), "UTF-8").with_ttl(HOUR));
    context.broker().publish_all(batches).await;
    context.broker().publish_all(ids.iter().rev().step_by(40).map(|id| Message::direct(id))).await;

    let worker = context.start_worker().await;

    worker.wait_for_evaluations(100, &["direct"]).await;
    assert_eq!(context.db.count_rows("cancellations").await, 0);
}

#[tokio::test]
async fn compressed_batch_that_an_earlier_version_parked_is_replayed() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    context.db.insert_orders(2, &[("A", 1)]).await;
    let body = compress_gzip(join_batch(&["O1", "O2"]));
    let (now, size, body) = (context.db.now_ms().await * 1000, body.len(), BASE64_STANDARD.encode(&body));
    let row = format!("'message-1', {now}, {now}, 0, {size}, 'unreadable', '{body}'");
    let columns = "digest, parked_at, due_at, vouched, size, reason, body";
    context.db.execute(&format!("INSERT INTO order_release_unreadable ({columns}) VALUES ({row})")).await;

    context.program.run("parked replay message-1").await;

    let _worker = context.start_worker().await;
    context.db.wait_for_cancellations(2).await;
}
