//! The trace context propagates from an order's message to its event.

use lapin::types::{AMQPValue, FieldTable};

use crate::harness::{Endpoint, Engine, HOUR, Message, TestContext};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const SPAN: &str = "00f067aa0ba902b7";

/// Releases a traced order by its timer, and returns the event's `traceparent` and `tracestate` headers.
async fn release_traced_order(context: &TestContext) -> [String; 2] {
    context.subscribe_to_events().await;
    context.create_order("ahead", HOUR).await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let mut headers = FieldTable::default();
    headers.insert("traceparent".into(), AMQPValue::LongString(format!("00-{TRACE}-{SPAN}-01").into()));
    headers.insert("tracestate".into(), AMQPValue::LongString("shop=1".into()));
    let mut message = Message::created("A1").with_ttl(2000);
    message.properties = message.properties.with_headers(headers);
    context.broker().publish(message).await;

    let event = context.broker().wait_for_message("order.released").await;
    let headers = event.properties.headers().as_ref().unwrap().inner();
    ["traceparent", "tracestate"].map(|name| headers[name].as_long_string().unwrap().to_string())
}

#[tokio::test]
async fn without_an_exporter_the_event_has_the_messages_own_context() {
    let context = TestContext::new(Engine::Postgres).await;
    let _worker = context.start_worker().await;
    assert_eq!(release_traced_order(&context).await, [format!("00-{TRACE}-{SPAN}-01"), "shop=1".into()]);
}

#[tokio::test]
async fn with_an_exporter_the_event_has_a_child_span() {
    let mut collector = Endpoint::start().await;
    let context =
        TestContext::new(Engine::Postgres).await.with_config(&format!("log.otlp_endpoint = '{}'", collector.url));
    let _worker = context.start_worker().await;
    let [parent, state] = release_traced_order(&context).await;
    let [_, trace, span, _] = parent.split('-').collect::<Vec<_>>()[..] else { panic!("{parent}") };
    assert_eq!((trace, state.as_str()), (TRACE, "shop=1"));
    assert_ne!(span, SPAN);

    let export = collector.wait_for_request().await;
    assert_eq!(export.path, "/v1/traces");
    let hex: String = export.body.iter().map(|byte| format!("{byte:02x}")).collect();
    assert!([TRACE, SPAN, span].iter().all(|id| hex.contains(id)), "{hex}");
}

#[tokio::test]
async fn standard_otlp_variables_do_not_stop_the_start() {
    let mut collector = Endpoint::start().await;
    let context =
        TestContext::new(Engine::Sqlite).await.with_config(&format!("log.otlp_endpoint = '{}'", collector.url));
    for (name, value) in [
        ("COMPRESSION", "zstd"),
        ("TRACES_COMPRESSION", "none"),
        ("PROTOCOL", "grpc"),
        ("TRACES_PROTOCOL", "http/json"),
        ("TIMEOUT", "10s"),
        ("HEADERS", "no value"),
        ("ENDPOINT", "not a URL"),
    ] {
        context.program.with_env(&format!("OTEL_EXPORTER_OTLP_{name}"), value).start_worker().await.stop().await;
    }

    let _worker = context.program.with_env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip").start_worker().await;
    release_traced_order(&context).await;
    assert_eq!(collector.wait_for_request().await.headers["content-encoding"], "gzip");
}
