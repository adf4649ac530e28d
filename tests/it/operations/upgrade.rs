//! Data stored by an earlier version is migrated without loss.

use futures_util::future::join_all;

use crate::harness::*;
use crate::operations::identity::open_shop;

// Version 0.1.0 refused MySQL 5.7, so that has no tables of format 1.
on_engines!([postgres, mysql, mariadb, sqlite]:
    format_1_is_migrated_without_loss_and_its_timers_are_processed,
    interrupted_migration_is_completed_by_concurrent_runs,
    pending_sql_has_only_the_missing_changes,
);
on_engines!([postgres, mysql, mariadb]: open_transaction_delays_only_the_migration, administrator_migrates_for_an_account_that_may_not_alter);

/// Every column of format 1.
const FORMAT_1_QUERIES: [&str; 6] = [
    "SELECT order_id, state, lane, next_look_at, due_at, longest_window, not_before, since, tries, reason, trace, \
     version, answer, answered_at FROM order_release_timers ORDER BY 1",
    "SELECT id, at, size, claimed_until, events FROM order_release_outbox ORDER BY 1",
    "SELECT id, version, installed_at, paused_at, resumes_at, resume_grace FROM order_release_state",
    "SELECT * FROM order_release_log ORDER BY 1",
    "SELECT * FROM order_release_unreadable ORDER BY 1",
    "SELECT * FROM order_release_tallies ORDER BY 1",
];

/// Loads the dump that `tests/fixtures/format-1/regenerate` wrote.
async fn load_fixture(db: Database, broker: Option<Broker>) -> TestContext {
    let path = format!("{}/tests/fixtures/format-1/{}.sql", env!("CARGO_MANIFEST_DIR"), db.engine.name());
    db.execute(&std::fs::read_to_string(path).unwrap()).await;
    // The fixture's rows must not expire as it ages.
    TestContext::from_parts(db, broker).with_config("retention = { log = '3650d', strays = '3650d' }")
}

async fn read_format_1_rows(db: &Database) -> Vec<Vec<String>> {
    join_all(FORMAT_1_QUERIES.map(|sql| db.query_lines(sql))).await
}

async fn assert_migrated(context: &TestContext) {
    assert_eq!(context.db.query_value("SELECT version, migration FROM order_release_state").await, "1 3");
    context.db.execute("SELECT due_source, found_at FROM order_release_timers").await;
    for table in ["outbox", "outbox_webhook", "outbox_redis", "remind_amqp", "remind_webhook"] {
        context.db.execute(&format!("SELECT attempt_count, last_error FROM order_release_{table}")).await;
    }
    context.program.run("order show waiting").await;
}

async fn format_1_is_migrated_without_loss_and_its_timers_are_processed(engine: Engine) {
    let context = load_fixture(Database::create(engine).await, Some(Broker::create().await)).await;
    let (db, program) = (&context.db, &context.program);
    let stored_rows = read_format_1_rows(db).await;
    let expected_error = "at migration 1, and this program needs 3: run `order-release migrate`";
    for command in ["status", "order cancel waiting", "sweep --dry-run"] {
        program.try_run(command).await.assert_failed(2, expected_error);
    }
    assert!(program.try_run("doctor").await.stdout.contains(expected_error));
    assert!(open_shop(db, program).await.unwrap_err().to_string().contains(expected_error));

    program.run("migrate").await;

    assert_eq!(read_format_1_rows(db).await, stored_rows);
    assert_migrated(&context).await;
    assert_eq!(db.query_value("SELECT heartbeat_at, owns_shop_tables FROM order_release_state").await, "NULL 1");
    let parked = context.wait_for_parked(3).await;
    let mut parked_kinds: Vec<_> = parked.iter().map(|entry| entry["kind"].as_str().unwrap()).collect();
    parked_kinds.sort_unstable();
    assert_eq!(parked_kinds, ["missing", "order", "unreadable"]);
    for (id, kind) in [("released", "released"), ("extended", "extended"), ("parked", "parked")] {
        assert_eq!(context.get_log_details(id, kind).await.len(), 1, "{id}");
    }

    db.install_audit_trigger("orders", "NEW.id", "NEW.status = 'cancelled'").await;
    context.subscribe_to_events().await;
    let _worker = context.start_worker().await;
    assert_eq!(context.wait_for_event().await["order_id"], "unsent");
    let resumed_at = db.now_ms().await;
    program.run("resume --grace 0s").await;
    program.run("parked replay parked").await;
    for id in ["paused", "announced", "parked"] {
        db.assert_released_after(id, resumed_at).await;
        assert_eq!(context.wait_for_event().await["cause"], "expired");
    }
    let list_timers = async || db.query_lines("SELECT order_id FROM order_release_timers ORDER BY 1").await;
    wait_until_equal("the timers", list_timers, ["dropped", "extended", "stray", "waiting"]).await;
    let pending_ids = db.query_lines("SELECT id FROM orders WHERE status = 'pending' ORDER BY id").await;
    assert_eq!(pending_ids, ["dropped", "extended", "waiting"]);
    assert_eq!((db.get_stock("A").await, db.get_stock("B").await), ((94, 4), (9, 1)));
    program.run("order place new A=1").await;
}

/// Simulates an interrupted migration without transactional DDL: some columns exist, and no migration is recorded.
async fn apply_partial_migration(db: &Database) {
    db.execute("ALTER TABLE order_release_timers ADD COLUMN due_source bigint").await;
    db.execute("ALTER TABLE order_release_outbox ADD COLUMN attempt_count bigint").await;
    db.execute("ALTER TABLE order_release_outbox ADD COLUMN last_error text").await;
}

async fn migrate_concurrently(context: &TestContext) {
    apply_partial_migration(&context.db).await;
    join_all((0..4).map(|_| context.program.run("migrate"))).await;
    assert_migrated(context).await;
}

async fn interrupted_migration_is_completed_by_concurrent_runs(engine: Engine) {
    let context = load_fixture(Database::create(engine).await, None).await;
    // A dump does not keep the journal mode.
    context.db.execute(engine.select_by_dialect("SELECT 1", "SELECT 1", "PRAGMA journal_mode = WAL")).await;
    migrate_concurrently(&context).await;

    context.db.execute("UPDATE order_release_state SET migration = NULL").await;
    context.program.try_run("status").await.assert_failed(2, "migrate");
    context.program.run("migrate").await;
    assert_migrated(&context).await;
}

#[tokio::test]
async fn concurrent_migrations_work_through_pgbouncer() {
    let pgbouncer = Server::start_dedicated("pgbouncer").await;
    let context = load_fixture(Database::create_on(Engine::Postgres, &pgbouncer).await, None).await;
    context.program.try_run("status").await.assert_failed(2, "migrate");
    migrate_concurrently(&context).await;
}

#[tokio::test]
async fn later_migration_of_the_same_format_is_opened_and_kept() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    context.db.execute("UPDATE order_release_state SET migration = 99").await;
    context.program.run("migrate").await;
    context.program.run("status").await;
    assert_eq!(context.db.query_value("SELECT migration FROM order_release_state").await, "99");
}

async fn pending_sql_has_only_the_missing_changes(engine: Engine) {
    let context = load_fixture(Database::create(engine).await, None).await;
    apply_partial_migration(&context.db).await;

    let sql = context.program.run("migrate --print --pending").await.stdout;

    assert!(!["migration 1", "due_source", "order_release_outbox\n"].iter().any(|text| sql.contains(text)), "{sql}");
    assert_eq!(sql.matches("CREATE TABLE").count(), 5, "{sql}");
    context.program.try_run("status").await.assert_failed(2, "migrate");
    context.db.execute(&sql).await;
    assert_migrated(&context).await;
    assert!(context.program.run("migrate --print --pending").await.stdout.contains("Nothing is pending"));
}

async fn open_transaction_delays_only_the_migration(engine: Engine) {
    let context = load_fixture(Database::create(engine).await, None).await;
    let checkout = context.db.begin("SELECT paused_at FROM order_release_state").await;

    let worker = context.program.spawn();

    wait_until("a lock timeout", async || !worker.find_log_entries("an open transaction holds the table").is_empty())
        .await;
    with_timeout("other sessions", read_format_1_rows(&context.db)).await;
    assert!(!worker.is_ready().await);
    checkout.commit().await;
    worker.wait_until_ready().await;
    assert_migrated(&context).await;
}

async fn administrator_migrates_for_an_account_that_may_not_alter(engine: Engine) {
    let context = load_fixture(Database::create(engine).await, None).await;
    let user = unique_name();
    let create_user =
        engine.select_by_dialect("CREATE ROLE {} LOGIN PASSWORD '{}'", "CREATE USER {} IDENTIFIED BY '{}'", "");
    context.db.execute(&create_user.replace("{}", &user)).await;
    for grant in include_str!("../../../docs/permissions.md").lines().filter(|line| line.starts_with("GRANT ")) {
        context.db.execute(&grant.replace("TO order_release", &format!("TO {user}"))).await;
    }
    let program = context.program.with_env("DATABASE_URL", &with_credentials(&context.db.url, &user));

    program.try_run("run").await.assert_failed(2, "migrate --print --pending");
    context.db.execute(&program.run("migrate --print --pending").await.stdout).await;

    let _worker = program.start_worker().await;
    program.run("resume --grace 0s").await;
    wait_until_equal("the status", async || context.db.get_status("paused").await, "cancelled").await;
    assert_eq!(
        context.db.query_value("SELECT orders_table, owns_shop_tables FROM order_release_state").await,
        "orders 1"
    );
}
