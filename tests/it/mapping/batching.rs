//! A batch leaves the same tables as its orders one at a time.

mod scenario;

use order_release::{Cancellation, Config, Shop};
use sqlx::Connection;

use super::*;
use scenario::{FEATURE_COUNT, Scenario};

on_every_engine!(
    batch_leaves_the_same_tables_as_its_orders_one_at_a_time,
    each_also_statement_sees_the_stock_that_earlier_orders_restored,
    restocking_reads_the_counter_after_also_and_after_earlier_sections,
    independent_steps_and_an_audit_trigger_share_one_transaction,
    built_in_mapping_is_batchable,
    indirect_effects_are_found_in_the_catalog,
);
on_servers!(each_quantity_is_rounded_separately);
on_engines!([mysql, mysql57, mariadb]: trigger_that_the_account_cannot_see_fires_once_per_order);

/// Set `ORDER_RELEASE_TEST_SEED` to repeat a run.
async fn batch_leaves_the_same_tables_as_its_orders_one_at_a_time(engine: Engine) {
    let seed = std::env::var("ORDER_RELEASE_TEST_SEED").map_or(fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("ORDER_RELEASE_TEST_SEED={seed}");
    let mut rng = fastrand::Rng::with_seed(seed);
    let context = TestContext::from_parts(Database::create(engine).await, None);
    // Each feature occurs alone once. The remaining scenarios have no feature, or a random pair.
    for index in 0..FEATURE_COUNT + 8 {
        let features = match index {
            ..FEATURE_COUNT => vec![index],
            _ if index % 2 == 0 => Vec::new(),
            _ => rng.choose_multiple(0..FEATURE_COUNT, 2),
        };
        let scenario = Scenario::generate(&mut rng, engine, &features);
        let program = context.program.with_config(&scenario.mapping);
        context.db.execute(&scenario.schema).await;
        if index == 0 {
            program.run("migrate").await;
        }

        context.db.execute_transaction(&scenario.rows).await;
        program.run("sweep --all").await;
        let actual = dump_tables(&context.db).await;

        context.db.execute_transaction(&scenario.rows).await;
        cancel_one_at_a_time(&context.db, &program, scenario.order_count).await;
        assert_eq!(actual, dump_tables(&context.db).await, "seed {seed}, scenario {index}:\n{scenario}");
    }
}

async fn cancel_one_at_a_time(db: &Database, program: &Program, order_count: usize) {
    let config = Config::from_toml(&program.to_toml()).unwrap();
    macro_rules! cancel_all {
        ($connection:ident) => {{
            let shop = Shop::open(&mut $connection, &config).await.unwrap();
            for no in 1..=order_count {
                let mut transaction = $connection.begin_with(db.engine.begin_sql()).await.unwrap();
                let outcome = shop.cancel(&mut transaction, &no.to_string()).await.unwrap();
                assert_ne!(outcome, Cancellation::NotFound);
                transaction.commit().await.unwrap();
            }
        }};
    }
    match db.get_session().await {
        Session::Postgres(mut connection) => cancel_all!(connection),
        Session::Mysql(mut connection) => cancel_all!(connection),
        Session::Sqlite(mut connection) => cancel_all!(connection),
    }
}

/// The sorted rows of each table that a scenario writes, and the shortfalls.
async fn dump_tables(db: &Database) -> Vec<String> {
    let mut rows = Vec::new();
    for query in [
        "SELECT 'sale', no, state, note FROM sale",
        "SELECT 'sale_line', id, amount FROM sale_line",
        "SELECT 'shelf', id, available * 1e0, reserved * 1e0, version, mirror FROM shelf",
        "SELECT 'ledger', sale_no, balance FROM ledger",
        "SELECT 'hold', id FROM hold",
        "SELECT kind, order_id, detail FROM order_release_log WHERE kind = 'shortfall'",
    ] {
        rows.extend(db.query_lines(query).await);
    }
    rows.sort();
    rows
}

/// Orders 1 and 2 are overdue and hold 2 and 3 of product 1, which has 0 available and 5 reserved.
async fn create_two_orders(engine: Engine, mapping: &str) -> TestContext {
    let context = TestContext::from_parts(Database::create(engine).await, None)
        .with_config(scenario::MAPPING)
        .with_config(mapping);
    context.db.execute(&scenario::create_tables(engine, "integer", "integer", "integer")).await;
    let rows = "INSERT INTO sale (no) VALUES (1), (2);
                INSERT INTO sale_line (id, sale_no, product, batch, amount) VALUES (1, 1, 1, 1, 2), (2, 2, 1, 1, 3);
                INSERT INTO shelf (id, product, batch, available, reserved) VALUES (1, 1, 1, 0, 5)";
    context.db.execute(rows).await;
    context.program.run("migrate").await;
    context
}

async fn each_also_statement_sees_the_stock_that_earlier_orders_restored(engine: Engine) {
    let mapping = "orders.also = ['''INSERT INTO ledger SELECT l.sale_no, s.available + l.amount
        FROM sale_line l JOIN shelf s ON s.product = l.product WHERE l.sale_no = :no''']";
    let context = create_two_orders(engine, mapping).await;

    context.program.run("sweep --all").await;

    assert_eq!(context.db.query_lines("SELECT * FROM ledger ORDER BY 1").await, ["1 2", "2 5"]);
    let report = context.program.try_run("doctor").await.stdout;
    assert!(report.contains("one transaction per order") && report.contains("orders.also"), "{report}");
}

async fn restocking_reads_the_counter_after_also_and_after_earlier_sections(engine: Engine) {
    let mapping = "
        orders.also = ['UPDATE shelf SET reserved = reserved - 1']
        restore.stock.lower = 'reserved'

        [restore.twin]
        lines = 'SELECT sale_no AS order_id, product AS id, amount AS quantity FROM sale_line'
        table = 'shelf'
        key = ['id']
        raise = 'mirror'
        lower = 'reserved'";
    for command in ["sweep --all", "order cancel 2"] {
        let context = create_two_orders(engine, mapping).await;
        context.db.execute("DELETE FROM sale WHERE no = 1").await;

        context.program.run(command).await;

        assert_eq!(context.db.query_value("SELECT available, mirror, reserved FROM shelf").await, "3 1 0", "{command}");
    }
}

async fn independent_steps_and_an_audit_trigger_share_one_transaction(engine: Engine) {
    let mapping = "
        orders.also = ['UPDATE hold SET id = id + 100 WHERE id = :no']
        restore.stock.set = 'version = 7'

        [restore.points]
        lines = 'SELECT o.no AS order_id, o.note + 1 AS id, o.note AS quantity FROM sale o'
        table = 'shelf'
        key = ['id']
        raise = 'mirror'";
    let context = create_two_orders(engine, mapping).await;
    context.db.install_audit_trigger("sale", "NEW.no", "NEW.state = 103").await;

    context.program.run("sweep --all").await;

    let report = context.program.try_run("doctor").await.stdout;
    assert!(!report.contains("one transaction per order"), "{report}");
    let times = context.db.query_lines("SELECT at FROM order_release_log WHERE kind = 'released'").await;
    assert_eq!(times[0], times[1]);
}

async fn trigger_that_the_account_cannot_see_fires_once_per_order(engine: Engine) {
    let context = create_two_orders(engine, "").await;
    let trigger =
        engine.create_trigger_sql("movement", "shelf", "TRUE", "INSERT INTO ledger VALUES (0, NEW.available)");
    context.db.execute(&trigger).await;
    let (user, database) = (unique_name(), &context.db.name);
    let account = format!(
        "CREATE USER {user} IDENTIFIED BY '{user}'; GRANT SELECT, INSERT, UPDATE, DELETE ON {database}.* TO {user}"
    );
    context.db.execute(&account).await;
    let program = context.program.with_env("DATABASE_URL", &with_credentials(&context.db.url, &user));

    program.run("sweep --all").await;

    assert_eq!(context.db.query_lines("SELECT balance FROM ledger ORDER BY 1").await, ["2", "5"]);
    assert!(program.try_run("doctor").await.stdout.contains("TRIGGER privilege"));
    context.db.execute(&format!("DROP TRIGGER movement; GRANT TRIGGER ON {database}.* TO {user}")).await;
    assert!(!program.try_run("doctor").await.stdout.contains("one transaction per order"));
}

async fn built_in_mapping_is_batchable(engine: Engine) {
    let report = TestContext::without_broker(engine).await.program.run("doctor").await.stdout;
    assert!(!report.contains("one transaction per order"), "{report}");
}

async fn indirect_effects_are_found_in_the_catalog(engine: Engine) {
    let context = create_two_orders(engine, "").await;
    let schema = format!(
        "ALTER TABLE shelf ADD COLUMN doubled integer GENERATED ALWAYS AS (available * 2) {};
         CREATE TABLE parent (id integer PRIMARY KEY, label integer);
         CREATE TABLE child (id integer, FOREIGN KEY (id) REFERENCES parent (id) ON UPDATE CASCADE)",
        engine.select_by_dialect("STORED", "VIRTUAL", "VIRTUAL")
    );
    context.db.execute(&schema).await;
    let mut cases = vec![
        ("INSERT INTO ledger SELECT id, doubled FROM shelf", "orders.also reads what restore.stock writes"),
        ("UPDATE parent SET id = 2", "writes in child"),
        ("UPDATE parent SET label = 2 WHERE id = 1", ""),
    ];
    if engine == Engine::Postgres {
        let schema = "
            CREATE TABLE history (no bigint) PARTITION BY HASH (no);
            CREATE TABLE history_0 PARTITION OF history FOR VALUES WITH (MODULUS 1, REMAINDER 0);
            CREATE RULE redirect AS ON INSERT TO hold DO ALSO DELETE FROM sale_line";
        context.db.execute(schema).await;
        context.db.execute(&engine.create_trigger_sql("purge", "history_0", "TRUE", "DELETE FROM sale_line")).await;
        cases.extend([("UPDATE history SET no = 1", "trigger purge"), ("INSERT INTO hold VALUES (1)", "a rule")]);
    }

    for (statement, expected) in cases {
        let also = format!("orders.also = [{{ when = 'no IN (SELECT id FROM child)', run = '{statement}' }}]");
        let report = context.program.with_config(&also).try_run("doctor").await.stdout;
        let reason = report.lines().find(|line| line.contains("one transaction per order")).unwrap_or_default();
        assert!(reason.contains(expected) && reason.is_empty() == expected.is_empty(), "{statement}: {report}");
    }
}

async fn each_quantity_is_rounded_separately(engine: Engine) {
    for (counter_type, expected, transaction_count) in [("decimal(12, 1)", "0.2", 2), ("decimal(12, 2)", "0.28", 1)] {
        let context = TestContext::from_parts(Database::create(engine).await, None).with_config(scenario::MAPPING);
        context.db.execute(&scenario::create_tables(engine, "integer", "decimal(12, 3)", counter_type)).await;
        let rows = "INSERT INTO sale (no) VALUES (1), (2);
                    INSERT INTO sale_line VALUES (1, 1, 1, 1, 0.14, NULL), (2, 2, 1, 1, 0.14, NULL);
                    INSERT INTO shelf (id, product, batch, available) VALUES (1, 1, 1, 0)";
        context.db.execute(rows).await;
        context.program.run("migrate").await;

        context.program.run("sweep --all").await;

        assert_eq!(context.db.query_value("SELECT available FROM shelf").await, expected);
        let sql = "SELECT count(DISTINCT at) FROM order_release_log WHERE kind = 'released'";
        assert_eq!(context.db.query_number(sql).await, transaction_count);
    }
}

const INSERT_BALANCE_MAPPING: &str =
    "orders.also = ['INSERT INTO ledger SELECT amount + 2 FROM shelf WHERE depot = 2']";

#[tokio::test]
async fn overlapping_releases_do_not_read_the_same_stock() {
    let context = DEFAULT_TABLES.create(Engine::Postgres, INSERT_BALANCE_MAPPING).await;
    let blocking_trigger = "CREATE TABLE ledger (balance integer);
        CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END $$;
        CREATE TRIGGER gate AFTER INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION gate()";
    context.db.execute(blocking_trigger).await;
    let _worker = context.start_worker().await;
    let advisory_lock = context.db.begin("SELECT pg_advisory_xact_lock(1)").await;

    // The second is released by its timer, because its dead letter waits behind the first message.
    context.publish_order_created("9", HOUR).await;
    insert_sale(&context, "1", "direct", &[]).await;
    insert_sale(&context, "2", "timer", &[]).await;
    context.broker().publish_all([Message::direct("1"), Message::created("2").with_ttl(SECOND)]).await;
    let locking = "pg_locks JOIN pg_database d ON d.oid = database
                   WHERE datname = current_database() AND relation = 'sale'::regclass AND mode = 'RowShareLock'";
    wait_until("both transactions", async || context.db.count_rows(locking).await >= 2).await;
    advisory_lock.commit().await;

    context.db.wait_for_cancellations(2).await;
    assert_eq!(context.db.query_lines("SELECT balance FROM ledger ORDER BY 1").await, ["10", "12"]);
}

#[tokio::test]
async fn locked_table_behind_an_unrelated_view_does_not_delay_the_start() {
    let context = TestContext::without_broker(Engine::Postgres).await;
    context.db.execute("CREATE TABLE report (total integer); CREATE VIEW totals AS SELECT total FROM report").await;
    let _lock = context.db.begin("TRUNCATE report").await;

    let doctor = context.program.run("doctor").await;

    assert!(!doctor.stdout.contains("locked"), "{doctor:?}");
}
