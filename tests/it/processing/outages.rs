//! After a worker outage or a database clock step, a grace period lets delayed payments complete.

use crate::harness::*;

on_every_engine!(
    orders_due_during_an_outage_get_a_grace_period,
    pause_grace_period_covers_orders_due_while_no_worker_ran,
);

async fn orders_due_during_an_outage_get_a_grace_period(engine: Engine) {
    const GRACE: i64 = 4 * SECOND;
    let context =
        TestContext::new(engine).await.with_config("release = { outage_threshold = '3s', outage_grace = '4s' }");
    context.start_worker().await.stop().await;
    let stopped_at = context.db.now_ms().await;
    for id in ["paid", "by-message"] {
        context.create_order(id, 100).await;
    }
    context.db.insert_order("by-row", &[("A", 2)]).await;
    context.db.set_deadline("by-row", 100).await;
    context.db.wait_until_time(stopped_at + GRACE).await;

    let started_at = context.db.now_ms().await;
    let worker = context.start_worker().await;
    worker.wait_for_evaluations(2, &["dead_letter"]).await;

    assert_eq!(context.program.try_run("order pay paid --json").await.json()["outcome"], "paid");
    for id in ["by-message", "by-row"] {
        context.db.assert_released_after(id, started_at + GRACE).await;
    }
}

async fn pause_grace_period_covers_orders_due_while_no_worker_ran(engine: Engine) {
    let context = TestContext::new(engine).await;
    context.program.run("topology --apply").await;
    context.program.run("pause").await;
    let deadline = context.create_order("by-ttl", 100).await;
    context.db.insert_order("by-direct", &[("A", 2)]).await;
    context.broker().publish(Message::direct("by-direct")).await;
    context.db.wait_until_time(deadline + SECOND).await;
    let grace_ends_at = context.db.now_ms().await + 6 * SECOND;
    context.program.run("resume --grace 6s").await;
    // A second pause does not end the first one's grace period.
    context.program.run("pause").await;
    context.program.run("resume --grace 0s").await;

    let _worker = context.start_worker().await;

    for id in ["by-ttl", "by-direct"] {
        context.db.assert_released_after(id, grace_ends_at).await;
    }
}

/// SQLite's clock is the worker's, so a worker with a shifted clock sees the database's clock step.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn clock_that_steps_ahead_and_back_releases_nothing_early_and_delays_nothing() {
    let context = TestContext::new(Engine::Sqlite).await;
    let worker = context.start_worker().await;
    let deadline = context.create_order("before", 10 * SECOND).await;
    context.wait_for_due_time("before").await;
    worker.stop().await;

    let shifted_worker = context.program.with_clock_shifted(HOUR).start_worker().await;
    shifted_worker.wait_for_evaluations(1, &["timer"]).await;
    let deadline_during = context.create_order("during", 8 * SECOND).await;
    context.wait_for_due_time("during").await;
    shifted_worker.stop().await;
    assert_eq!(context.db.count_rows("cancellations").await, 0);

    let _worker = context.start_worker().await;
    context.db.assert_released_after("before", deadline).await;
    context.db.assert_released_after("during", deadline_during).await;
}

#[tokio::test]
async fn no_release_commits_after_pause_has_returned() {
    // The mapping restores no counter, and the `advisory_lock` trigger blocks on an advisory lock that the test holds.
    let mapping =
        "[orders]\ntable = 'orders'\nid = 'id'\nunpaid = \"status = 'pending'\"\ncancel = \"status = 'cancelled'\"";
    let context = TestContext::new(Engine::Postgres).await.with_config(mapping);
    let wait_for_lock = "WHILE NOT pg_try_advisory_xact_lock(1) LOOP PERFORM pg_sleep(0.01); END LOOP";
    context
        .db
        .execute(&Engine::Postgres.create_trigger_sql("gate", "orders", "NEW.status = 'cancelled'", wait_for_lock))
        .await;
    let worker = context.start_worker().await;
    let advisory_lock = context.db.begin("SELECT pg_advisory_xact_lock(1)").await;
    context.create_order("A1", 0).await;
    let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    wait_until("the release to block in the trigger", async || context.db.count_rows(waiting).await > 0).await;

    context.program.run("pause").await;
    advisory_lock.commit().await;

    worker.wait_for_evaluations(1, &[]).await;
    wait_until_equal("the number of blocked transactions", async || context.db.count_rows(waiting).await, 0).await;
    worker.stop().await;
    assert_eq!(context.db.get_status("A1").await, "pending");
}

#[tokio::test]
async fn release_statistics_survive_a_failed_write() {
    let context = TestContext::new(Engine::Postgres).await;
    let worker = context.start_worker().await;
    context.db.execute("ALTER TABLE order_release_tallies ADD CONSTRAINT reject_all CHECK (false)").await;
    context.create_order("A1", 0).await;
    wait_until("a failed write", async || !worker.find_log_entries("reject_all").is_empty()).await;

    context.db.execute("ALTER TABLE order_release_tallies DROP CONSTRAINT reject_all").await;

    let read_counts = async || context.db.query_lines("SELECT released FROM order_release_tallies").await;
    wait_until_equal("the release counts", read_counts, ["1"]).await;
}
