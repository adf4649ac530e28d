//! What each command changes, for each cause of release.

use order_release::{Cancellation, Config, Payment, Shop};
use sqlx::{Connection, MySqlConnection, PgConnection};

use super::*;
use crate::harness::on_every_engine;

on_every_engine!(each_command_is_applied_for_each_cause);

async fn each_command_is_applied_for_each_cause(engine: Engine) {
    let (context, redis) = create_context(engine, "redis").await;
    let context = context.with_config(BUYERS_ACTION).with_config(CACHE_ACTION).with_config(
        "[redis.actions.seats]
         command = 'HINCRBY'
         rows = \"SELECT order_id, 'seats' AS redis_key, sku AS field, quantity FROM order_items\"",
    );
    for line in ["SET stock:B 1", "HSET seats A 0 B 1", "SADD buyers O1 O2 O3 O4 O5", "MSET cache:O1 x cache:O5 x"] {
        redis.execute(line).await;
    }
    context.db.insert_orders(5, &[("A", 2), ("B", 1)]).await;
    context.program.run("order pay O5").await;

    context.program.run("order cancel O1").await;
    context.db.set_deadline("O2", 0).await;
    context.program.run("sweep").await;
    assert_eq!(context.db.get_status("O2").await, "cancelled");
    expire_all_orders(&context).await;
    let _worker = context.start_worker().await;
    context.db.wait_for_cancellations(4).await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.query::<[i64; 2]>(&["MGET", "stock:A", "stock:B"]).await, [8, 5]);
    assert_eq!(redis.query::<[i64; 2]>(&["HMGET", "seats", "A", "B"]).await, [8, 5]);
    assert_eq!(redis.list_members("buyers").await, ["O5"]);
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "cache:*"]).await, ["cache:O5"]);
}

#[tokio::test]
async fn a_hot_key_takes_few_markers_that_all_expire() {
    let (context, redis) = create_context(Engine::Postgres, "redis").await;
    context.db.insert_orders(1000, &[("A", 1)]).await;
    expire_all_orders(&context).await;

    let _worker = context.start_worker().await;
    redis.wait_for_counter("stock:A", 1000).await;

    let markers: Vec<String> = redis.query(&["KEYS", "order-release:{stock:A}:*"]).await;
    assert!((1..100).contains(&markers.len()), "{} markers", markers.len());
    for marker in markers {
        assert!((3500..3700).contains(&redis.query::<i64>(&["TTL", &marker]).await));
    }
}

#[tokio::test]
async fn rows_are_read_before_also_deletes_them_and_edge_case_values_are_handled() {
    let (db, redis) = tokio::join!(crate::harness::Database::create(Engine::Postgres), Redis::start("redis"));
    let mut context = TestContext::from_parts(db, None);
    context.program = redis.configure_program(&context.program).with_config(
        "[orders]
         table = 'sale'
         id = 'id'
         unpaid = 'state = 0'
         deadline = 'ends'
         cancel = 'state = 9'
         also = ['DELETE FROM line WHERE order_id = :id']
         [redis.actions.stock]
         command = 'INCRBY'
         rows = 'SELECT * FROM line'",
    );
    let tables = "CREATE TABLE sale (id int PRIMARY KEY, state int, ends timestamptz);
        CREATE TABLE line (order_id int, redis_key text, quantity numeric);
        INSERT INTO sale VALUES (1, 0), (2, 0);
        INSERT INTO line VALUES (1, 'a', 3.00), (1, 'a', -1), (1, 'b', -4), (1, 'b', NULL), (1, NULL, 7),
            (1, 'it''s \"]] 库存', 1), (2, 'a', 0.5)";
    context.db.execute(tables).await;
    redis.query::<()>(&["MSET", "a", "0", "b", "0", "it's \"]] 库存", "0"]).await;
    let _worker = context.start_worker().await;

    context.program.run("order cancel 1").await;
    let output = context.program.try_run("order cancel 2").await;
    wait_for_empty_outbox(&context).await;

    assert_eq!(redis.query::<[i64; 3]>(&["MGET", "a", "b", "it's \"]] 库存"]).await, [2, 0, 1]);
    output.assert_failed(1, "redis.actions.stock.rows: the quantity of order \"2\" is 0.5");
    assert_eq!(context.db.query_lines("SELECT state FROM sale ORDER BY id").await, ["9", "0"]);
    let report = context.program.try_run("doctor").await.stdout;
    assert!(report.contains("redis.actions.stock.rows reads what orders.also writes"), "{report}");
}

#[tokio::test]
async fn the_library_restores_on_commit_and_cannot_revive_afterwards() {
    let (context, redis) = create_context(Engine::Postgres, "redis").await;
    context.db.insert_orders(2, &[("A", 2)]).await;
    let _worker = context.start_worker().await;
    let mut connection = PgConnection::connect(&context.db.url).await.unwrap();
    let shop = Shop::open(&mut connection, &Config::from_toml(&context.program.to_toml()).unwrap()).await.unwrap();

    for (id, is_committed) in [("O1", false), ("O2", true)] {
        let mut transaction = connection.begin().await.unwrap();
        assert_eq!(shop.cancel(&mut transaction, id).await.unwrap(), Cancellation::Cancelled);
        if is_committed { transaction.commit().await } else { transaction.rollback().await }.unwrap();
    }
    wait_for_empty_outbox(&context).await;
    assert_eq!(redis.get_counter("stock:A").await, Some(2));

    // The log decides, so the answer is the same for a caller whose configuration has no action.
    let shop = Shop::open(&mut connection, &Config::from_toml("").unwrap()).await.unwrap();
    let mut transaction = connection.begin().await.unwrap();
    assert_eq!(shop.pay_or_revive(&mut transaction, "O2").await.unwrap(), Payment::TooLate);
}

#[tokio::test]
async fn the_library_refuses_rows_that_changed_after_a_mysql_snapshot() {
    let action = STOCK_ACTION.replace("order_items", "sale_line");
    let context = TestContext::without_broker(Engine::Mysql).await.with_config(&action);
    context.db.execute("CREATE TABLE sale_line AS SELECT order_id, sku, quantity FROM order_items").await;
    context.db.insert_order("O1", &[("A", 2)]).await;
    let mut connection = MySqlConnection::connect(&context.db.url).await.unwrap();
    let shop = Shop::open(&mut connection, &Config::from_toml(&context.program.to_toml()).unwrap()).await.unwrap();

    let mut transaction = connection.begin().await.unwrap();
    sqlx::query("SELECT * FROM orders").fetch_all(&mut *transaction).await.unwrap();
    context.db.execute("INSERT INTO sale_line VALUES ('O1', 'A', 2)").await;
    let error = shop.cancel(&mut transaction, "O1").await.unwrap_err();
    assert!(error.to_string().contains("redis.actions.stock.rows"), "{error}");
    transaction.rollback().await.unwrap();

    let mut transaction = connection.begin().await.unwrap();
    assert_eq!(shop.cancel(&mut transaction, "O1").await.unwrap(), Cancellation::Cancelled);
    transaction.commit().await.unwrap();
    assert_eq!(context.db.count_rows("order_release_outbox_redis").await, 1);
}

#[tokio::test]
async fn only_an_order_that_restored_nothing_in_redis_is_revived() {
    let context = TestContext::without_broker(Engine::Sqlite).await;
    let context = context
        .with_config(CACHE_ACTION)
        .with_config(&STOCK_ACTION.replace("order_items", "order_items WHERE sku = 'A'"));
    insert_cancelled_order(&context, "flash", &[("A", 1)]).await;
    insert_cancelled_order(&context, "plain", &[("B", 1)]).await;

    context.program.run("order pay plain --revive").await;
    context.program.try_run("order pay flash --revive").await;
    // As after `retention.log`.
    context.db.execute("DELETE FROM order_release_log").await;
    context.program.try_run("order pay flash --revive").await;

    assert_eq!(context.db.query_lines("SELECT status FROM orders ORDER BY id").await, ["cancelled", "paid"]);
}
