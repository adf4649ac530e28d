//! Server settings and URL parameters that differ from the defaults.

use crate::harness::*;
use crate::operations::readiness::{assert_recovered, assert_stopped};

on_engines!([mysql, mysql57, mariadb]: worker_and_commands_work_under_unusual_global_variables);
on_servers!(timed_out_statement_is_cancelled_on_the_server);

/// One test covers all the variables, because `SET GLOBAL` needs a dedicated server.
async fn worker_and_commands_work_under_unusual_global_variables(engine: Engine) {
    let server = Server::start_dedicated(engine.name()).await;
    let db = Database::create_on(engine, &server).await;
    let mut context = TestContext::from_parts(db, Some(Broker::create().await)).with_builtin_tables().await;
    context.program = context.program.with_env("DATABASE_URL", &context.db.create_account().await.1);
    // The test's own pooled session is older, and keeps the defaults.
    let set_global = async |assignment: &str| context.db.execute(&format!("SET GLOBAL {assignment}")).await;
    for assignment in [
        "autocommit = 0",
        "sql_safe_updates = 1",
        "sql_select_limit = 1",
        "max_join_size = 1",
        "completion_type = 'RELEASE'",
        "max_allowed_packet = 4194304",
        "innodb_flush_log_at_trx_commit = 2",
    ] {
        set_global(assignment).await;
    }

    context.program.run("stock set A 20").await;
    assert_eq!(context.db.get_stock("A").await, (20, 0));
    assert_eq!(context.program.run_json("stock show").await.as_array().unwrap().len(), 2);
    context.program.run("pause").await;
    context.program.run("resume --grace 0s").await;
    assert!(context.program.run("doctor").await.stdout.contains("innodb_flush_log_at_trx_commit is 2"));

    // MariaDB has no offline mode.
    let set_offline = async |value: &str| {
        if engine != Engine::Mariadb {
            set_global(&format!("offline_mode = {value}")).await;
        }
    };
    set_offline("ON").await;
    let field = "event.fields.note = \"REPEAT('x', CASE id WHEN 'huge' THEN 4194300 ELSE 1500000 END)\"";
    let worker = context.program.with_config(field).with_config("release.park_after = '0s'").spawn();
    if engine != Engine::Mariadb {
        worker.wait_until_stopped("offline mode").await;
    }
    set_offline("OFF").await;
    worker.wait_until_ready().await;

    context.broker().publish(Message::with_body(vec![0xff; 3 << 20]).with_route(EXCHANGE, RELEASE_KEY)).await;
    let ids = ["A1", "A2", "A3", "A4", "huge"];
    context.db.execute_transaction(&Database::insert_orders_sql(&ids, &[("A", 1)])).await;
    context.broker().publish_all(ids.map(Message::direct)).await;
    context.db.wait_for_cancellations(4).await;
    let parked = serde_json::to_string(&context.wait_for_parked(2).await).unwrap();
    assert!(parked.contains("max_allowed_packet"), "{parked:.2000}");

    set_global("read_only = ON").await;
    context.create_order("B1", 0).await;
    assert_stopped(&context, &worker, "read-only").await;
    set_global("read_only = OFF").await;
    assert_recovered(&context, &worker, "B1").await;
}

/// The trigger runs until the worker's statement timeout elapses.
async fn timed_out_statement_is_cancelled_on_the_server(engine: Engine) {
    let context = TestContext::empty(engine).await;
    context.program.run("migrate").await;
    context.db.execute("INSERT INTO inventory (sku, available) VALUES ('A', 10); CREATE TABLE gate (n integer)").await;
    let wait = engine.select_by_dialect(
        "WHILE NOT EXISTS (SELECT 1 FROM gate) LOOP PERFORM pg_sleep(0.05); END LOOP",
        "WHILE NOT EXISTS (SELECT 1 FROM gate) DO DO SLEEP(0.05); END WHILE",
        "",
    );
    context.db.execute(&engine.create_trigger_sql("slow", "orders", "NEW.status = 'cancelled'", wait)).await;
    let worker = context.start_worker().await;
    context.create_order("A1", 0).await;
    let sessions = engine.select_by_dialect(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'",
        "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'DO SLEEP%'",
        "",
    );
    let id = wait_for_value("the trigger to run", async || context.db.query_lines(sessions).await.pop()).await;

    let session = engine.select_by_dialect("pg_stat_activity WHERE pid", "information_schema.processlist WHERE id", "");
    wait_until("the statement to end", async || context.db.count_rows(&format!("{session} = {id}")).await == 0).await;

    worker.kill();
    context.db.execute("INSERT INTO gate VALUES (1)").await;
}

#[tokio::test]
async fn tls_parameters_that_the_driver_would_ignore_are_refused() {
    for (scheme, query, expected) in [
        ("postgres", "ssl=true", "sslmode=verify-full"),
        ("postgres", "sslMode=verify-full", "sslmode=verify-full"),
        ("postgres", "sslmode=true", "sslmode=verify-full"),
        ("postgres", "sslmode=verify-full&sslpassword=hunter2", "sslpassword"),
        ("postgres", "sslmode=require&sslrootcert=ca.pem", "sslmode=verify-full"),
        ("postgres", "channel_binding=require", "channel_binding"),
        ("mysql", "useSSL=true", "ssl-mode=verify_identity"),
        ("mysql", "sslMode=VERIFY_IDENTITY", "ssl-mode=verify_identity"),
        ("mysql", "verifyServerCertificate=true", "verifyServerCertificate"),
        ("mysql", "tls=true", "ssl-mode=verify_identity"),
        ("mysql", "ssl-ca=ca.pem", "ssl-mode=verify_identity"),
    ] {
        let program = Program::new(&format!("{scheme}://user:hunter2@127.0.0.1:0/shop?{query}"), None);
        let output = program.try_run("status").await;
        output.assert_failed(2, expected);
        assert!(!output.stderr.contains("hunter2"), "{output:?}");
    }
}

#[tokio::test]
async fn doctor_reports_a_non_durable_commit_setting() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    context.db.execute(&format!("ALTER DATABASE {} SET synchronous_commit = off", context.db.name)).await;

    assert!(context.program.run("doctor").await.stdout.contains("synchronous_commit is off"));
}
