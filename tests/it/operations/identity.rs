//! The worker's tables belong to one mapping, and the built-in mapping only to tables that the worker created.

use order_release::{Config, Error, Shop};

use crate::harness::*;

on_every_engine!(
    another_table_or_id_column_is_refused_everywhere,
    of_two_mappings_that_start_together_one_is_refused,
    another_spelling_of_the_same_table_is_accepted,
    new_id_column_keeps_each_timer_with_its_order,
    log_entries_of_the_previous_mapping_name_no_other_order,
    new_table_parks_the_timers_and_stops_the_previous_worker,
    renamed_table_can_keep_its_timers,
    existing_tables_with_the_builtin_columns_keep_their_old_orders_and_time_zone,
    user_created_copy_of_the_builtin_tables_is_not_owned_by_the_worker,
);
on_servers!(change_of_mapping_waits_for_open_transactions_and_can_be_repeated);

const SALE: &str = r#"orders.table = "sale" and orders.id = "id""#;
const BOOKING: &str = r#"orders.table = "booking" and orders.id = "id""#;

/// Tables `sale` and `booking`, each with two unpaid orders whose `id` is the other's `no`. The mapping names `sale`.
async fn create_shop(engine: Engine) -> TestContext {
    let mapping = "orders = { table = 'sale', id = 'id', unpaid = 'state = 0', cancel = 'state = 9' }";
    let context = TestContext::empty(engine).await.with_config(mapping);
    for table in ["sale", "booking"] {
        let sql = format!(
            "CREATE TABLE {table} (id integer PRIMARY KEY, no integer UNIQUE, state integer);
             INSERT INTO {table} VALUES (1, 2, 0), (2, 1, 0)"
        );
        context.db.execute(&sql).await;
    }
    context
}

/// Stores a timer that is due at once for each id.
async fn insert_due_timers(db: &Database, ids: &[&str]) {
    for id in ids {
        let columns = "order_id, state, lane, next_look_at, due_at, tries, version";
        db.execute(&format!("INSERT INTO order_release_timers ({columns}) VALUES ('{id}', 'waiting', 0, 1, 1, 0, 1)"))
            .await;
    }
}

async fn list_cancelled_ids(db: &Database, table: &str) -> Vec<String> {
    db.query_lines(&format!("SELECT id FROM {table} WHERE state = 9 ORDER BY id")).await
}

pub async fn open_shop(db: &Database, program: &Program) -> Result<Shop, Error> {
    let config = Config::from_toml(&program.to_toml()).unwrap();
    match &mut db.get_session().await {
        Session::Postgres(connection) => Shop::open(connection, &config).await,
        Session::Mysql(connection) => Shop::open(connection, &config).await,
        Session::Sqlite(connection) => Shop::open(connection, &config).await,
    }
}

async fn another_table_or_id_column_is_refused_everywhere(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;

    for (program, identity) in [
        (context.program.with_config("orders.table = 'booking'"), BOOKING),
        (context.program.with_config("orders.id = 'no'"), r#"orders.table = "sale" and orders.id = "no""#),
        (Program::new(&context.db.url, Some(&context.broker().url)), r#"orders.table = "orders""#),
    ] {
        for command in ["migrate", "run", "status", "doctor", "order cancel 1", "sweep --dry-run"] {
            let output = program.try_run(command).await;
            for expected in [SALE, identity, "migrate --accept-mapping"] {
                output.assert_failed(2, expected);
            }
        }
        let result = open_shop(&context.db, &program).await;
        assert!(
            matches!(&result, Err(Error::Config(text)) if text.contains(SALE) && text.contains(identity)),
            "{result:?}"
        );
    }
    assert!(context.db.get_session().await.try_query_rows("SELECT * FROM orders").await.is_err());
    open_shop(&context.db, &context.program).await.unwrap();
}

async fn of_two_mappings_that_start_together_one_is_refused(engine: Engine) {
    let context = create_shop(engine).await;
    let programs = [context.program.clone(), context.program.with_config("orders.table = 'booking'")];

    let workers = programs.map(|program| program.spawn());

    let find_exited = async || workers.iter().position(|worker| worker.exit_status().is_some());
    let refused_index = wait_for_value("a refusal", find_exited).await;
    let (refused, accepted) = (&workers[refused_index], &workers[1 - refused_index]);
    assert_eq!(refused.wait_for_exit().await.code(), Some(2));
    assert!(refused.read_output().contains(SALE) && refused.read_output().contains(BOOKING));
    accepted.wait_until_ready().await;
    let recorded_table = context.db.query_value("SELECT orders_table FROM order_release_state").await;
    assert_eq!(recorded_table, ["booking", "sale"][refused_index]);
}

async fn another_spelling_of_the_same_table_is_accepted(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;

    let schema = engine.select_by_dialect("public", &context.db.name, "MAIN");
    for table in [format!("{schema}.sale"), engine.select_by_dialect("\"sale\"", "`sale`", "Sale").into()] {
        context.program.with_config(&format!("orders = {{ table = '{table}', id = 'ID' }}")).run("migrate").await;
    }
}

async fn new_id_column_keeps_each_timer_with_its_order(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;
    // Only the log has this extension, as after `Shop::extend` on MySQL.
    context.program.run("order extend 2 --for 1h").await;
    context.db.execute("DELETE FROM order_release_timers").await;
    insert_due_timers(&context.db, &["1", "3"]).await;
    let program = context.program.with_config("orders.id = 'no'");

    let report = program.run_json("migrate --accept-mapping").await;

    assert_eq!(report["timers"]["rekeyed_count"], 2);
    assert_eq!(report["timers"]["parked"][0]["previous_value"], "3");
    assert_eq!(context.db.query_lines("SELECT order_id FROM order_release_timers WHERE not_before > 0").await, ["1"]);
    let _worker = program.start_worker().await;
    wait_until_equal("the cancelled sales", async || list_cancelled_ids(&context.db, "sale").await, ["1"]).await;
    context.program.try_run("status").await.assert_failed(2, SALE);
}

async fn log_entries_of_the_previous_mapping_name_no_other_order(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;
    context.program.run("order cancel 1").await;
    let count_entries = async |program: &Program, id: &str| {
        program.run_json(&format!("order show {id}")).await["log"].as_array().unwrap().len()
    };

    // The cancelled sale has the number 2, and the number 1 names the unpaid one.
    let by_number = context.program.with_config("orders.id = 'no'");
    by_number.run("migrate --accept-mapping").await;

    insert_due_timers(&context.db, &["1"]).await;
    assert_eq!(by_number.run_json("order show 1").await["summary"].as_str().unwrap().find("parked"), None);
    assert_eq!((count_entries(&by_number, "1").await, count_entries(&by_number, "2").await), (0, 1));

    let bookings = context.program.with_config("orders.table = 'booking'");
    bookings.run("migrate --accept-mapping").await;

    assert_eq!((count_entries(&bookings, "1").await, count_entries(&bookings, "2").await), (0, 0));
    assert_eq!(context.db.count_rows("order_release_log WHERE kind = 'released'").await, 1);
}

async fn new_table_parks_the_timers_and_stops_the_previous_worker(engine: Engine) {
    let context = create_shop(engine).await;
    let previous_worker = context.start_worker().await;
    context.publish_order_created("1", HOUR).await;
    context.wait_for_due_time("1").await;
    let program = context.program.with_config("orders.table = 'booking'");

    program.run("migrate --accept-mapping").await;

    assert_eq!(context.db.count_rows("order_release_timers").await, 0);
    // The previous worker gets work, usually before its periodic check of the mapping.
    insert_due_timers(&context.db, &["2"]).await;
    context.broker().publish(Message::direct("2")).await;
    assert_eq!(previous_worker.wait_for_exit().await.code(), Some(2));
    assert!(previous_worker.read_output().contains(SALE) && previous_worker.read_output().contains(BOOKING));

    let parked = program.run_json("parked list").await;
    assert!(parked[0]["reason"].as_str().unwrap().contains(SALE), "{parked}");
    let replay = program.try_run(&format!("parked replay {}", parked[0]["id"].as_str().unwrap())).await;
    assert_eq!(replay.code, Some(1));
    // Another table makes a new installation, and the queues may hold the previous one's messages.
    program.run("topology --apply --take-over").await;
    let _worker = program.start_worker().await;
    wait_until_equal("the cancelled bookings", async || list_cancelled_ids(&context.db, "booking").await, ["2"]).await;
    assert_eq!(context.db.count_rows("sale WHERE state = 9").await, 0);
}

async fn renamed_table_can_keep_its_timers(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;
    insert_due_timers(&context.db, &["1"]).await;
    context.db.execute("ALTER TABLE sale RENAME TO purchase").await;
    let program = context.program.with_config("orders.table = 'purchase'");

    program.run("migrate --accept-mapping --keep-timers").await;

    let _worker = program.start_worker().await;
    wait_until_equal("the cancelled orders", async || list_cancelled_ids(&context.db, "purchase").await, ["1"]).await;
}

async fn change_of_mapping_waits_for_open_transactions_and_can_be_repeated(engine: Engine) {
    let context = create_shop(engine).await;
    context.program.run("migrate").await;
    let program = context.program.with_config("orders.table = 'booking'");
    // An interrupted mapping change leaves this flag set.
    context.db.execute("UPDATE order_release_state SET mapping_changing = 1").await;
    context.program.try_run("run").await.assert_failed(2, "interrupted");
    let mut transaction = context.db.begin("SELECT id FROM order_release_state").await;

    let commit_timer = async {
        wait_for_table_lock_waiter(&context.db).await;
        let columns = "order_id, state, lane, next_look_at, tries, version";
        transaction
            .execute(&format!("INSERT INTO order_release_timers ({columns}) VALUES ('1', 'waiting', 0, 1, 0, 1)"))
            .await;
        transaction.commit().await;
    };
    let (report, ()) = tokio::join!(program.run_json("migrate --accept-mapping"), commit_timer);

    assert_eq!(report["timers"]["parked"][0]["previous_value"], "1");
    program.run("status").await;
}

#[tokio::test]
async fn timers_are_not_transferred_from_a_mapping_that_was_never_recorded() {
    let context = create_shop(Engine::Sqlite).await;
    context.program.run("migrate").await;
    insert_due_timers(&context.db, &["1"]).await;
    context.db.execute("UPDATE order_release_state SET orders_table = NULL, orders_id = NULL").await;

    let output = context.program.with_config("orders.id = 'no'").try_run("migrate --accept-mapping").await;

    output.assert_failed(2, "with the previous mapping first");
}

async fn wait_for_table_lock_waiter(db: &Database) {
    let waiters = db.engine.select_by_dialect(
        "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'",
        "information_schema.processlist WHERE db = DATABASE() AND state LIKE '%metadata lock'",
        "",
    );
    wait_until("a session that waits for a table lock", async || db.count_rows(waiters).await > 0).await;
}

async fn existing_tables_with_the_builtin_columns_keep_their_old_orders_and_time_zone(engine: Engine) {
    let context = TestContext::from_parts(Database::create(engine).await, None);
    let time = engine.select_by_dialect("timestamp", "datetime(3)", "text");
    let tables = format!(
        "CREATE TABLE orders (id varchar(20) PRIMARY KEY, status varchar(20), created_at {time}, expires_at {time});
         CREATE TABLE order_items (order_id varchar(20), sku varchar(20), quantity integer);
         CREATE TABLE inventory (sku varchar(20) PRIMARY KEY, available integer, reserved integer);
         INSERT INTO orders VALUES ('old', 'pending', '2020-01-01 12:00:00', '2020-01-01 12:30:00')"
    );
    context.db.execute(&tables).await;
    context.db.install_audit_trigger("orders", "NEW.id", "NEW.status = 'cancelled'").await;
    for command in ["migrate", "run"] {
        context.program.try_run(command).await.assert_failed(2, "database.time_zone");
    }
    assert!(context.program.try_run("doctor").await.stdout.contains("database.time_zone is required"));
    // The printed SQL skips tables that exist, and must not make them the worker's.
    context.db.execute(&context.program.run(engine.get_print_migration_command()).await.stdout).await;
    assert!(open_shop(&context.db, &context.program).await.unwrap_err().to_string().contains("database.time_zone"));

    // Lima is five hours behind UTC all year.
    let _worker = context.program.with_config("database.time_zone = 'America/Lima'").start_worker().await;
    let deadline = context.db.now_ms().await + SECOND;
    let [now, soon, later] = [0, SECOND, HOUR].map(|ms| engine.now_plus_sql(ms - 5 * HOUR));
    let orders = format!("('soon', 'pending', {now}, {soon}), ('later', 'pending', {now}, {later})");
    let set_zone = engine.select_by_dialect("SET LOCAL TimeZone = 'UTC'; ", "", "");
    context.db.execute_transaction(&format!("{set_zone}INSERT INTO orders VALUES {orders}")).await;

    context.db.assert_released_after("soon", deadline - 1).await;
    assert_eq!(
        context.db.query_lines("SELECT id FROM orders WHERE status = 'pending' ORDER BY id").await,
        ["later", "old"]
    );
}

async fn user_created_copy_of_the_builtin_tables_is_not_owned_by_the_worker(engine: Engine) {
    let context =
        TestContext::from_parts(Database::create(engine).await, None).with_config("database.time_zone = 'UTC'");
    let script = context.program.run(engine.get_print_migration_command()).await.stdout;
    let (shop_tables, _) = script.split_once("CREATE TABLE IF NOT EXISTS order_release_").unwrap();
    context.db.execute(shop_tables).await;
    context.db.insert_order("old", &[]).await;
    context.db.set_deadline("old", -HOUR).await;

    // The second call finds the worker's tables installed.
    for _ in 0..2 {
        context.program.run("migrate").await;
        assert_eq!(context.program.run_json("sweep").await["released"], 0);
    }
}
