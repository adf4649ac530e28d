//! Files that cannot run in one process.

use super::create_pipeline;
use crate::harness::{Engine, Program, TestContext, on_every_engine};

on_every_engine!(same_tables_are_refused_through_any_url);

async fn assert_refused(program: &Program, reason: &str) {
    let output = program.try_run("run").await;
    for text in ["pipeline0.toml", "pipeline1.toml", reason] {
        output.assert_failed(2, text);
    }
}

async fn same_tables_are_refused_through_any_url(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    let parameter = engine.select_by_dialect("sslmode=disable", "ssl-mode=disabled", "mode=rwc");
    let other_url = context.program.with_env("DATABASE_URL", &format!("{}?{parameter}", context.db.url));
    for other in [&context.program, &other_url] {
        assert_refused(&Program::combine([&context.program, other]), "the same tables").await;
    }
}

#[tokio::test]
async fn conflicting_files_are_refused() {
    let context = TestContext::empty(Engine::Sqlite).await;
    let first = create_pipeline(&context.db, &context.program, "first").await;
    let second = create_pipeline(&context.db, &context.program, "second").await;
    for (setting, reason) in [
        ("broker.delay_queue = 'first.watch'", "the queue \"first.watch\""),
        ("broker.release_key = 'first.release'", "each other's messages"),
        ("event.routing_key = 'first.create'", "each other's messages"),
    ] {
        assert_refused(&Program::combine([&first, &second.with_config(setting)]), reason).await;
    }
    let shards = Program::combine([&first, &second.with_env("DATABASE_URL", &format!("{}.other", context.db.url))]);
    assert_refused(&shards.with_env("DATABASE_URL", &context.db.url), "differ in database.url, but DATABASE_URL").await;

    for (setting, key) in [("orders.id = 'missing'", "orders.id"), ("release.grase = '1s'", "release.grase")] {
        let output = Program::combine([&first, &second.with_config(setting)]).try_run("run").await;
        output.assert_failed(2, &format!("pipeline1.toml: {key}"));
    }
    // The harness passes the first file before the subcommand.
    first.try_run("status --config other.toml").await.assert_failed(2, "only `run` takes several files");
}
