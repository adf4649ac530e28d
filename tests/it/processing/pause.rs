//! A pause stops releases on every worker, and a grace period follows it.

use crate::harness::{Engine, SECOND, TestContext, on_every_engine};

on_every_engine!(orders_due_during_a_pause_can_be_paid_in_the_grace_period);

async fn orders_due_during_a_pause_can_be_paid_in_the_grace_period(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.program.run("pause").await;
    let first = context.start_worker().await;
    for id in ["paid", "left"] {
        context.create_order(id, 100).await;
    }
    first.wait_for_evaluations(2, &["wait", "dead_letter"]).await;
    first.stop().await;
    let second = context.start_worker().await;
    assert_eq!(second.get_metric("paused", &[]).await, 1.0);
    assert_eq!(context.db.get_stock("A").await, (6, 4));

    let grace_ends = context.db.now_ms().await + 8 * SECOND;
    context.program.run("resume --grace 8s").await;
    assert_eq!(context.program.run_json("order pay paid").await["outcome"], "paid");
    context.db.assert_released_after("left", grace_ends).await;
    assert_eq!(context.db.get_stock("A").await, (8, 0));
}

#[tokio::test]
async fn timed_pause_expires_and_its_grace_period_covers_only_orders_due_during_it() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.db.insert_order("during", &[("A", 2)]).await;
    context.program.run("pause --for 2s").await;
    let ends = context.db.now_ms().await + 2 * SECOND;
    context.db.set_deadline("during", -SECOND).await;
    context.db.wait_until_time(ends).await;

    let deadline = context.create_order("after", 100).await;
    context.db.assert_released_after("after", deadline).await;
    worker.wait_for_evaluations(1, &["wait", "timer"]).await;
    assert_eq!(context.program.run_json("status").await["paused"], false);
    let order = context.program.run_json("order show during").await;
    assert!(order["summary"].as_str().unwrap().contains("grace period after a pause"), "{order}");
}

#[tokio::test]
async fn dry_run_lists_exactly_what_the_sweep_releases_and_counts() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    for id in ["overdue", "extended"] {
        context.db.insert_order(id, &[("A", 2)]).await;
        context.db.set_deadline(id, -SECOND).await;
    }
    context.program.run("order extend extended --for 1h").await;

    let listed = context.program.run_json("sweep --dry-run").await;
    context.program.run("sweep").await;

    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["order_id"]), (1, &"overdue".into()));
    assert_eq!(context.db.query_lines("SELECT order_id FROM cancellations").await, ["overdue"]);
    assert_eq!(context.db.query_lines("SELECT released FROM order_release_tallies").await, ["1"]);
}
