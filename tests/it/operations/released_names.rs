//! Pins the metric names, labels and JSON fields that dashboards and scripts depend on. New ones may be added.

use serde_json::Value;

use crate::harness::{Engine, MINUTE, Message, TestContext, Worker, http_client};

const TOKEN: &str = "released-names-test-token";

/// Asserts that `object` has each of the space-separated `fields`.
#[track_caller]
fn assert_has_fields(object: &Value, fields: &str) {
    for field in fields.split(' ') {
        assert!(object.get(field).is_some(), "{field} is missing from {object:#}");
    }
}

/// Returns the JSON output of `command`, and the response of the API's `path`.
async fn read_reports(context: &TestContext, worker: &Worker, command: &str, path: &str) -> [Value; 2] {
    let request = http_client().get(format!("http://{}/api/{path}", worker.wait_for_address().await));
    let response = request.bearer_auth(TOKEN).send().await.unwrap().error_for_status().unwrap();
    [context.program.run_json(command).await, response.json().await.unwrap()]
}

async fn assert_metric_names(worker: &Worker) {
    let (_, text) = worker.get("/metrics").await;
    let series = r#"looks_total{verdict="release",trigger="direct"} lateness_seconds_sum lateness_seconds_count
        lateness_seconds_bucket{le="+Inf"} sweep_failures_total subscribed database_up payment_check_up waiting overdue
        oldest_overdue_seconds parked unsent_events paused releasing_stopped events_failing implausible_deadlines"#;
    for name in series.split_whitespace() {
        assert!(text.contains(&format!("\norder_release_{name} ")), "{name} is missing from:\n{text}");
    }
}

#[tokio::test]
async fn metrics_and_json_reports_keep_their_names() {
    let context = TestContext::new(Engine::Sqlite).await.with_config(&format!("http.token = '{TOKEN}'"));
    let worker = context.start_worker().await;
    context.create_order("waiting", 10 * MINUTE).await;
    context.wait_for_due_time("waiting").await;
    context.db.insert_order("released", &[("B", 2)]).await;
    context.db.execute("UPDATE inventory SET reserved = 1 WHERE sku = 'B'").await;
    context.broker().publish_all([Message::direct("released"), Message::with_body("{not json")]).await;
    worker.wait_for_evaluations(1, &["release"]).await;
    context.wait_for_parked(1).await;

    assert_metric_names(&worker).await;
    for status in read_reports(&context, &worker, "status", "status").await {
        assert_has_fields(&status, "now waiting overdue oldest_overdue_seconds parked unsent_events");
        assert_has_fields(&status, "paused paused_since resumes_at");
        assert_has_fields(&status, "event_error implausible_deadlines grace_until stopped_reason");
    }
    for order in read_reports(&context, &worker, "order show waiting", "order?id=waiting").await {
        assert_has_fields(&order, "order_id summary found unpaid paid created_at due_at timer log");
        assert_has_fields(&order["timer"], "state due not_before next_look since tries reason answer");
    }
    for order in read_reports(&context, &worker, "order show released", "order?id=released").await {
        let (release, shortfall) = (&order["log"][0], &order["log"][1]);
        assert_has_fields(release, "at order_id kind detail");
        assert_eq!([&release["kind"], &shortfall["kind"]], ["released", "shortfall"]);
        assert_has_fields(&release["detail"], "event_id cause trigger due_at unannounced restored");
        assert_has_fields(&release["detail"]["restored"]["stock"][0], "sku quantity");
        assert_has_fields(&shortfall["detail"]["stock"][0], "sku taken returned reason");
    }
    for entries in read_reports(&context, &worker, "parked list", "parked").await {
        assert_has_fields(&entries[0], "id kind reason parked_at due_at body_base64 body_bytes");
        assert_eq!(entries[0]["kind"], "unreadable");
    }
    for (command, level) in [("audit --json", "problem"), ("doctor --json", "ok")] {
        let report = context.program.try_run(command).await.json();
        let findings = report["findings"].as_array().unwrap();
        findings.iter().for_each(|finding| assert_has_fields(finding, "level subject message fix"));
        assert!(findings.iter().any(|finding| finding["level"] == level), "{report:#}");
    }
    for (command, fields) in [
        ("parked drop --all", "done refused"),
        ("sweep", "released left"),
        ("pause", "paused resumes_at"),
        ("resume", "paused grace_until"),
    ] {
        assert_has_fields(&context.program.run_json(command).await, fields);
    }
}
