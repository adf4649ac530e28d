//! Lists in `lines` and `raise`, and `also_lower`.

use serde_json::json;

use super::*;

on_engines!([postgres, mysql, mysql57, mariadb, sqlite]: every_query_and_every_counter_of_a_section_is_applied);
on_engines!([sqlite]: invalid_list_is_an_error_that_names_the_key);

async fn every_query_and_every_counter_of_a_section_is_applied(engine: Engine) {
    let mapping = "
        database.time_zone = 'UTC'
        orders.deadline = 'due'

        [restore.stock]
        lines = [
            'SELECT sale_no AS order_id, product AS id, amount AS quantity FROM sale_line',
            'SELECT 1 AS quantity, gift AS id, no AS order_id FROM sale',
        ]
        table = 'product'
        key = ['id']
        raise = ['stock', 'quota']
        also_lower = ['sales']";
    let due_type = engine.select_by_dialect("timestamp", "datetime", "text");
    let columns = format!("gift integer, due {due_type} DEFAULT '2020-01-01 00:00:00'");
    let context = create_shop_with_columns(engine, &columns, mapping).await;
    let sales_type = engine.select_by_dialect("integer CHECK (sales >= 0)", "int unsigned", "integer");
    let tables = format!(
        "CREATE TABLE product (id integer PRIMARY KEY, stock integer, quota integer, sales {sales_type});
         INSERT INTO sale (no, gift) VALUES (1, 1), (2, 2), (3, 3);
         INSERT INTO sale_line VALUES (1, 1, 1, 2), (2, 1, 1, 2), (3, 2, 1, 4)"
    );
    context.db.execute(&tables).await;
    context.program.run("migrate").await;

    let one_at_a_time = ["order cancel 1", "order cancel 2", "order cancel 3"];
    for commands in [&["sweep --all"][..], &one_at_a_time] {
        let reset = "DELETE FROM product; UPDATE sale SET state = 101;
                     INSERT INTO product VALUES (1, 10, 20, 4), (2, 10, NULL, 9), (3, 10, 20, NULL)";
        context.db.execute(reset).await;

        for command in commands {
            context.program.run(command).await;
        }

        let products = "SELECT id, stock, coalesce(quota, -1), coalesce(sales, -1) FROM product ORDER BY id";
        assert_eq!(context.db.query_lines(products).await, ["1 15 25 0", "2 15 -1 4", "3 11 21 -1"], "{commands:?}");
    }
    let release = &context.get_log_details("1", "released").await[0];
    assert_eq!(release["restored"]["stock"], json!([{"id": 1, "quantity": 3}]));
    assert_eq!(context.db.count_rows("order_release_log WHERE kind = 'shortfall'").await, 0);
}

async fn invalid_list_is_an_error_that_names_the_key(engine: Engine) {
    let context = DEFAULT_TABLES.create(engine, "").await;
    let query = "SELECT sale_no AS order_id, product, depot, amount AS quantity FROM sale_line";
    for (setting, expected) in [
        ("lines = []", "restore.stock.lines: the list is empty"),
        (&format!("lines = ['{query}', 'SELECT * FROM sale_line']"), "restore.stock.lines[1]: no column"),
        (&format!("lines = ['{query}', '{query} WHERE sale_no = :no']"), "restore.stock.lines[1]: :no has no value"),
        ("raise = []", "restore.stock: name at least one column"),
        ("raise = 3", "a string or a list of strings"),
        ("raise = ['amount', 'typo']", "restore.stock.raise: no column"),
        ("raise = ['amount', 'AMOUNT']", "amount is named twice"),
        ("also_lower = ['amount']", "amount is named twice"),
        ("also_lower = ['typo']", "restore.stock.also_lower: no column"),
    ] {
        let program = context.program.with_config(&format!("restore.stock.{setting}"));
        program.try_run("migrate").await.assert_failed(2, expected);
    }
}
