//! `name` separates the worker's tables in one database.

use super::create_pipeline;
use crate::harness::{Engine, Session, TestContext, on_every_engine};

on_every_engine!(named_pipelines_have_their_own_log_and_pause);

async fn named_pipelines_have_their_own_log_and_pause(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    // One name is that of a table, and the other has the maximum length.
    for name in ["outbox", &"n".repeat(24)] {
        let program = create_pipeline(&context.db, &context.program, name).await;
        program.try_run("status").await.assert_failed(2, "migrate");
        program.run("migrate").await;
        assert_eq!(program.run_json("status").await["paused"], false);
        context.db.execute(&format!("INSERT INTO {name}_order VALUES ('A1', 'open')")).await;
        program.run("order cancel A1").await;
        program.run("pause").await;
        assert_eq!(context.db.count_rows(&format!("order_release_{name}__log")).await, 2);
        assert_eq!(context.db.count_rows(&format!("order_release_{name}__outbox_webhook")).await, 0);
    }
    assert_eq!(context.db.count_rows("order_release_log").await, 0);
    assert_eq!(context.program.run_json("status").await["paused"], false);
    context
        .program
        .with_config("name = 'Auto-Confirm'")
        .try_run("migrate")
        .await
        .assert_failed(2, "name: \"Auto-Confirm\"");
}

#[tokio::test]
async fn library_writes_to_the_named_tables() {
    let context = TestContext::empty(Engine::Postgres).await.with_config("name = 'shop'").with_builtin_tables().await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let config = order_release::Config::from_toml(&context.program.to_toml()).unwrap();
    let Session::Postgres(mut connection) = context.db.begin("SELECT 1").await else { unreachable!() };

    let shop = order_release::Shop::open(&mut connection, &config).await.unwrap();
    assert_eq!(shop.cancel(&mut connection, "A1").await.unwrap(), order_release::Cancellation::Cancelled);
    Session::Postgres(connection).commit().await;
    assert_eq!(context.db.query_value("SELECT order_id FROM order_release_shop__log").await, "A1");
}

#[tokio::test]
async fn queues_of_one_pipeline_are_refused_to_another_process() {
    let context = TestContext::empty(Engine::Postgres).await;
    let first = create_pipeline(&context.db, &context.program, "first").await;
    let _worker = first.start_worker().await;
    first.with_config("name = 'second'").try_run("run").await.assert_failed(2, "pipeline first");
}
