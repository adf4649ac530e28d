//! The metrics, log, console and API of a process with several pipelines.

use serde_json::json;

use super::{create_pipeline, insert_order};
use crate::harness::{Engine, Program, TestContext, Worker};
use crate::http::console::client::{ConsoleClient, TOKEN_CONFIG};

/// Starts the unnamed pipeline and `second`, which has released the order B1.
async fn start_pipelines() -> (TestContext, Worker) {
    let context = TestContext::new(Engine::Sqlite).await;
    let second = create_pipeline(&context.db, &context.program, "second").await;
    let worker = Program::combine([&context.program.with_config(TOKEN_CONFIG), &second]).start_worker().await;
    context.broker().publish(insert_order(&context.db, "second", "B1").await).await;
    worker.wait_for_evaluations(1, &["second", "release"]).await;
    (context, worker)
}

#[tokio::test]
async fn metrics_and_log_lines_name_the_pipeline() {
    let (_context, worker) = start_pipelines().await;
    let (_, text) = worker.get("/metrics").await;
    let expected =
        "# TYPE order_release_lateness_seconds histogram\norder_release_lateness_seconds_sum{pipeline=\"default\"}";
    assert!(text.contains(expected) && text.ends_with("\n# EOF\n"), "{text}");
    assert_eq!(text.matches("# TYPE order_release_waiting ").count(), 1, "{text}");
    assert!(text.lines().all(|line| line.starts_with('#') || line.contains("pipeline=\"")), "{text}");
    assert_eq!(worker.get_metric("lateness_seconds_count", &["default"]).await, 0.0);
    assert_eq!(worker.get_metric("lateness_seconds_count", &["second"]).await, 1.0);

    assert_eq!(worker.find_log_entries("second.release")[0]["span"]["pipeline"], "second");
    for entry in worker.find_log_entries("") {
        assert!(entry["span"]["pipeline"].is_string() || entry["message"] == "listening", "{entry}");
    }
}

#[tokio::test]
async fn console_and_api_switch_between_pipelines() {
    let (_context, worker) = start_pipelines().await;
    let (browser, api) = (ConsoleClient::log_in(&worker).await, ConsoleClient::with_bearer_token(&worker).await);
    let anonymous = ConsoleClient::anonymous(&worker).await;
    assert_eq!(
        anonymous.get("/pipelines/second/pause").await.expect_redirect(),
        "/login?next=%2Fpipelines%2Fsecond%2Fpause"
    );
    for path in ["/api/pipelines", "/api/pipelines/second/status"] {
        assert_eq!(anonymous.get(path).await.status, 401);
    }
    assert_eq!(browser.get("/").await.get_element_text("attention"), "Attention is needed by 0 of 2");

    let paused = browser.submit_form("/pipelines/second/pause", &[("action", "pause")]).await;
    assert_eq!(paused.expect_redirect(), "/pipelines/second/pause");
    let first_page = browser.get("/").await;
    assert_eq!(first_page.get_element_text("state-second"), "needs attention");
    assert_eq!(first_page.get_element_text("state-default"), "ok");
    assert_eq!(api.get("/api/pipelines").await.json()[1]["problems"], json!(["releasing is paused"]));
    assert_eq!(api.get("/api/pipelines/second/status").await.json()["paused"], true);
    assert_eq!(api.get("/api/status").await.json()["paused"], false);
    assert_eq!(api.post_json("/api/pipelines/third/pause", json!({})).await.status, 404);
    assert_eq!(browser.get("/parked").await.get_element_text("pipeline"), "default");

    // Only the switcher and the session's routes lead away from a pipeline. This one restores nothing.
    for path in ["", "/order", "/order?id=B1", "/parked?dropped=1", "/pause"] {
        let page = browser.get(&format!("/pipelines/second{path}")).await;
        assert_eq!((page.status, page.get_element_text("pipeline")), (200, "second"));
        assert!(!page.text.contains("stock"), "{page:?}");
        for link in ["href=\"", "action=\""].iter().flat_map(|attribute| page.text.split(attribute).skip(1)) {
            let link = link.split('"').next().unwrap();
            let is_shared = ["/", "/logout", "/console.css", "/icon.svg"].contains(&link);
            assert!(is_shared || link.starts_with("/pipelines/"), "{path} links to {link}");
        }
    }
}
