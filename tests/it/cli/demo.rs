//! The demo runs without servers, and refuses a database that has real orders.

use serde_json::json;

use crate::harness::{Engine, Program, TestContext};

#[tokio::test]
async fn demo_without_urls_uses_a_temporary_sqlite_file() {
    let program = Program::new("", None).without_env("DATABASE_URL").without_env("AMQP_URL");
    let output = program.with_config("broker.enabled = true").run("demo --orders 5").await.stdout;
    for expected_text in ["temporary SQLite file", "single-machine mode", "/?token=", "released", "The stock adds up"] {
        assert!(output.contains(expected_text), "{output}");
    }
}

#[tokio::test]
async fn demo_on_real_servers_balances_stock_and_cleans_up() {
    let context = TestContext::empty(Engine::Postgres).await;
    assert_eq!(context.program.run_json("demo --orders 10").await["adds_up"], true);
    for table in ["orders", "order_items", "inventory", "order_release_timers", "order_release_log"] {
        assert_eq!(context.db.count_rows(table).await, 0, "{table}");
    }
    assert_eq!(context.broker().get("queues/{vhost}").await, json!([]));
    assert!(!context.broker().get("exchanges/{vhost}").await.to_string().contains("demo-"));
}

#[tokio::test]
async fn demo_refuses_a_database_with_orders_or_other_tables() {
    let built_in = TestContext::without_broker(Engine::Postgres).await;
    built_in.db.insert_order("A1", &[("A", 2)]).await;
    let own = TestContext::empty(Engine::Mysql).await;
    own.db.execute("CREATE TABLE sale (no int)").await;
    for context in [&built_in, &own] {
        context.program.try_run("demo").await.assert_failed(2, "needs an empty database");
    }
    assert_eq!(
        (built_in.db.count_rows("inventory").await, own.db.query_lines("SHOW TABLES").await),
        (2, vec!["sale".to_owned()])
    );
}
