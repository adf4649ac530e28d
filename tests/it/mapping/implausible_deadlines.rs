//! A deadline that indicates a wrong time zone or a wrong expression is ignored, and raises an alert.

use super::*;

on_every_engine!(
    message_ttl_overrides_a_deadline_that_passed_long_before_it,
    new_order_that_is_long_overdue_gets_a_window_from_its_discovery,
    computed_window_of_zero_releases_nothing,
);

const WINDOW: i64 = 5 * SECOND;

/// The shop stores UTC although `database.time_zone` is Asia/Shanghai. The worker was installed a day ago.
async fn create_shop(engine: Engine, mapping: &str) -> TestContext {
    let columns =
        format!("added {0} NULL, ends {0} NULL", engine.select_by_dialect("timestamp", "datetime(3)", "text"));
    let context =
        create_shop_with_columns(engine, &columns, "database.time_zone = 'Asia/Shanghai'\norders.deadline = 'ends'")
            .await
            .with_config(mapping);
    context.program.run("migrate").await;
    context.db.execute("UPDATE order_release_state SET installed_at = installed_at - 86400000000").await;
    context
}

async fn assert_alert(context: &TestContext, worker: &Worker) {
    wait_until("the alert", async || worker.get_metric("implausible_deadlines", &[]).await > 0.0).await;
    let doctor = context.program.try_run("doctor").await;
    assert!(doctor.code == Some(1) && doctor.stdout.contains("implausible"), "{doctor:?}");
}

async fn message_ttl_overrides_a_deadline_that_passed_long_before_it(engine: Engine) {
    let context = create_shop(engine, "").await;
    let worker = context.start_worker().await;
    let deadline = context.publish_order_created("1", WINDOW).await;
    context.publish_order_created("2", 30 * MINUTE).await;
    context.wait_for_due_time("2").await;

    insert_sale(&context, "1", "short", &[("ends", &engine.now_plus_sql(WINDOW))]).await;
    insert_sale(&context, "2", "long", &[("ends", &engine.now_plus_sql(30 * MINUTE))]).await;

    context.db.assert_released_after("short", deadline).await;
    assert_alert(&context, &worker).await;
    assert_eq!(list_cancelled_labels(&context).await, ["short"]);
}

async fn new_order_that_is_long_overdue_gets_a_window_from_its_discovery(engine: Engine) {
    let context = create_shop(engine, "broker.enabled = false\norders.created = 'added'").await;
    let worker = context.start_worker().await;
    insert_sale(&context, "1", "first", &[("ends", &engine.now_plus_sql(8 * HOUR))]).await;
    context.db.wait_for_cancellation("first").await;

    let placed_at = context.db.now_ms().await;
    for (id, label, window) in [("2", "short", WINDOW), ("3", "long", 30 * MINUTE)] {
        insert_sale(&context, id, label, &[("added", &engine.now_plus_sql(0)), ("ends", &engine.now_plus_sql(window))])
            .await;
    }

    context.db.assert_released_after("short", placed_at + WINDOW - 1).await;
    assert_alert(&context, &worker).await;
    assert_eq!(list_cancelled_labels(&context).await, ["first", "short"]);
}

#[tokio::test]
async fn late_message_without_a_ttl_does_not_make_a_deadline_implausible() {
    let context = create_shop(Engine::Postgres, "orders.created = 'added'\nsweep.enabled = false").await;
    context.program.run("topology --apply").await;
    let time_in = |offset| Engine::Postgres.now_plus_sql(8 * HOUR + offset);
    insert_sale(&context, "1", "overdue", &[("added", &time_in(-40 * MINUTE)), ("ends", &time_in(-10 * MINUTE))]).await;
    context.broker().publish_all([Message::created("1"), Message::direct("1")]).await;

    let _worker = context.start_worker().await;

    context.db.wait_for_cancellation("overdue").await;
}

async fn computed_window_of_zero_releases_nothing(engine: Engine) {
    // MySQL reads a JSON-encoded setting, with its quotes, as 0.
    let deadline = engine.select_by_dialect(
        "added + interval '0 hours'",
        "added + INTERVAL CONCAT(CHAR(34), 2, CHAR(34)) HOUR",
        "strftime('%Y-%m-%d %H:%M:%f', added, '0 hours')",
    );
    let mapping = format!("database.time_zone = 'UTC'\norders.created = 'added'\norders.deadline = \"{deadline}\"");
    let context = create_shop(engine, &mapping).await;
    let worker = context.start_worker().await;

    for (id, label) in [("1", "announced"), ("2", "unannounced")] {
        insert_sale(&context, id, label, &[("added", &engine.now_plus_sql(0))]).await;
    }
    let deadline = context.publish_order_created("1", WINDOW).await;

    context.db.assert_released_after("announced", deadline).await;
    assert_alert(&context, &worker).await;
    assert_eq!(list_cancelled_labels(&context).await, ["announced"]);
}
