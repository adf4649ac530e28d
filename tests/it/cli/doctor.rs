//! `doctor` reports setup problems with their fixes, and modifies nothing.

use serde_json::{Value, json};

use crate::harness::*;

on_every_engine!(
    empty_database_and_broker_are_left_empty,
    working_installation_has_no_problems,
    missing_indexes_are_printed,
    wrong_time_zone_is_detected_from_the_newest_order,
    computed_window_of_zero_is_a_problem,
    wrong_column_is_detected_from_existing_orders,
    old_and_unannounced_orders_are_counted_before_anything_is_installed,
);
on_servers!(documented_grants_suffice_and_each_missing_one_is_reported);

const MAPPING: &str = "
    database.time_zone = 'UTC'
    [orders]
    table = 'sale'
    id = 'no'
    unpaid = 'state = 1'
    created = 'added'
    deadline = 'ends'
    cancel = 'state = 3'
    [restore.stock]
    lines = 'SELECT sale_no AS order_id, product, amount AS quantity FROM sale_line'
    table = 'shelf'
    key = ['product']
    raise = 'amount'";

/// Creates tables whose only indexes are on columns that the mapping does not use.
async fn create_shop(engine: Engine) -> TestContext {
    let context = TestContext::empty(engine).await.with_config(MAPPING);
    let time = engine.select_by_dialect("timestamp", "datetime(3)", "text");
    let tables = format!(
        "CREATE TABLE sale (id integer PRIMARY KEY, no text, state integer, added {time}, ends {time});
         CREATE TABLE sale_line (sale_no varchar(20), product integer, amount integer);
         CREATE TABLE shelf (id integer PRIMARY KEY, product integer, amount integer);
         INSERT INTO shelf VALUES (1, 7, 8)"
    );
    context.db.execute(&tables).await;
    context
}

/// Inserts sale `S{id}`. `added` and `ends` are offsets from now in milliseconds, stored as UTC.
async fn insert_sale(context: &TestContext, id: i64, added: i64, ends: Option<i64>) {
    let time = |ms| context.db.engine.now_plus_sql(ms);
    let (added, ends) = (time(added), ends.map_or("NULL".into(), time));
    let sale = format!(
        "INSERT INTO sale VALUES ({id}, 'S{id}', 1, {added}, {ends}); INSERT INTO sale_line VALUES ('S{id}', 7, 2)"
    );
    context.db.execute_transaction(&sale).await;
}

#[derive(Debug)]
struct Report(Vec<Value>);

async fn run_doctor(program: &Program) -> Report {
    let output = program.try_run("doctor --json").await;
    let report = Report(output.json()["findings"].as_array().unwrap().clone());
    assert_eq!(output.code, Some(!report.filter_by_level("problem").is_empty() as i32), "{report:#?}");
    assert!(report.0.iter().all(|finding| finding["level"] == "ok" || finding["fix"].is_string()), "{report:#?}");
    report
}

impl Report {
    fn filter_by_level(&self, level: &str) -> Vec<&Value> {
        self.0.iter().filter(|finding| finding["level"] == level).collect()
    }

    /// Asserts that a finding at `level` contains `text`, and returns its fix.
    #[track_caller]
    fn expect_finding(&self, level: &str, text: &str) -> &str {
        let found =
            self.filter_by_level(level).into_iter().find(|finding| finding["message"].as_str().unwrap().contains(text));
        found.unwrap_or_else(|| panic!("no {level} with {text:?}: {self:#?}"))["fix"].as_str().unwrap_or_default()
    }

    #[track_caller]
    fn assert_problem_count(&self, count: usize) -> &Self {
        assert_eq!(self.filter_by_level("problem").len(), count, "{self:#?}");
        self
    }
}

async fn empty_database_and_broker_are_left_empty(engine: Engine) {
    let context = TestContext::empty(engine).await;
    let report = run_doctor(&context.program).await;
    assert!(report.assert_problem_count(0).expect_finding("note", "yet").contains("migrate"));
    report.expect_finding("ok", "RabbitMQ 4.2");
    assert!(report.expect_finding("note", "order.watch.queue does not exist").contains("topology --apply"));

    assert_eq!(context.broker().get("queues/{vhost}").await, json!([]));
    match context.db.url.strip_prefix("sqlite://") {
        Some(file) => assert!(!std::fs::exists(file).unwrap()),
        None => context.program.try_run("status").await.assert_failed(2, "migrate"),
    }
}

async fn working_installation_has_no_problems(engine: Engine) {
    let context = TestContext::new(engine).await;
    let _workers = (context.start_worker().await, context.start_worker().await);
    context.create_order("A1", HOUR).await;
    let report = run_doctor(&context.program).await;
    report.assert_problem_count(0).expect_finding("note", "bindings, policies");
    assert_eq!(report.filter_by_level("note").len(), 1, "{report:#?}");
}

async fn missing_indexes_are_printed(engine: Engine) {
    let context = create_shop(engine).await;
    let report = run_doctor(&context.program).await;
    for columns in ["on no,", "on state, ends,", "on product,", "on sale_no,"] {
        context.db.execute(report.expect_finding("note", columns)).await;
    }
    run_doctor(&context.program).await.expect_finding("ok", "found by an index");

    let computed =
        "restore.stock.lines = 'SELECT trim(sale_no) AS order_id, product, amount AS quantity FROM sale_line'";
    run_doctor(&context.program.with_config(computed))
        .await
        .expect_finding("note", "restore.stock.lines scans all of sale_line");
}

async fn wrong_time_zone_is_detected_from_the_newest_order(engine: Engine) {
    let context = create_shop(engine).await;
    let run_in_zone =
        async |zone| run_doctor(&context.program.with_config(&format!("database.time_zone = '{zone}'"))).await;
    run_in_zone("UTC").await.expect_finding("note", "no order has a creation time");
    insert_sale(&context, 1, -50 * HOUR, None).await;
    insert_sale(&context, 2, 0, None).await;

    run_in_zone("UTC").await.assert_problem_count(0).expect_finding("ok", "the newest order");
    assert!(
        run_in_zone("America/Lima").await.expect_finding("problem", "in the future").contains("database.time_zone")
    );
    assert!(run_in_zone("Asia/Shanghai").await.expect_finding("note", ", 8h").contains("database.time_zone"));
}

async fn wrong_column_is_detected_from_existing_orders(engine: Engine) {
    let context = create_shop(engine).await;
    run_doctor(&context.program).await.expect_finding("note", "no order is unpaid");
    insert_sale(&context, 1, 0, None).await;
    insert_sale(&context, 2, 0, None).await;
    run_doctor(&context.program).await.expect_finding("ok", "their lines 2, with a counter 2");
    run_doctor(&context.program.with_config("orders.id = 'id'")).await.expect_finding("note", "would restore no stock");
    run_doctor(&context.program.with_config("orders.id = 'state'"))
        .await
        .expect_finding("problem", "several orders have the id 1");

    context.db.execute("UPDATE sale_line SET product = 8 WHERE sale_no = 'S2'").await;
    run_doctor(&context.program).await.expect_finding("note", "their lines 2, with a counter 1");
    context.db.execute("INSERT INTO shelf VALUES (2, 7, 0)").await;
    run_doctor(&context.program).await.expect_finding("problem", "several rows");
}

async fn old_and_unannounced_orders_are_counted_before_anything_is_installed(engine: Engine) {
    let context = create_shop(engine).await;
    for (id, ends) in [(1, Some(-HOUR)), (2, Some(-HOUR)), (3, Some(HOUR)), (4, None)] {
        insert_sale(&context, id, -2 * HOUR, ends).await;
    }
    for step in ["doctor", "migrate"] {
        context.program.run(step).await;
        let report = run_doctor(&context.program).await;
        assert!(report.expect_finding("note", "skips: 2").contains("sweep --all"));
        assert!(report.expect_finding("note", "skips: 1").contains("sweep.unannounced_after"));
    }
    assert_eq!(context.db.count_rows("sale WHERE state = 1").await, 4);
}

async fn documented_grants_suffice_and_each_missing_one_is_reported(engine: Engine) {
    let context = create_shop(engine).await;
    let user = unique_name();
    let create =
        engine.select_by_dialect("CREATE ROLE {} LOGIN PASSWORD '{}'", "CREATE USER {} IDENTIFIED BY '{}'", "");
    context.db.execute(&create.replace("{}", &user)).await;
    let restricted_program = context.program.with_env("DATABASE_URL", &with_credentials(&context.db.url, &user));
    let grant = async |privileges: &str| context.db.execute(&format!("GRANT {privileges} TO {user}")).await;
    for table in ["sale", "sale_line", "shelf"] {
        grant(&format!("SELECT ON {table}")).await;
    }
    assert!(
        run_doctor(&restricted_program)
            .await
            .expect_finding("problem", "the worker's tables are")
            .contains("migrate --print")
    );

    context.program.run("migrate").await;
    grant("SELECT, UPDATE ON order_release_state").await;
    for (key, privileges) in [("orders.cancel", "UPDATE ON sale"), ("restore.stock", "UPDATE ON shelf")] {
        run_doctor(&restricted_program).await.expect_finding("problem", key);
        grant(privileges).await;
    }
    let report = run_doctor(&restricted_program).await;
    for table in ["timers", "log", "outbox", "unreadable", "tallies"] {
        let fix = report.assert_problem_count(5).expect_finding("problem", &format!("order_release_{table}"));
        context.db.execute(&fix.replace("<this account>", &user)).await;
    }
    run_doctor(&restricted_program).await.assert_problem_count(0);

    context.subscribe_to_events().await;
    let _worker = restricted_program.start_worker().await;
    insert_sale(&context, 1, 0, Some(SECOND)).await;
    assert_eq!(context.wait_for_event().await["items"], json!([{"product": 7, "quantity": 2}]));
}

#[tokio::test]
async fn mapping_without_a_creation_time_gets_a_note() {
    let context = create_shop(Engine::Postgres).await;
    let mapping = MAPPING.replace("created = 'added'", "").replace("'ends'", "\"added + interval '1 hour'\"");
    let program = Program::new(&context.db.url, None).with_config(&mapping);
    for (zone, has_dst) in [("Europe/Berlin", true), ("Asia/Shanghai", false)] {
        let report = run_doctor(&program.with_config(&format!("database.time_zone = '{zone}'"))).await;
        assert!(report.expect_finding("note", "one more window").contains("orders.created"));
        assert_eq!(format!("{report:?}").contains("daylight saving"), has_dst, "{report:#?}");
    }
}

#[tokio::test]
async fn sqlite_file_is_not_modified() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("shop.db");
    std::fs::write(&file, "").unwrap();
    run_doctor(&Program::new(&format!("sqlite://{}", file.display()), None)).await.assert_problem_count(0);
    assert_eq!(std::fs::read(file).unwrap(), b"");
}

#[tokio::test]
async fn one_server_is_checked_although_the_other_fails() {
    let context = create_shop(Engine::Postgres).await;
    for (variable, url, other) in [
        ("DATABASE_URL", &context.db.url, "connected to RabbitMQ"),
        ("AMQP_URL", &context.broker().url, "to PostgreSQL"),
    ] {
        let report = run_doctor(&context.program.with_env(variable, &with_credentials(url, "nobody"))).await;
        assert!(report.assert_problem_count(1).expect_finding("problem", "").contains(variable));
        report.expect_finding("ok", other);
    }
    let report = run_doctor(&context.program.with_config("orders.unpaid = 'stat = 1'")).await;
    report.assert_problem_count(1).expect_finding("problem", "orders.unpaid");
    report.expect_finding("ok", "connected to RabbitMQ");
}

#[tokio::test]
async fn queues_that_would_lose_or_divert_a_message_are_problems() {
    let context = TestContext::new(Engine::Sqlite).await;
    let broker = context.broker();
    let arguments = json!({"x-dead-letter-exchange": "old", "x-dead-letter-routing-key": "gone"});
    broker.declare_queue(DELAY_QUEUE, arguments).await;
    broker.declare_queue(RELEASE_QUEUE, json!({"x-queue-type": "quorum"})).await;
    let _worker = context.start_worker().await;
    let channel = broker.get_channel().await;
    let receiver = channel.basic_consume(RELEASE_QUEUE.into(), "".into(), Default::default(), Default::default());
    let _receiver = receiver.await.unwrap();

    let report = run_doctor(&context.program).await;
    assert_eq!(
        report.assert_problem_count(4).expect_finding("problem", "x-dead-letter-exchange"),
        "set broker.release_exchange = \"old\""
    );
    assert_eq!(report.expect_finding("problem", "x-dead-letter-routing-key"), "set broker.release_key = \"gone\"");
    report.expect_finding("problem", "is classic and dead-letters to a quorum queue");
    report.expect_finding("problem", "consumers that are not workers: 1");
}

async fn computed_window_of_zero_is_a_problem(engine: Engine) {
    let deadline = engine.select_by_dialect(
        "added + (SELECT value::int FROM setting) * interval '1 hour'",
        "added + INTERVAL (SELECT CAST(value AS SIGNED) FROM setting) HOUR",
        "strftime('%Y-%m-%d %H:%M:%f', added, (SELECT CAST(value AS integer) FROM setting) || ' hours')",
    );
    let context = create_shop(engine).await.with_config(&format!("orders.deadline = \"{deadline}\""));
    context.db.execute("CREATE TABLE setting (value varchar(9)); INSERT INTO setting VALUES ('2')").await;
    insert_sale(&context, 1, 0, None).await;
    run_doctor(&context.program).await.assert_problem_count(0).expect_finding("ok", "windows of 2h");

    let value = engine.select_by_dialect("0", "\"2\"", "\"2\"");
    context.db.execute(&format!("UPDATE setting SET value = '{value}'")).await;

    let report = run_doctor(&context.program).await;
    report.assert_problem_count(1).expect_finding("problem", "windows of 0s");
    if matches!(engine, Engine::Mysql | Engine::Mysql57 | Engine::Mariadb) {
        report.expect_finding("problem", value);
    }
}
