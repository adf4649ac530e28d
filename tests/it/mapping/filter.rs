//! `orders.filter`, for two stores that share a table and their order numbers.

use super::*;

on_engines!([postgres, mysql, mysql57, mariadb, sqlite]: only_the_orders_of_the_filtered_store_exist, doctor_gives_no_index_advice_on_a_view);
on_servers!(lock_on_the_other_stores_order_delays_nothing);
on_engines!([postgres, mysql]: changed_filter_is_another_mapping);
on_engines!([sqlite]: doctor_reports_sql_that_ignores_the_filter);

const STORE_MAPPING: &str = "
    database.time_zone = 'UTC'

    [orders]
    table = 'sale'
    id = 'no'
    filter = 'store_id = 2'
    unpaid = 'state = 101'
    paid = 'state = 102'
    deadline = 'due'
    cancel = 'state = 103'

    [restore.stock]
    lines = 'SELECT sale_no AS order_id, product, amount AS quantity FROM sale_line WHERE store_id = 2'
    table = 'shelf'
    key = ['product']
    raise = 'amount'";
const PRIMARY_KEY: &str = "PRIMARY KEY (store_id, no)";

/// Both stores have the overdue orders 1 and 2, and only store 1 has order 3. `key` is a constraint of `sale`.
async fn create_stores(engine: Engine, key: &str) -> TestContext {
    let context = TestContext::from_parts(Database::create(engine).await, None).with_config(STORE_MAPPING);
    let time_type = engine.select_by_dialect("timestamp", "datetime", "text");
    let tables = format!(
        "CREATE TABLE sale (store_id integer, no integer, state integer DEFAULT 101,
             due {time_type} DEFAULT '2020-01-01 00:00:00', {key});
         CREATE INDEX sale_by_state ON sale (store_id, state, due);
         CREATE TABLE sale_line (store_id integer, sale_no integer, product integer, amount integer,
             PRIMARY KEY (store_id, sale_no, product));
         CREATE TABLE shelf (product integer PRIMARY KEY, amount integer);
         INSERT INTO sale (store_id, no) VALUES (1, 1), (1, 2), (1, 3), (2, 1), (2, 2);
         INSERT INTO sale_line SELECT store_id, no, store_id, no FROM sale;
         INSERT INTO shelf VALUES (1, 0), (2, 0)"
    );
    context.db.execute(&tables).await;
    context.program.run("migrate").await;
    context
}

async fn list_cancelled_sales(context: &TestContext) -> Vec<String> {
    context.db.query_lines("SELECT store_id, no FROM sale WHERE state = 103 ORDER BY store_id, no").await
}

async fn only_the_orders_of_the_filtered_store_exist(engine: Engine) {
    // Without a primary key, rows are locked and updated by the number that the stores share.
    for key in [PRIMARY_KEY, "UNIQUE (store_id, no)"] {
        let context = create_stores(engine, key).await;
        let program = &context.program;

        program.run("order cancel 1").await;
        assert_eq!(program.try_run("order cancel 3").await.code, Some(1));
        program.run("sweep --all").await;

        assert_eq!(list_cancelled_sales(&context).await, ["2 1", "2 2"], "{key}");
        assert_eq!(context.db.query_lines("SELECT amount FROM shelf ORDER BY product").await, ["0", "3"]);
        let order = program.try_run("order show 3 --json").await.json();
        assert_eq!(order["summary"], "No order that meets orders.filter has this id.");
        context.db.execute("UPDATE sale SET state = 102 WHERE store_id = 1 AND no = 1").await;
        program.run("audit").await;
        let findings = list_doctor_findings(program, "indexes").await;
        assert!(findings.is_empty(), "{key}: {findings:?}");
    }
}

async fn lock_on_the_other_stores_order_delays_nothing(engine: Engine) {
    let context = create_stores(engine, PRIMARY_KEY).await;
    let holder = context.db.begin("UPDATE sale SET state = 102 WHERE store_id = 1 AND no IN (1, 2)").await;

    context.program.run("order cancel 1").await;
    context.program.run("sweep --all").await;

    assert_eq!(list_cancelled_sales(&context).await, ["2 1", "2 2"]);
    holder.commit().await;
}

async fn changed_filter_is_another_mapping(engine: Engine) {
    let context = create_stores(engine, PRIMARY_KEY).await;
    context.program.run("order cancel 1").await;
    context.program.run("order extend 2 --for 1h").await;
    context.program.with_config("orders.filter = 'store_id=2 -- the outlet'").run("migrate").await;
    let other_store = context.program.with_config("orders.filter = 'store_id = 1'");

    other_store.try_run("order cancel 1").await.assert_failed(2, r#"orders.filter = "store_id = 2""#);
    context
        .db
        .execute(
            "UPDATE order_release_state SET installed_at = 1;
         INSERT INTO order_release_reminders (order_id, expires_at, remind_before, at, event_id)
         VALUES ('2', 1, 1, 1, 'a'), ('3', 1, 1, 1, 'b'), ('3', 1, 2, 1, 'c')",
        )
        .await;
    let report = other_store.run_json("migrate --accept-mapping").await;

    assert_eq!(context.db.query_lines("SELECT order_id FROM order_release_reminders").await, ["3", "3"]);
    other_store.run("sweep").await;
    assert_eq!(list_cancelled_sales(&context).await, ["2 1"]);
    assert_eq!(report["timers"]["parked"][0]["previous_value"], "2");
    other_store.run("sweep --all").await;
    assert_eq!(list_cancelled_sales(&context).await, ["1 1", "1 2", "1 3", "2 1"]);
}

#[tokio::test]
async fn dry_run_reads_only_the_row_of_the_filtered_store() {
    let context = create_stores(Engine::Postgres, "UNIQUE (store_id, no)").await;
    context.db.execute("UPDATE sale SET state = 100 + store_id * 2").await;

    let report = context.program.try_run("order cancel 1 --dry-run").await.stdout;

    assert!(report.contains("104") && !report.contains("102"), "{report}");
}

async fn doctor_reports_sql_that_ignores_the_filter(engine: Engine) {
    let context = create_stores(engine, PRIMARY_KEY).await;
    let list_problems = async |program: &Program| {
        let findings = list_doctor_findings(program, "mapping").await.into_iter();
        Vec::from_iter(
            findings.filter(|finding| finding["level"] == "problem").map(|finding| finding["message"].to_string()),
        )
    };
    assert_eq!(list_problems(&context.program).await, [""; 0]);

    let program = context.program.with_config(
        "restore.stock.lines = 'SELECT sale_no AS order_id, product, amount AS quantity FROM sale_line'
         orders.also = [
             'DELETE FROM sale_line WHERE sale_no = :no AND store_id = :store_id',
             'DELETE FROM sale_line WHERE sale_no = :no',
         ]",
    );

    let problems = list_problems(&program).await;
    assert!(
        matches!(&problems[..], [lines, also] if lines.contains("restore.stock.lines") && also.contains("orders.also[1]")),
        "{problems:?}"
    );
}

async fn doctor_gives_no_index_advice_on_a_view(engine: Engine) {
    let context = create_stores(engine, PRIMARY_KEY).await;
    let views = "CREATE VIEW store_line AS SELECT * FROM sale_line WHERE store_id = 2;
                 CREATE VIEW store_sale AS SELECT * FROM sale WHERE store_id = 2";
    context.db.execute(views).await;
    let mut program = context
        .program
        .with_config("restore.stock.lines = 'SELECT sale_no AS order_id, product, amount AS quantity FROM store_line'");
    // SQLite cannot update a view.
    if engine != Engine::Sqlite {
        program = program.with_config("orders.table = 'store_sale'");
        program.run("migrate --accept-mapping").await;
    }

    let findings = list_doctor_findings(&program, "indexes").await;

    assert!(findings.is_empty(), "{findings:?}");
}
