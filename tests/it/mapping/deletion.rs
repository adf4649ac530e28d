//! `orders.delete`: a release deletes the order's row.

use order_release::{Config, Error, Shop};
use serde_json::json;
use sqlx::Connection;

use super::*;

on_every_engine!(order_is_read_before_also_and_the_cascade_delete_its_rows);
on_engines!([postgres]: later_messages_park_nothing_and_a_reused_id_gets_its_window);
on_engines!([sqlite]: invalid_deletion_changes_nothing);
on_engines!([mysql, mysql57, mariadb]: payment_after_the_callers_snapshot_prevents_the_deletion);

const DELETING_MAPPING: &str = "
    release.park_after = '0s'
    event.fields.label = 'label'

    [orders]
    table = 'sale'
    id = 'no'
    unpaid = 'state = 101'
    paid = 'state = 102'
    delete = true
    also = ['INSERT INTO archive SELECT no, label FROM sale WHERE no = :no', 'DELETE FROM gift WHERE sale_no = :no']

    [restore.stock]
    lines = [
        'SELECT sale_no AS order_id, product, depot, amount AS quantity FROM sale_line',
        'SELECT sale_no AS order_id, 1 AS product, 1 AS depot, 1 AS quantity FROM gift',
    ]
    table = 'shelf'
    key = ['product', 'depot']
    raise = 'amount'";

/// Deleting a sale cascades to its lines, and fails while it has a gift.
async fn create_shop(engine: Engine) -> TestContext {
    let context = TestContext::empty(engine).await.with_config(DELETING_MAPPING);
    let tables = "
        CREATE TABLE sale (no bigint PRIMARY KEY, label varchar(40), state integer DEFAULT 101);
        CREATE TABLE sale_line (sale_no bigint, product integer, depot integer, amount integer,
            FOREIGN KEY (sale_no) REFERENCES sale (no) ON DELETE CASCADE);
        CREATE TABLE gift (sale_no bigint, FOREIGN KEY (sale_no) REFERENCES sale (no));
        CREATE TABLE archive (no bigint, label varchar(40));
        CREATE TABLE shelf (product integer, depot integer, amount integer, PRIMARY KEY (product, depot));
        INSERT INTO shelf VALUES (1, 1, 8), (1, 2, 8)";
    context.db.execute(tables).await;
    context.program.run("migrate").await;
    context
}

async fn order_is_read_before_also_and_the_cascade_delete_its_rows(engine: Engine) {
    let context = create_shop(engine).await;
    for (no, state) in [("1", "101"), ("2", "101"), ("3", "102"), ("4", "101")] {
        insert_sale(&context, no, &format!("sn-{no}"), &[("state", state)]).await;
    }
    context.db.execute("INSERT INTO gift VALUES (1), (3), (4)").await;
    context.subscribe_to_events().await;
    let worker = context.start_worker().await;

    evaluate_orders(&context, &worker, &["1", "2", "3"]).await;
    let event = context.wait_for_event().await;
    context.program.run("order cancel 4").await;

    assert_eq!(context.db.query_lines("SELECT no FROM sale").await, ["3"]);
    assert_eq!(context.db.query_lines("SELECT sale_no FROM sale_line").await, ["3"]);
    assert_eq!(context.db.query_lines("SELECT * FROM archive ORDER BY no").await, ["1 sn-1", "2 sn-2", "4 sn-4"]);
    assert_eq!(get_stock_amounts(&context).await, ["10", "14"]);
    assert_eq!(event["label"], format!("sn-{}", event["order_id"].as_str().unwrap()));
    assert_eq!(event["items"].as_array().unwrap().last(), Some(&json!({"product": 1, "depot": 2, "quantity": 2})));
    assert_eq!(context.program.run_json("order show 1").await["summary"], "It was released, which deleted its row.");
    assert_eq!(list_doctor_findings(&context.program, "privileges").await.len(), 0);
}

async fn later_messages_park_nothing_and_a_reused_id_gets_its_window(engine: Engine) {
    let context = create_shop(engine).await;
    insert_sale(&context, "1", "first", &[]).await;
    insert_sale(&context, "2", "first", &[]).await;
    let worker = context.start_worker().await;
    evaluate_orders(&context, &worker, &["1", "2"]).await;

    context.broker().publish(Message::dead_letter("1", HOUR)).await;
    evaluate_orders(&context, &worker, &["1"]).await;
    context.publish_order_created("1", 300).await;
    worker.wait_for_evaluations(2, &["dead_letter"]).await;
    wait_until_equal("the timer count", async || context.db.count_rows("order_release_timers").await, 0).await;
    assert_eq!(context.program.run_json("parked list").await, json!([]));

    // The first order's dead letter arrives between the message of the next order and its commit.
    let deadline = context.publish_order_created("2", 2 * SECOND).await;
    context.wait_for_due_time("2").await;
    context.broker().publish(Message::dead_letter("2", SECOND)).await;
    worker.wait_for_evaluations(3, &["dead_letter"]).await;
    insert_sale(&context, "2", "second", &[]).await;
    wait_until_equal("the order count", async || context.db.count_rows("sale").await, 0).await;
    let released_at = context.db.query_number("SELECT max(at) FROM order_release_log WHERE kind = 'released'").await;
    assert!(released_at / 1000 >= deadline);
    assert_eq!(get_stock_amounts(&context).await, ["8", "14"]);

    insert_sale(&context, "1", "paid", &[("state", "102")]).await;
    context.program.run("audit").await;
    assert_eq!(context.program.run_json("order show 1").await["summary"], "It is paid, so it will not be released.");
}

async fn invalid_deletion_changes_nothing(engine: Engine) {
    let context = create_shop(engine).await;
    insert_sale(&context, "1", "1", &[]).await;

    for (setting, code, expected) in [
        ("orders.cancel = 'state = 103'", 2, "orders.delete: it replaces orders.cancel"),
        ("orders.delete = false", 2, "orders.cancel is missing"),
        ("orders.also = ['DELETE FROM sale WHERE no = :no']", 1, "orders.delete deleted 0 rows"),
    ] {
        context.program.with_config(setting).try_run("order cancel 1").await.assert_failed(code, expected);
    }

    assert_eq!(context.db.count_rows("sale").await, 1);
    assert_eq!(get_stock_amounts(&context).await, ["8", "8"]);
}

async fn payment_after_the_callers_snapshot_prevents_the_deletion(engine: Engine) {
    let unpaid = "orders.unpaid = 'NOT EXISTS (SELECT 1 FROM payment WHERE payment.sale_no = sale.no)'";
    let context = create_shop(engine).await.with_config(unpaid);
    context.db.execute("CREATE TABLE payment (sale_no bigint PRIMARY KEY)").await;
    insert_sale(&context, "1", "1", &[]).await;
    let Session::Mysql(mut connection) = context.db.get_session().await else { unreachable!() };
    let shop = Shop::open(&mut connection, &Config::from_toml(&context.program.to_toml()).unwrap()).await.unwrap();
    let mut transaction = connection.begin_with("START TRANSACTION WITH CONSISTENT SNAPSHOT").await.unwrap();
    context.db.execute("INSERT INTO payment VALUES (1)").await;

    let outcome = shop.cancel(&mut transaction, "1").await;

    assert!(matches!(outcome, Err(Error::Unavailable(_) | Error::Database { .. })), "{outcome:?}");
    transaction.commit().await.unwrap();
    assert_eq!(context.db.count_rows("sale").await, 1);
}
