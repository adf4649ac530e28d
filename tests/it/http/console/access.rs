//! The console requires the token, and state changes require a CSRF token.

use serde_json::json;

use super::client::{ConsoleClient, TOKEN, TOKEN_CONFIG, encode_form};
use crate::harness::{Engine, TestContext};

const PAGES: [&str; 4] = ["/", "/order", "/parked", "/pause"];
const FORMS: [&str; 3] = ["/parked", "/pause", "/logout"];
const API_GET_PATHS: [&str; 3] = ["/api/status", "/api/order?id=A1", "/api/parked"];
const API_POST_PATHS: [&str; 4] = ["/api/parked/replay", "/api/parked/drop", "/api/pause", "/api/resume"];

async fn create_context() -> TestContext {
    TestContext::without_broker(Engine::Sqlite).await.with_config(TOKEN_CONFIG)
}

#[tokio::test]
async fn console_is_disabled_without_a_token() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let worker = context.start_worker().await;
    let api_client = ConsoleClient::with_bearer_token(&worker).await;
    for path in [&PAGES[..], &FORMS, &API_GET_PATHS, &API_POST_PATHS, &["/login", "/console.css", "/?token="]].concat()
    {
        assert_eq!((api_client.get(path).await.status, api_client.post(path, &[]).await.status), (404, 404), "{path}");
    }
    context.program.with_config("http.token = ' '").try_run("run").await.assert_failed(2, "http.token");
}

#[tokio::test]
async fn unauthenticated_request_gets_the_login_form_or_401() {
    let context = create_context().await;
    let invalid_headers = [
        ("authorization", "Bearer 0123456789abcde"),
        ("authorization", "Bearer "),
        ("authorization", "Basic 0123456789abcdef"),
        ("cookie", "order_release_session=0123456789abcdef"),
        ("cookie", "order_release_session=99999999999.0."),
        ("accept", "*/*"),
    ];
    for (name, value) in invalid_headers {
        // Two workers share the requests, so that each stays below the throttling threshold.
        let workers = tokio::join!(context.start_worker(), context.start_worker());
        let client = ConsoleClient::anonymous(&workers.0).await.with_header(name, value);
        for path in PAGES {
            assert!(client.get(path).await.expect_redirect().starts_with("/login"), "{path}");
        }
        for path in FORMS {
            assert_eq!(client.post(path, &[("action", "pause")]).await.expect_redirect(), "/login");
        }
        let client = ConsoleClient::anonymous(&workers.1).await.with_header(name, value);
        for path in API_GET_PATHS {
            client.get(path).await.assert_contains(401, "Bearer");
        }
        for path in API_POST_PATHS {
            client.post_json(path, json!({})).await.assert_contains(401, "Bearer");
        }
    }
    let worker = context.start_worker().await;
    let anonymous = ConsoleClient::anonymous(&worker).await;
    for refused in [anonymous.get("/?token=").await, anonymous.post("/login", &[("token", "guess")]).await] {
        refused.assert_contains(401, "That is not the token");
        assert_eq!(refused.get_cookie(), "");
    }
    for path in ["/login", "/console.css", "/healthz", "/metrics"] {
        assert_eq!(anonymous.get(path).await.status, 200, "{path}");
    }
    assert_eq!(context.program.run_json("status").await["paused"], false);
}

#[tokio::test]
async fn login_link_sets_a_cookie_valid_on_every_worker_with_that_token() {
    let context = create_context().await;
    let (first, second) = (context.start_worker().await, context.start_worker().await);
    let anonymous = ConsoleClient::anonymous(&first).await;
    let link = anonymous.get(&format!("/?token={TOKEN}")).await;
    assert_eq!(link.expect_redirect(), "/");
    let cookie = link.get_header("set-cookie");
    assert!(cookie.ends_with("; HttpOnly; SameSite=Lax; Path=/; Max-Age=43200") && !cookie.contains(TOKEN), "{cookie}");
    let over_tls = anonymous.with_header("x-forwarded-proto", "https").get(&format!("/?token={TOKEN}")).await;
    assert!(over_tls.get_header("set-cookie").contains("; Secure;"));

    let browser = anonymous.with_header("cookie", &format!("theme=dunkelgrün; {}", link.get_cookie()));
    let page = browser.get("/pause").await;
    let second_client = ConsoleClient { address: second.wait_for_address().await.into(), ..browser.clone() };
    assert_eq!(
        second_client.post("/pause", &[("csrf", page.get_csrf()), ("action", "pause")]).await.expect_redirect(),
        "/pause"
    );

    let rotated = context.program.with_config("http.token = 'another-long-token'").start_worker().await;
    let outdated = ConsoleClient { address: rotated.wait_for_address().await.into(), ..browser.clone() };
    assert_eq!(outdated.get("/").await.expect_redirect(), "/login");

    let logout = browser.post("/logout", &[("csrf", page.get_csrf())]).await;
    assert!(
        logout
            .get_header("set-cookie")
            .starts_with("order_release_session=; HttpOnly; SameSite=Lax; Path=/; Max-Age=0")
    );
    assert!(!first.read_output().contains(TOKEN));
}

#[tokio::test]
async fn login_redirects_to_the_requested_page_and_never_off_site() {
    let context = create_context().await;
    let worker = context.start_worker().await;
    let anonymous = ConsoleClient::anonymous(&worker).await;
    let requested_path = "/order?id=a%2Fb";
    let login = anonymous.get(requested_path).await;
    assert_eq!(login.expect_redirect(), format!("/login?{}", encode_form(&[("next", requested_path)])));
    anonymous
        .get(login.expect_redirect())
        .await
        .assert_contains(200, &format!("name=\"next\" value=\"{requested_path}\""));
    let external_targets = ["https://a.test", "//a.test", "/\\a.test", "/\t/a.test", "/\n", ""].map(|next| (next, "/"));
    for (next, target) in external_targets.into_iter().chain([(requested_path, requested_path)]) {
        assert_eq!(anonymous.post("/login", &[("token", TOKEN), ("next", next)]).await.expect_redirect(), target);
    }
}

#[tokio::test]
async fn cookie_without_a_csrf_token_changes_nothing() {
    let context = create_context().await;
    let worker = context.start_worker().await;
    let browser = ConsoleClient::log_in(&worker).await;
    let other_session = ConsoleClient::log_in(&worker).await.get("/").await;
    for path in FORMS {
        for csrf in [("none", ""), ("csrf", ""), ("csrf", other_session.get_csrf())] {
            browser.post(path, &[csrf, ("action", "pause")]).await.assert_contains(403, "another site");
        }
    }
    assert_eq!(browser.post_json("/api/pause", json!({})).await.status, 401);
    assert_eq!(browser.get("/pause?action=pause").await.status, 200);
    assert_eq!(context.program.run_json("status").await["paused"], false);
}

#[tokio::test]
async fn pages_have_no_scripts_no_caching_and_no_auto_refresh_on_forms() {
    let context = create_context().await;
    let worker = context.start_worker().await;
    let api_client = ConsoleClient::with_bearer_token(&worker).await;
    for path in [&PAGES[..], &API_GET_PATHS, &["/login", "/order?id=A1"]].concat() {
        let response = api_client.get(path).await;
        let policy = response.get_header("content-security-policy");
        assert!(policy.starts_with("default-src 'none';") && policy.contains("frame-ancestors 'none'"), "{path}");
        assert_eq!(response.get_header("cache-control"), "no-store", "{path}");
        assert!(!response.text.contains("<script") && !response.text.contains("style="), "{path}");
        let visible_input_count =
            response.text.matches("<input").count() - response.text.matches("<input type=\"hidden\"").count();
        assert!(visible_input_count == 0 || !response.text.contains("refresh"), "{path}");
    }
    api_client.get("/").await.assert_contains(200, "http-equiv=\"refresh\"");
}
