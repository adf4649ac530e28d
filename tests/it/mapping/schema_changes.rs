//! A change of schema or of row visibility revalidates the mapping.

use order_release::{Config, Shop};
use sqlx::Connection;

use super::*;
use crate::operations::readiness::{assert_recovered, assert_stopped};

on_servers!(time_column_that_gains_a_zone_makes_no_release_early, library_refuses_a_time_column_whose_type_has_changed,);
on_every_engine!(invalid_mapping_stops_releasing_until_it_is_valid_again, unrelated_changes_lose_no_order);

/// `ends` is a zone-less deadline in Asia/Shanghai.
async fn create_shop_with_deadline(engine: Engine) -> TestContext {
    let mapping = "database.time_zone = 'Asia/Shanghai'\norders.deadline = 'ends'";
    create_shop_with_columns(
        engine,
        engine.select_by_dialect("ends timestamp", "ends datetime(3)", "ends text"),
        mapping,
    )
    .await
}

async fn add_zone_to_deadline(context: &TestContext) {
    let change =
        context.db.engine.select_by_dialect("ALTER ends TYPE timestamptz", "MODIFY ends timestamp(3) NULL", "");
    context.db.execute(&format!("ALTER TABLE sale {change}")).await;
}

async fn time_column_that_gains_a_zone_makes_no_release_early(engine: Engine) {
    let context = create_shop_with_deadline(engine).await;
    let worker = context.start_worker().await;
    insert_sale(&context, "9", "warm-up", &[("ends", &engine.now_plus_sql(9 * HOUR))]).await;
    evaluate_orders(&context, &worker, &["9"]).await;
    context.db.execute("DELETE FROM sale").await;

    add_zone_to_deadline(&context).await;
    let deadline = context.db.now_ms().await + 3 * SECOND;
    insert_sale(&context, "1", "soon", &[("ends", &engine.now_plus_sql(3 * SECOND))]).await;
    insert_sale(&context, "2", "later", &[("ends", &engine.now_plus_sql(HOUR))]).await;
    context.broker().publish_all(["1", "2"].map(Message::direct)).await;

    context.db.assert_released_after("soon", deadline).await;
    assert_eq!(list_cancelled_labels(&context).await, ["soon"]);
    // The messages that the stale mapping could not evaluate are redelivered.
    worker.wait_for_evaluations(3, &["direct"]).await;
    assert_eq!(context.program.run_json("status").await["parked"], 0);
}

/// The library polls nothing, so only the check inside the transaction can notice.
async fn library_refuses_a_time_column_whose_type_has_changed(engine: Engine) {
    let context = create_shop_with_deadline(engine).await;
    context.program.run("migrate").await;
    insert_sale(&context, "1", "1", &[]).await;
    let config = Config::from_toml(&context.program.to_toml()).unwrap();
    macro_rules! run_on {
        ($connection:ident) => {{
            let stale = Shop::open(&mut $connection, &config).await.unwrap();
            for is_changed in [false, true] {
                let mut transaction = $connection.begin().await.unwrap();
                let outcome = stale.cancel(&mut transaction, "1").await;
                transaction.rollback().await.unwrap();
                assert_eq!(outcome.is_err_and(|error| error.to_string().contains("orders.deadline")), is_changed);
                add_zone_to_deadline(&context).await;
            }
            let reopened = Shop::open(&mut $connection, &config).await.unwrap();
            let outcome = reopened.cancel(&mut $connection.begin().await.unwrap(), "1").await;
            assert!(outcome.is_ok(), "{outcome:?}");
        }};
    }
    match context.db.get_session().await {
        Session::Postgres(mut connection) => run_on!(connection),
        Session::Mysql(mut connection) => run_on!(connection),
        Session::Sqlite(_) => unreachable!("SQLite has no time types"),
    }
}

async fn invalid_mapping_stops_releasing_until_it_is_valid_again(engine: Engine) {
    let context = create_shop_with_deadline(engine).await;
    let worker = context.start_worker().await;
    insert_sale(&context, "1", "1", &[]).await;

    let rename_column = async |old: &str, new: &str| {
        let clause = match engine {
            Engine::Mysql57 => format!("CHANGE {old} {new} datetime(3)"),
            _ => format!("RENAME COLUMN {old} TO {new}"),
        };
        context.db.execute(&format!("ALTER TABLE sale {clause}")).await;
    };

    rename_column("ends", "finishes").await;
    context.broker().publish(Message::direct("1")).await;
    assert_stopped(&context, &worker, "orders.deadline").await;
    rename_column("finishes", "ends").await;

    assert_recovered(&context, &worker, "1").await;
}

async fn unrelated_changes_lose_no_order(engine: Engine) {
    let context = create_shop_with_deadline(engine).await;
    let worker = context.start_worker().await;
    let mut sale_count = 0;
    let mut release_across = async |change: &str| {
        sale_count += 1;
        let id = i32::to_string(&sale_count);
        insert_sale(&context, &id, &id, &[]).await;
        let deadline = context.publish_order_created(&id, 4 * SECOND).await;
        context.db.execute(change).await;
        context.db.assert_released_after(&id, deadline).await;
    };
    let count_restarts = || worker.find_log_entries("restarting the stages").len();

    release_across("CREATE INDEX by_state ON sale (state); ALTER TABLE sale ADD note text").await;
    // SQLite's catalog has only the text of a whole table.
    let restart_count = count_restarts();
    assert!(restart_count <= engine.select_by_dialect(0, 0, 1));

    release_across("CREATE UNIQUE INDEX by_label ON sale (label)").await;
    wait_until("the new key to be noticed", async || count_restarts() > restart_count).await;
    worker.wait_until_ready().await;
    assert_eq!(get_stock_amounts(&context).await, ["8", "12"]);
}

#[tokio::test]
async fn replaced_trigger_function_revalidates_the_mapping() {
    let context = create_shop_with_deadline(Engine::Postgres).await;
    let define = |body: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION on_update() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} RETURN NEW; END $$"
        )
    };
    context.db.execute(&define("")).await;
    context.db.execute("CREATE TRIGGER on_update AFTER UPDATE ON sale FOR EACH ROW EXECUTE FUNCTION on_update()").await;
    let worker = context.start_worker().await;

    context.db.execute(&define("UPDATE shelf SET amount = amount + 1;")).await;

    wait_until("a revalidation", async || !worker.find_log_entries("restarting the stages").is_empty()).await;
}

/// Sale 1 is paid, by a row of `payment`. The program's account owns no table, so policies apply to it.
async fn create_shop_with_payments(unpaid: &str) -> TestContext {
    let mut context =
        DEFAULT_TABLES.create(Engine::Postgres, &format!("orders.unpaid = 'state = 101 AND {unpaid}'")).await;
    let objects = "CREATE TABLE payment (sale_no bigint); INSERT INTO payment VALUES (1);
         CREATE VIEW paid WITH (security_invoker) AS SELECT sale_no FROM payment;
         CREATE FUNCTION is_paid(bigint) RETURNS boolean LANGUAGE plpgsql
             AS $$ BEGIN RETURN EXISTS (SELECT 1 FROM payment WHERE sale_no = $1); END $$";
    context.db.execute(objects).await;
    insert_sale(&context, "1", "1", &[]).await;
    context.program.run("migrate").await;
    context.program = context.program.with_env("DATABASE_URL", &context.db.create_account().await.1);
    context
}

async fn set_row_security(context: &TestContext, table: &str, action: &str) {
    context.db.execute(&format!("ALTER TABLE {table} {action} ROW LEVEL SECURITY")).await;
}

/// Returns the error of `Shop::cancel` for sale 1, with row-level security enabled on `table` after `Shop::open`.
async fn cancel_under_row_security(context: &TestContext, table: &str) -> String {
    let config = Config::from_toml(&context.program.to_toml()).unwrap();
    let mut connection = sqlx::PgConnection::connect(&context.db.create_account().await.1).await.unwrap();
    let shop = Shop::open(&mut connection, &config).await.unwrap();
    let mut transaction = connection.begin().await.unwrap();
    let _outcome = shop.cancel(&mut transaction, "1").await.unwrap();
    let setting: String = sqlx::query_scalar("SHOW row_security").fetch_one(&mut *transaction).await.unwrap();
    assert_eq!(setting, "on", "the caller's setting is restored");
    transaction.rollback().await.unwrap();

    set_row_security(context, table, "ENABLE").await;
    shop.cancel(&mut connection.begin().await.unwrap(), "1").await.unwrap_err().to_string()
}

async fn assert_hidden_payment_is_refused(unpaid: &str) {
    const CAUSE: &str = r#"row-level security policy for table "payment""#;
    let context = create_shop_with_payments(unpaid).await;
    let worker = context.start_worker().await;
    evaluate_orders(&context, &worker, &["1"]).await;

    assert!(cancel_under_row_security(&context, "payment").await.contains(CAUSE));
    context.broker().publish(Message::direct("1")).await;
    assert_stopped(&context, &worker, CAUSE).await;
    context.program.try_run("run").await.assert_failed(2, CAUSE);
    assert!(context.program.try_run("order cancel 1").await.stderr.contains(CAUSE));
    assert_eq!(context.program.try_run("doctor").await.code, Some(1));

    set_row_security(&context, "payment", "DISABLE").await;
    insert_sale(&context, "2", "2", &[]).await;
    context.publish_order_created("2", 0).await;
    assert_recovered(&context, &worker, "2").await;
    assert_eq!(list_cancelled_labels(&context).await, ["2"]);
}

#[tokio::test]
async fn row_security_on_a_table_of_a_subquery_is_refused() {
    assert_hidden_payment_is_refused("NOT EXISTS (SELECT 1 FROM payment WHERE sale_no = no)").await;
}

#[tokio::test]
async fn row_security_behind_a_view_is_refused() {
    assert_hidden_payment_is_refused("NOT EXISTS (SELECT 1 FROM paid WHERE sale_no = no)").await;
}

#[tokio::test]
async fn row_security_behind_a_function_is_refused() {
    assert_hidden_payment_is_refused("NOT is_paid(no)").await;
}

#[tokio::test]
async fn row_security_on_the_orders_the_lines_or_the_stock_is_refused() {
    let context = create_shop_with_payments("true").await;
    for table in ["sale", "sale_line", "shelf"] {
        let cause = format!("row-level security policy for table \"{table}\"");
        assert!(cancel_under_row_security(&context, table).await.contains(&cause));
        context.program.try_run("run").await.assert_failed(2, &cause);
        set_row_security(&context, table, "DISABLE").await;
    }
}
