//! Idle connections and wrong tokens cannot stop the HTTP endpoints.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

const TOKEN: &str = "0123456789abcdef";
const UNFINISHED_HEADERS: &str = "GET /healthz HTTP/1.1\r\nHost: worker\r\n";
const UNFINISHED_BODY: &str = "POST /login HTTP/1.1\r\nHost: worker\r\nContent-Length: 100\r\n\r\ntoken=";

async fn open_connection(worker: &Worker, request: &str) -> TcpStream {
    let mut stream = with_timeout("a connection", TcpStream::connect(worker.wait_for_address().await)).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn unfinished_requests_leave_file_descriptors_for_probes_and_reconnects() {
    let context = TestContext::new(Engine::Postgres).await.with_config(&format!("http.token = '{TOKEN}'"));
    let (database, broker) = tokio::join!(Proxy::start(&context.db.url), Proxy::start(&context.broker().url));
    let worker =
        context.program.with_env("DATABASE_URL", &database.url).with_env("AMQP_URL", &broker.url).start_worker().await;
    // 256 is a quarter of the usual limit, so the test process can exceed it without reaching its own.
    let prlimit =
        std::process::Command::new("prlimit").arg(format!("--pid={}", worker.pid())).arg("--nofile=256").status();
    assert!(prlimit.unwrap().success());

    let mut streams = Vec::new();
    for request in [UNFINISHED_HEADERS, UNFINISHED_BODY].repeat(150) {
        streams.push(open_connection(&worker, request).await);
    }

    assert_eq!(worker.get("/healthz").await.0, 200);
    for proxy in [&database, &broker] {
        proxy.disconnect();
        proxy.clear_faults();
    }
    context.create_order("A1", 0).await;
    context.db.wait_for_cancellation("A1").await;
    assert!(!worker.read_output().contains("Too many open files"));
}

#[tokio::test]
async fn connection_without_a_complete_request_is_closed_after_a_timeout() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(&format!("http.token = '{TOKEN}'"));
    let worker = context.start_worker().await;
    let keep_alive = format!("{UNFINISHED_HEADERS}\r\n");

    join_all(["", UNFINISHED_HEADERS, &keep_alive].map(async |request| {
        let mut stream = open_connection(&worker, request).await;
        with_timeout("the end of the stream", stream.read_to_end(&mut Vec::new())).await.unwrap();
    }))
    .await;
}

#[tokio::test]
async fn token_shorter_than_16_characters_is_refused() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    for token in ["a", &TOKEN[1..], "口令口令口令"] {
        let output = context.program.with_config(&format!("http.token = '{token}'")).try_run("run").await;
        output.assert_failed(2, "http.token");
        output.assert_failed(2, "at least 16");
    }
}

#[tokio::test]
async fn wrong_tokens_are_throttled_and_logged_on_every_entry_point() {
    let context = TestContext::without_broker(Engine::Sqlite).await.with_config(&format!("http.token = '{TOKEN}'"));
    for entry_point in ["api", "page", "link", "form", "cookie"] {
        let worker = context.start_worker().await;
        let url = format!("http://{}", worker.wait_for_address().await);
        let send_token = async |entry_point: &str, token: &str| {
            let request = match entry_point {
                "api" => http_client().get(format!("{url}/api/status")).bearer_auth(token),
                "page" => http_client().get(&url).bearer_auth(token),
                "link" => http_client().get(format!("{url}/?token={token}")),
                "form" => http_client().post(format!("{url}/login")).body(format!("token={token}")),
                _ => http_client().get(&url).header("cookie", format!("order_release_session=9999999999.a.{token}")),
            };
            request.send().await.unwrap()
        };

        let responses = join_all((0..60).map(|_| send_token(entry_point, "wrong-guess"))).await;

        let throttled: Vec<_> =
            responses.iter().filter(|response| response.headers().contains_key("retry-after")).collect();
        assert_eq!(throttled.len(), 50, "{entry_point}");
        assert_eq!(throttled[0].status(), if matches!(entry_point, "page" | "cookie") { 303 } else { 429 });
        for (entry_point, expected) in [("api", 200), ("page", 200), ("link", 303), ("form", 303)] {
            assert_eq!(send_token(entry_point, TOKEN).await.status(), expected, "{entry_point}");
        }
        let entries = worker.find_log_entries("wrong http.token");
        assert!((1..30).contains(&entries.len()), "{entry_point}: {entries:?}");
        assert_eq!(entries[0]["peer"], "127.0.0.1");
        assert!(!worker.read_output().contains("wrong-guess"));
    }
}
