//! The mapping is checked against the live database before anything is released.

use super::*;

on_every_engine!(
    wrong_name_in_the_mapping_is_an_error_that_names_the_key,
    zone_less_columns_need_a_time_zone,
    mapping_replaces_all_builtin_tables,
);
on_engines!([mysql, mysql57, mariadb]: table_without_transactions_is_refused);

async fn wrong_name_in_the_mapping_is_an_error_that_names_the_key(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "").await;
    for (key, value) in [
        ("orders.table", "'typo'"),
        ("orders.id", "'typo'"),
        ("orders.unpaid", "'typo = 1'"),
        ("orders.filter", "'typo = 1'"),
        ("orders.hold", "'typo = 1'"),
        ("orders.paid", "'typo = 1'"),
        ("orders.created", "'typo'"),
        ("orders.deadline", "'typo'"),
        ("orders.cancel", "'typo = 1'"),
        ("orders.also", "['UPDATE shelf SET typo = 1']"),
        ("orders.also", "['UPDATE shelf SET amount = :typo']"),
        ("orders.also", "[{ when = 'typo = 1', run = 'UPDATE shelf SET amount = 1' }]"),
        ("orders.also", "[{ when = ':no = 1', run = 'UPDATE shelf SET amount = 1' }]"),
        ("restore.stock.lines", "'SELECT typo FROM sale_line'"),
        ("restore.stock.lines", "'SELECT * FROM sale_line'"),
        ("restore.stock.table", "'typo'"),
        ("restore.stock.key", "['product', 'typo']"),
        ("restore.stock.raise", "'typo'"),
        ("restore.stock.lower", "'typo'"),
        ("restore.stock.set", "'typo = 1'"),
        ("event.fields.sn", "'typo'"),
    ] {
        let program = context.program.with_config(&format!("{key} = {value}"));
        program.try_run("run").await.assert_failed(2, key);
    }
    assert_eq!(get_stock_amounts(&context).await, ["8", "8"]);
}

async fn zone_less_columns_need_a_time_zone(engine: Engine) {
    let column = engine.select_by_dialect("added timestamp", "added datetime", "added text");
    let context = create_shop_with_columns(engine, column, "orders.created = 'added'").await;

    let output = context.program.try_run("run").await;

    output.assert_failed(2, "database.time_zone");
}

async fn mapping_replaces_all_builtin_tables(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "").await;
    insert_sale(&context, "1", "1", &[]).await;

    context.program.run("migrate").await;

    let mut session = context.db.get_session().await;
    assert!(session.try_query_rows("SELECT * FROM orders").await.is_err());
    for command in ["order place 2 A=1", "order pay 1", "stock show"] {
        context.program.try_run(command).await.assert_failed(2, "built-in");
    }
    context.program.run("order cancel 1").await;
    assert_eq!(get_stock_amounts(&context).await, ["8", "10"]);
}

async fn table_without_transactions_is_refused(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "").await;
    context.db.execute("ALTER TABLE shelf ENGINE = MyISAM").await;

    let output = context.program.try_run("run").await;

    output.assert_failed(2, "restore.stock.table");
    output.assert_failed(2, "InnoDB");
}
