//! `event.body` replaces the JSON body, and `restored` lists every restore section.

use serde_json::json;

use super::webhook::{add_endpoint, cancel_new_order};
use crate::harness::*;

on_every_engine!(body_expression_replaces_the_json_event_unless_it_is_null);

async fn body_expression_replaces_the_json_event_unless_it_is_null(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::new(engine).await).await;
    let body = r#"CASE id WHEN 'null' THEN NULL WHEN 'object' THEN '{"a": 1}' ELSE id END"#;
    let context = context.with_config(&format!("event.body = '''{body}'''"));
    context.subscribe_to_events().await;
    let _worker = context.start_worker().await;

    for (id, expected_start, expected_type) in [
        ("订单-7", "订单-7", "text/plain; charset=utf-8"),
        ("1001", "1001", "text/plain; charset=utf-8"),
        ("object", r#"{"a": 1}"#, "application/json"),
        ("null", r#"{"event_id":"#, "application/json"),
    ] {
        context.create_order(id, 0).await;

        let request = endpoint.wait_for_request().await;
        assert!(request.body.starts_with(expected_start.as_bytes()), "{:?}", request.body);
        assert!(id == "null" || request.body == expected_start);
        assert_eq!(request.headers["content-type"], expected_type);
        let message = context.broker().wait_for_message("order.released").await;
        assert_eq!(message.data, request.body);
        assert_eq!(message.properties.content_type().as_ref().unwrap().as_str(), expected_type);
        assert_eq!(request.headers["webhook-id"], message.properties.message_id().as_ref().unwrap().as_str());
        request.respond(200, "");
    }
}

#[tokio::test]
async fn section_that_restored_nothing_is_an_empty_list() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    context.db.insert_order("A1", &[]).await;
    context.program.run("order cancel A1").await;

    let _worker = context.start_worker().await;

    assert_eq!(endpoint.wait_for_request().await.json()["restored"], json!({"stock": []}));
}

#[tokio::test]
async fn configured_field_named_restored_replaces_the_built_in_one() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    let context = context.with_config("event.fields.restored = 'status'");
    cancel_new_order(&context, "A1").await;

    let _worker = context.start_worker().await;

    let request = endpoint.wait_for_request().await;
    assert_eq!(request.json()["restored"], "pending");
    assert_eq!(String::from_utf8_lossy(&request.body).matches("\"restored\"").count(), 1);
}
