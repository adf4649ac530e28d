//! Mapped timestamps: in any time zone, missing, or far in the past.

use serde_json::json;

use super::*;

on_every_engine!(
    zone_less_columns_are_read_and_written_in_the_shops_zone,
    without_a_creation_time_a_shortened_ttl_still_releases_nothing_early,
    orders_overdue_before_installation_need_sweep_all,
    new_order_is_released_although_its_deadline_is_set_to_long_ago,
    placeholder_time_counts_as_null_and_a_far_future_time_as_a_deadline,
);
on_servers!(columns_that_carry_a_zone_ignore_the_shops_zone, column_defaults_use_the_shops_zone);

/// One zone on each side of UTC, neither with daylight saving.
const ZONES: [(&str, i64); 2] = [("Asia/Shanghai", 8 * HOUR), ("America/Bogota", -5 * HOUR)];

fn get_zoneless_type(engine: Engine) -> &'static str {
    engine.select_by_dialect("timestamp", "datetime(3)", "text")
}

/// A shop whose sales are due an hour after they were `added`.
async fn create_hourly_shop(engine: Engine, time_type: &str, zone: &str) -> TestContext {
    let deadline = engine.select_by_dialect(
        "added + interval '1 hour'",
        "added + INTERVAL 1 HOUR",
        "strftime('%Y-%m-%d %H:%M:%f', added, '1 hour')",
    );
    let mapping = format!(
        r#"database.time_zone = "{zone}"
           orders.created = "added"
           orders.deadline = "{deadline}"
           orders.cancel = "state = 103, ended = :now""#
    );
    let columns = format!("added {time_type} NULL, ended {time_type} NULL");
    create_shop_with_columns(engine, &columns, &mapping).await
}

/// `offset` is how far ahead of UTC the columns read in a UTC session.
async fn assert_deadlines_apply(context: TestContext, offset: i64) {
    let engine = context.db.engine;
    let worker = context.start_worker().await;
    let deadline = context.db.now_ms().await + 2 * SECOND;
    let added = |ago: i64| engine.now_plus_sql(offset - ago);
    insert_sale(&context, "1", "soon", &[("added", &added(HOUR - 2 * SECOND))]).await;
    insert_sale(&context, "2", "later", &[("added", &added(30 * MINUTE))]).await;

    context.db.assert_released_after("soon", deadline).await;
    evaluate_orders(&context, &worker, &["2"]).await;

    assert_eq!(list_cancelled_labels(&context).await, ["soon"]);
    let ended = format!("SELECT {} FROM sale WHERE no = 1", engine.epoch_ms_sql("ended"));
    let ended = context.db.query_number(&ended).await - offset;
    assert!((deadline..deadline + MINUTE).contains(&ended), "{ended}");
}

async fn column_defaults_use_the_shops_zone(engine: Engine) {
    let (zone, offset) = ZONES[0];
    let mapping = format!("database.time_zone = '{zone}'\norders.also = ['INSERT INTO history (no) VALUES (:no)']");
    let context = DEFAULT_TABLES.create(engine, &mapping).await;
    let column = engine.select_by_dialect("timestamp", "datetime", "");
    context.db.execute(&format!("CREATE TABLE history (no bigint, at {column} DEFAULT CURRENT_TIMESTAMP)")).await;
    insert_sale(&context, "1", "first", &[]).await;

    context.program.run("migrate").await;
    context.program.run("order cancel 1").await;

    let written_at = context.db.query_number(&format!("SELECT {} FROM history", engine.epoch_ms_sql("at"))).await;
    let error = written_at - offset - context.db.now_ms().await;
    assert!(error.abs() < MINUTE, "{error}");
}

async fn zone_less_columns_are_read_and_written_in_the_shops_zone(engine: Engine) {
    for (zone, offset) in ZONES {
        let context = create_hourly_shop(engine, get_zoneless_type(engine), zone).await;
        assert_deadlines_apply(context, offset).await;
    }
}

async fn columns_that_carry_a_zone_ignore_the_shops_zone(engine: Engine) {
    for (zone, _) in ZONES {
        let time_type = engine.select_by_dialect("timestamptz", "timestamp(3)", "");
        assert_deadlines_apply(create_hourly_shop(engine, time_type, zone).await, 0).await;
    }
}

async fn without_a_creation_time_a_shortened_ttl_still_releases_nothing_early(engine: Engine) {
    let context = create_hourly_shop(engine, get_zoneless_type(engine), "UTC").await;
    let policy = json!({"message-ttl": 500});
    context.broker().set_delay_policy(policy).await;
    let _worker = context.start_worker().await;
    insert_sale(&context, "1", "1", &[]).await;

    let deadline = context.publish_order_created("1", 3 * SECOND).await;

    context.db.assert_released_after("1", deadline).await;
}

async fn orders_overdue_before_installation_need_sweep_all(engine: Engine) {
    let context = create_hourly_shop(engine, get_zoneless_type(engine), "UTC").await;
    for no in ["7001", "7002", "7003"] {
        insert_sale(&context, no, no, &[("added", "'2019-06-01 12:00:00'")]).await;
    }
    let worker = context.start_worker().await;
    let just_due = engine.now_plus_sql(-HOUR);
    insert_sale(&context, "1", "new", &[("added", &just_due)]).await;

    context.db.wait_for_cancellation("new").await;
    let reported = async || !worker.find_log_entries("sweep --all").is_empty();
    wait_until("the old orders to be reported", reported).await;
    let listed = context.program.run("sweep --all --dry-run").await.stdout;
    assert!(listed.contains("7002") && listed.contains("3 orders would be released."), "{listed}");
    let listed = context.program.run("sweep --dry-run").await.stdout;
    assert!(listed.contains("0 orders would be released, and 3 more with --all"), "{listed}");
    assert_eq!(list_cancelled_labels(&context).await, ["new"]);

    context.program.run("sweep --all").await;
    context.db.wait_for_cancellations(4).await;
    assert_eq!(get_stock_amounts(&context).await, ["8", "16"]);
}

/// SQLite uses the worker's clock, so the test can set it to the time of a daylight saving transition.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn daylight_saving_change_releases_nothing_early() {
    for (now, due, not_due) in [
        // Fall back: the clock shows 01:45 for the first time, and a deadline of 01:30 may mean its second occurrence.
        ("2026-11-01T05:45:00Z", "2026-10-31 23:50", "2026-11-01 00:30"),
        // Spring forward: the clock shows 03:05, and an hour from 01:15 ends at 03:15, not at the skipped 02:15.
        ("2026-03-08T07:05:00Z", "2026-03-08 00:50", "2026-03-08 01:15"),
    ] {
        let context = create_hourly_shop(Engine::Sqlite, "text", "America/New_York").await;
        insert_sale(&context, "1", "due", &[("added", &format!("'{due}'"))]).await;
        insert_sale(&context, "2", "not due", &[("added", &format!("'{not_due}'"))]).await;
        let now = chrono::DateTime::parse_from_rfc3339(now).unwrap();
        let shift = now.timestamp_millis() - context.db.now_ms().await;
        let worker = context.program.with_clock_shifted(shift).start_worker().await;

        evaluate_orders(&context, &worker, &["1", "2"]).await;

        assert_eq!(list_cancelled_labels(&context).await, ["due"], "at {now}");
    }
}

async fn new_order_is_released_although_its_deadline_is_set_to_long_ago(engine: Engine) {
    let mapping = "database.time_zone = 'Asia/Shanghai'\norders.created = 'added'\norders.deadline = 'ends'";
    let context =
        create_shop_with_columns(engine, &format!("added {0} NULL, ends {0} NULL", get_zoneless_type(engine)), mapping)
            .await;
    let context = context.with_config("release.default_window = '2s'");
    let _worker = context.start_worker().await;
    let (now, past) = (engine.now_plus_sql(8 * HOUR + SECOND), engine.now_plus_sql(7 * HOUR));
    insert_sale(&context, "1", "old", &[("added", &past), ("ends", &past)]).await;
    insert_sale(&context, "2", "new", &[("added", &now), ("ends", &past)]).await;

    context.db.wait_for_cancellation("new").await;
    assert_eq!(list_cancelled_labels(&context).await, ["new"]);
}

async fn placeholder_time_counts_as_null_and_a_far_future_time_as_a_deadline(engine: Engine) {
    let mapping = "database.time_zone = 'America/Bogota'\norders.created = 'added'\norders.deadline = 'ends'";
    let context =
        create_shop_with_columns(engine, &format!("added {0} NULL, ends {0} NULL", get_zoneless_type(engine)), mapping)
            .await;
    let common = [
        "'1970-01-01'",
        "'1970-01-01 08:00:00'",
        "'1969-12-31 19:00:00'",
        "'0001-01-01'",
        "'1000-01-01'",
        "'1900-01-01'",
    ];
    let specific: &[&str] = engine.select_by_dialect(&["'-infinity'"], &["'0000-00-00'"], &["'0000-00-00'", "''", "0"]);
    context.db.execute(engine.select_by_dialect("SELECT 1", "SET SESSION sql_mode = ''", "SELECT 1")).await;
    let mut ids = Vec::new();
    for (number, placeholder) in (1..).zip(common.iter().chain(specific)) {
        let id = i32::to_string(&number);
        insert_sale(&context, &id, &id, &[("added", placeholder), ("ends", placeholder)]).await;
        ids.push(id);
    }
    insert_sale(&context, "99", "future", &[("ends", "'9999-12-31 23:59:59'")]).await;
    context.program.run("migrate").await;

    assert!(!context.program.run("sweep --all --dry-run").await.stdout.contains("1970"));
    context.program.run("sweep --all").await;
    let audit = context.program.try_run("audit").await.stdout;
    assert!(audit.contains("no unpaid order is overdue") && audit.contains("no deadline: order 1 "), "{audit}");
    assert!(list_cancelled_labels(&context).await.is_empty());
    for id in &ids {
        let shown = context.program.run_json(&format!("order show {id}")).await;
        assert!(shown["created_at"].is_null() && shown["due_at"].is_null(), "{shown}");
    }

    let _worker = context.start_worker().await;
    context.broker().publish(Message::direct("99")).await;
    let deadline = context.db.now_ms().await + SECOND;
    context.broker().publish_all(ids.iter().map(|id| Message::created(id).with_ttl(SECOND))).await;
    for id in &ids {
        context.db.assert_released_after(id, deadline).await;
    }
    let shown = context.program.run_json("order show 99").await;
    let due_at = shown["due_at"].as_str().unwrap();
    assert!(shown["unpaid"] == true && (due_at.starts_with('8') || due_at.starts_with("+10000")), "{shown}");
}

#[tokio::test]
async fn zone_rules_come_from_the_system() {
    // A TZif version 1 file with no transition and one type: 5 hours west of UTC, named "TST".
    let counts = [0, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    let rules = [b"TZif".as_slice(), &[0; 16], &counts, &(-5 * 3600_i32).to_be_bytes(), &[0, 0], b"TST\0"].concat();
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("Africa")).unwrap();
    std::fs::write(directory.path().join("Africa/Casablanca"), rules).unwrap();

    // The directory lacks the second zone, so the bundled rules apply to it.
    for (zone, offset) in [("Africa/Casablanca", -5 * HOUR), ("Asia/Shanghai", 8 * HOUR)] {
        let mut context = create_hourly_shop(Engine::Sqlite, "text", zone).await;
        context.program = context.program.with_env("TZDIR", directory.path().to_str().unwrap());
        assert_deadlines_apply(context, offset).await;
    }
}
