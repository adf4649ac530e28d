//! Validation at start, and `doctor`.

use super::*;

#[tokio::test]
async fn a_wrong_setting_is_refused_at_start() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let program = context.program.with_config(STOCK_ACTION);
    program.try_run("run").await.assert_failed(2, "REDIS_URL");
    let mixed_actions = format!("{CACHE_ACTION}\n{}", CACHE_ACTION.replace("cache]", "other]\noptional = true"));
    context.program.with_config(&mixed_actions).try_run("run").await.assert_failed(2, "REDIS_URL");

    // No server listens on port 0.
    let program = program.with_env("REDIS_URL", "redis://127.0.0.1:0");
    for (toml, expected) in [
        ("actions.stock.command = 'DECRBY'", "redis.actions.stock.command: unknown variant `DECRBY`, expected one of"),
        ("actions.stock.command = 'HINCRBY'", "redis.actions.stock.rows: no column \"field\""),
        ("actions.stock.command = 'SREM'", "redis.actions.stock.rows: no column \"member\""),
        ("actions.stock.rows = 'SELECT * FROM absent'", "redis.actions.stock.rows: "),
        ("actions.stock.rows = 'SELECT * FROM orders WHERE id = :id'", "redis.actions.stock.rows: :id has no value"),
        ("actions.stock.optional = true", "redis.actions.stock.optional: only a DEL action can be optional"),
        ("marker_ttl = '0s'", "redis.marker_ttl: must be at least"),
        ("ca_file = 'ca.pem'", "redis.ca_file: ca.pem: redis.url does not use TLS"),
    ] {
        program.with_config(&format!("redis.{toml}")).try_run("run").await.assert_failed(2, expected);
    }
}

#[tokio::test]
async fn a_url_without_an_action_changes_nothing() {
    let mut context = TestContext::without_broker(Engine::Sqlite).await;
    context.program = context.program.with_env("REDIS_URL", "not a URL");
    let _worker = context.start_worker().await;

    insert_cancelled_order(&context, "O1", &[("A", 2)]).await;

    assert_eq!(context.db.count_rows("order_release_outbox_redis").await, 0);
    assert!(!context.program.run("doctor").await.stdout.to_lowercase().contains("redis"));
}

#[tokio::test]
async fn doctor_names_each_problem_and_writes_nothing() {
    let (context, redis) = create_context(Engine::Sqlite, "redis").await;
    context.db.insert_order("O1", &[("A", 2)]).await;
    let assert_problem = async |expected: &str| {
        let report = context.program.try_run("doctor --json").await.json();
        let is_problem = |finding: &&serde_json::Value| finding["level"] == "problem" && finding["subject"] == "redis";
        let mut problems = report["findings"].as_array().unwrap().iter().filter(is_problem);
        assert!(problems.any(|problem| problem.to_string().contains(expected)), "{expected}: {report:#}");
    };
    context.program.run("doctor").await;

    for (command, expected) in [
        ("CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru", "volatile-lru"),
        ("ACL SETUSER worker -evalsha", "EVALSHA"),
        ("ACL SETUSER worker -incrby", "INCRBY stock:A"),
        ("ACL SETUSER worker resetkeys ~stock:*", "SET order-release:"),
        ("ACL SETUSER worker resetpass >other", "user name and password"),
    ] {
        redis.execute(command).await;
        assert_problem(expected).await;
    }
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*"]).await, ["stock:A"]);
    redis.server.send_command("kill").await;
    assert_problem("start the server").await;
}
