//! Message bodies as other frameworks send them. The decoder's unit tests cover the full list of formats.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;

use crate::harness::*;

on_every_engine!(
    ambiguous_body_is_parked_once_and_a_replay_keeps_its_due_time,
    unreadable_bodies_are_parked_and_do_not_block_later_orders,
);

/// A string in Java's serialization, which is what Spring sends by default.
const JAVA_STRING: &[u8] = b"\xac\xed\x00\x05t\x00\x04java";

#[tokio::test]
async fn order_id_is_decoded_from_any_format_regardless_of_properties() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    let cloud_event = br#"{"specversion":"1.0","id":"bystander","data":{"orderId":"inside"}}"#;
    let bodies: [(&str, &[u8]); 6] = [
        ("java", JAVA_STRING),
        ("bare", b"\xef\xbb\xbfbare\r\n"),
        ("738529527931269425", b"{\"OrderID\":738529527931269425}"),
        ("twice", br#""{\"order_sn\":\"twice\"}""#),
        ("inside", cloud_event),
        ("dated", br#"{"order_id":"dated","expires_at":"2001-01-01"}"#),
    ];
    context.db.insert_order("bystander", &[]).await;

    let deadline = context.db.now_ms().await + 2 * SECOND;
    for (id, body) in bodies {
        context.db.insert_order(id, &[("A", 1)]).await;
        let mut message = Message::with_body(body).with_ttl(2 * SECOND);
        message.properties = (message.properties).with_content_type("text/xml".into()).with_timestamp(1_000_000_000);
        context.broker().publish(message).await;
    }

    for (id, _) in bodies {
        context.db.assert_released_after(id, deadline).await;
    }
    assert_eq!(context.db.get_status("bystander").await, "pending");
    assert_eq!(context.db.get_stock("A").await, (10, 0));
}

async fn ambiguous_body_is_parked_once_and_a_replay_keeps_its_due_time(engine: Engine) {
    let context = TestContext::new(engine).await;
    let worker = context.start_worker().await;
    for id in ["7", "due", "not-due"] {
        context.db.insert_order(id, &[("A", 2)]).await;
    }
    let body = |id| json!({"id": 7, "orderSn": id}).to_string();
    let published = context.db.now_ms().await;
    for (id, ttl) in [("due", SECOND), ("not-due", HOUR)] {
        let message = Message::with_body(body(id)).with_ttl(ttl);
        context.broker().publish(message).await;
    }

    // The first message has now arrived twice: from the watch queue, and as a dead letter.
    let delayed = async || context.broker().get_queue_depth(DELAY_QUEUE).await;
    wait_until_equal("the number of delayed messages", delayed, 1).await;
    context.create_order("barrier", 0).await;
    context.db.wait_for_cancellation("barrier").await;
    context.broker().wait_until_empty(RELEASE_QUEUE).await;
    worker.stop().await;
    let stopped = context.db.now_ms().await;
    let parked = context.wait_for_parked(2).await;
    assert_eq!(parked.len(), 2);
    let bytes = BASE64_STANDARD.encode(body("due"));
    let entry = parked.iter().find(|entry| entry["body_base64"] == bytes);
    let reason = entry.unwrap()["reason"].as_str().unwrap();
    for expected in ["id", "orderSn", "message.id_pointer"] {
        assert!(reason.contains(expected), "{reason}");
    }

    let context = context.with_config("message.id_pointer = '/orderSn'");
    context.program.run("parked replay --all").await;
    let _worker = context.start_worker().await;

    context.db.assert_released_after("due", published + SECOND).await;
    let window_start = context.wait_for_due_time("not-due").await - HOUR;
    assert!((published..=stopped).contains(&window_start));
    assert_eq!(context.db.get_status("not-due").await, "pending");
    assert_eq!(context.db.get_status("7").await, "pending");
    assert!(context.wait_for_parked(0).await.is_empty());
}

async fn unreadable_bodies_are_parked_and_do_not_block_later_orders(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _worker = context.start_worker().await;
    context.db.insert_order("738529527931269400", &[("A", 2)]).await;
    let small: [&[u8]; 6] =
        [b"7.385295279312694e17", b"null", b"", b"{\"order_id\":\"A", b"\xff\x00\xfe", &[b'7'; 256]];
    let huge = json!({"order_id": "738529527931269400", "pad": "x".repeat(1 << 20)}).to_string();

    let bodies = small.into_iter().chain([huge.as_bytes()]);
    let messages = bodies.map(|body| Message::with_body(body).with_ttl(0));
    context.broker().publish_all(messages).await;
    context.create_order("good", 0).await;

    context.db.wait_for_cancellation("good").await;
    let parked = context.wait_for_parked(small.len() + 1).await;
    assert_eq!(parked.len(), small.len() + 1);
    for body in small {
        let bytes = BASE64_STANDARD.encode(body);
        let is_parked = parked.iter().any(|entry| entry["body_base64"] == bytes);
        assert!(is_parked, "{} was not parked", body.escape_ascii());
    }
    assert_eq!(context.db.count_rows("cancellations").await, 1);
}

#[tokio::test]
async fn non_utf8_properties_lose_neither_the_order_nor_the_connection() {
    const GBK: &[u8] = b"\xb6\xa9\xb5\xa5";
    let context = TestContext::new(Engine::Postgres).await;
    let context = context.with_config("broker.queue_type = 'classic'");
    let proxy = Proxy::start(&context.broker().url).await;
    let _worker = context.program.with_env("AMQP_URL", &proxy.url).start_worker().await;
    for queue in [DELAY_QUEUE, WATCH_QUEUE] {
        context.broker().bind(queue, EXCHANGE, "legacy.*").await;
    }
    let plain = RawMessage {
        routing_key: CREATE_KEY.as_bytes(),
        message_id: b"plain",
        header_name: b"plain",
        ttl: SECOND,
        body: b"",
    };
    let key = [b"legacy.", GBK].concat();
    #[rustfmt::skip]
    let messages = [
        ("id", RawMessage { message_id: GBK, ..plain }),
        ("header", RawMessage { header_name: GBK, ..plain }),
        ("key", RawMessage { routing_key: &key, ..plain }),
    ];
    // From here on, a worker that loses its connection cannot reconnect.
    context.create_order("first", 0).await;
    context.db.wait_for_cancellation("first").await;
    proxy.refuse_new_connections();

    for (id, message) in messages {
        context.db.insert_order(id, &[("A", 2)]).await;
        let deadline = context.db.now_ms().await + SECOND;
        let body = id.as_bytes();
        RawMessage { body, ..message }.publish(context.broker()).await;
        context.db.assert_released_after(id, deadline).await;
    }
    context.db.insert_order("last", &[("A", 2)]).await;
    context.broker().publish(Message::direct("last")).await;
    context.db.wait_for_cancellation("last").await;
}

#[tokio::test]
async fn first_matching_pointer_of_a_list_holds_in_the_worker_and_in_a_replay() {
    let context =
        TestContext::new(Engine::Postgres).await.with_config("message.id_pointer = ['/0/0', '/order/no', '/id']");
    let _worker = context.start_worker().await;
    context.db.insert_orders(5, &[("A", 1)]).await;
    let bodies = [r#"[["O1"], {}, {}]"#, r#"{"id": "O5", "order": {"no": "O2"}}"#, "O3", r#"[[], {"no": "O4"}, {}]"#];

    context.broker().publish_all(bodies.map(|body| Message::with_body(body).with_route(EXCHANGE, RELEASE_KEY))).await;

    context.db.wait_for_cancellations(3).await;
    assert_eq!(context.wait_for_parked(1).await.len(), 1);
    let program = context.program.with_env("ORDER_RELEASE__MESSAGE__ID_POINTER", r#"["/0/0", "/1/no"]"#);
    program.run("parked replay --all").await;
    context.db.wait_for_cancellation("O4").await;
    assert_eq!(context.db.get_status("O5").await, "pending");
    let invalid = context.program.with_config("message.id_pointer = ['/a', 'b']").try_run("status").await;
    invalid.assert_failed(2, "message.id_pointer: \"b\" must start with a slash");
}
