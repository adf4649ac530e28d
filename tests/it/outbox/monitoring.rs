//! `status`, `order show`, the metrics and `doctor` report each destination, and show no secret.

use serde_json::json;

use super::webhook::{TABLE, add_endpoint, cancel_new_order, wait_for_empty_outbox};
use crate::harness::*;

on_every_engine!(backlog_and_error_are_reported_until_the_event_is_delivered);

async fn backlog_and_error_are_reported_until_the_event_is_delivered(engine: Engine) {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(engine).await).await;
    let program = &context.program;
    cancel_new_order(&context, "A1").await;
    assert_eq!(program.run_json("order show A1").await["pending_deliveries"][0]["last_error"], json!(null));
    let worker = context.start_worker().await;

    endpoint.wait_for_request().await.respond(503, "");
    let retried_request = endpoint.wait_for_request().await;

    let status = program.run_json("status").await;
    let backlog = &status["destinations"]["webhook"];
    assert_eq!((&backlog["pending"], &backlog["parked"], &status["unsent_events"]), (&json!(1), &json!(0), &json!(0)));
    assert!(backlog["oldest_pending_seconds"].as_f64().unwrap() >= 1.0);
    let error = backlog["last_error"].as_str().unwrap();
    assert!(error.contains("503") && program.run("status").await.stdout.contains(error), "{error}");
    assert!(program.run("order show A1").await.stdout.contains(&format!("Delivery to webhook is pending: {error}")));
    for name in ["outbox_pending", "outbox_failing"] {
        assert_eq!(worker.get_metric(name, &["webhook"]).await, 1.0, "{name}");
    }
    assert!(worker.get_metric("outbox_oldest_pending_seconds", &["webhook"]).await >= 1.0);
    assert!(worker.is_ready().await);

    retried_request.respond(200, "");
    wait_for_empty_outbox(&context).await;
    let empty_backlog = json!({"pending": 0, "oldest_pending_seconds": 0.0, "last_error": null, "parked": 0});
    assert_eq!(program.run_json("status").await["destinations"], json!({"webhook": empty_backlog}));
    assert_eq!(program.run_json("order show A1").await["pending_deliveries"], json!([]));
}

#[tokio::test]
async fn timeline_omits_the_entries_of_other_orders_in_the_same_transaction() {
    let (context, _endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    for id in ["A1", "A2"] {
        cancel_new_order(&context, id).await;
    }
    let released_at = "(SELECT at FROM order_release_log WHERE order_id = 'A1')";
    context.db.execute(&format!("UPDATE {TABLE} SET at = {released_at}")).await;

    let order = context.program.run_json("order show A1").await;

    assert_eq!(order["pending_deliveries"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn unreachable_endpoint_is_reported_without_its_secrets() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let url = "http://hunter2:hunter2@127.0.0.1:0/hunter2?key=hunter2";
    let context = context.with_config(&format!("event = {{ url = '{url}', secret = 'whsec_hunter22' }}"));
    let program = context.program.with_config("log.level = 'debug'");
    cancel_new_order(&context, "A1").await;

    let worker = program.start_worker().await;

    wait_until("a warning", async || !worker.find_log_entries("posting events failed").is_empty()).await;
    let doctor = program.try_run("doctor").await;
    assert_eq!(doctor.code, Some(1));
    let (status, order) = (program.run("status").await, program.run("order show A1").await);
    for output in [doctor.stdout + &doctor.stderr, status.stdout, order.stdout, worker.read_output()] {
        assert!(output.contains("event.url") && !output.contains("hunter2"), "{output}");
    }
}

#[tokio::test]
async fn doctor_reaches_the_endpoint_and_sends_no_event() {
    let (context, mut endpoint) = add_endpoint(TestContext::without_broker(Engine::Sqlite).await).await;
    cancel_new_order(&context, "A1").await;

    let respond = async {
        let request = endpoint.wait_for_request().await;
        assert!(request.body.is_empty() && !request.headers.contains_key("webhook-id"));
        request.respond(405, "");
    };
    let (output, ()) = tokio::join!(context.program.run("doctor"), respond);

    assert!(output.stdout.contains("event.url is reachable") && output.stdout.contains("event.secret"), "{output:?}");
    assert!(endpoint.is_idle());
    assert_eq!(context.db.query_lines(&format!("SELECT claimed_until FROM {TABLE}")).await, ["0"]);
}
