//! Keys, ids and counters that are null, binary or floating-point.

use serde_json::json;

use super::*;

on_every_engine!(
    null_part_of_a_key_matches_null,
    null_counter_stays_null,
    floating_point_quantities_keep_every_digit,
    floating_point_rounding_is_no_shortfall,
    floating_point_keys_match,
    binary_values_of_any_length_are_keys_ids_parameters_and_fields,
);
on_engines!([mysql, mysql57, mariadb]: text_in_a_varbinary_column_stays_text);
on_engines!([mysql, mysql57, mariadb]: key_with_a_null_part_locks_only_its_own_row);

/// Overrides the stock section of [`super::MAPPING`].
const STOCK_MAPPING: &str = "
    [restore.stock]
    lines = 'SELECT sale_no AS order_id, sku, amount AS quantity FROM sale_line'
    table = 'shelf'
    key = ['sku']
    raise = 'available'";

const BY_BATCH: &str = "
    restore.stock.lines = 'SELECT sale_no AS order_id, sku, batch, amount AS quantity FROM sale_line'
    restore.stock.key = ['sku', 'batch']";

/// Runs `sql`, and adds unpaid orders 1 and 2 unless it creates `sale` itself.
async fn create_shop(engine: Engine, mapping: &str, sql: &str) -> TestContext {
    let context = TestContext::from_parts(Database::create(engine).await, None)
        .with_config(super::MAPPING)
        .with_config(STOCK_MAPPING)
        .with_config(mapping);
    if !sql.contains("CREATE TABLE sale (") {
        let orders =
            "CREATE TABLE sale (no bigint PRIMARY KEY, state integer); INSERT INTO sale VALUES (1, 101), (2, 101)";
        context.db.execute(orders).await;
    }
    context.db.execute(sql).await;
    context.program.run("migrate").await;
    context
}

async fn create_shop_with_batches(engine: Engine, id_constraint: &str) -> TestContext {
    let sql = format!(
        "CREATE TABLE sale_line (sale_no bigint, sku integer, batch integer, amount integer);
         CREATE TABLE shelf (id integer {id_constraint}, sku integer, batch integer, available integer, UNIQUE (sku, batch));
         INSERT INTO shelf VALUES (1, 1, NULL, 0), (2, 1, 0, 0), (3, 2, NULL, 0), (4, NULL, NULL, 0);
         INSERT INTO sale_line VALUES (1, 1, NULL, 2), (1, 1, 0, 3), (1, NULL, NULL, 4), (2, 1, NULL, 1)"
    );
    create_shop(engine, BY_BATCH, &sql).await
}

async fn null_part_of_a_key_matches_null(engine: Engine) {
    for id_constraint in ["PRIMARY KEY", ""] {
        let context = create_shop_with_batches(engine, id_constraint).await;

        context.program.run("order cancel 1").await;

        // A key that is null in every part identifies no row.
        assert_eq!(context.db.query_lines("SELECT available FROM shelf ORDER BY id").await, ["2", "3", "0", "0"]);
    }
}

/// InnoDB locks every row that a statement scans, so a table scan would wait for the other transaction.
async fn key_with_a_null_part_locks_only_its_own_row(engine: Engine) {
    let context = create_shop_with_batches(engine, "").await;
    let rows: Vec<_> = (10..300).map(|id| format!("({id}, {id}, NULL, 0)")).collect();
    context.db.execute(&format!("INSERT INTO shelf VALUES {}; ANALYZE TABLE shelf", rows.join(", "))).await;
    let _lock = context.db.begin("UPDATE shelf SET available = 9 WHERE sku = 200").await;

    context.program.run("order cancel 2").await;

    assert_eq!(context.db.query_value("SELECT available FROM shelf WHERE id = 1").await, "1");
}

async fn null_counter_stays_null(engine: Engine) {
    let sql = "CREATE TABLE sale_line (sale_no bigint, sku integer, amount integer);
               CREATE TABLE shelf (sku integer PRIMARY KEY, available integer, reserved integer);
               INSERT INTO shelf VALUES (1, NULL, 3);
               INSERT INTO sale_line VALUES (1, 1, 3), (2, 1, 3)";
    let context = create_shop(engine, "", sql).await;

    context.program.run("order cancel 1").await;
    context.program.with_config("restore.stock.lower = 'reserved'").run("order cancel 2").await;

    assert_eq!(context.db.query_value("SELECT * FROM shelf").await, "1 NULL 0");
    assert_eq!(context.db.count_rows("order_release_log WHERE kind = 'shortfall'").await, 0);
}

fn list_float_types(engine: Engine) -> &'static [&'static str] {
    engine.select_by_dialect(&["real", "double precision"], &["float", "double"], &["real"])
}

async fn create_shop_with_floats(engine: Engine, float_type: &str, rows: &str) -> TestContext {
    let sql = format!(
        "CREATE TABLE sale_line (sale_no bigint, sku {float_type}, amount {float_type});
         CREATE TABLE shelf (sku {float_type} PRIMARY KEY, available {float_type}, reserved {float_type}); {rows}"
    );
    create_shop(engine, "restore.stock.lower = 'reserved'", &sql).await
}

async fn floating_point_quantities_keep_every_digit(engine: Engine) {
    for float_type in list_float_types(engine) {
        let rows = "INSERT INTO shelf VALUES (1, 0, 1234567); INSERT INTO sale_line VALUES (1, 1, 1234567)";
        let context = create_shop_with_floats(engine, float_type, rows).await;

        context.program.run("order cancel 1").await;

        assert_eq!(context.db.count_rows("shelf WHERE available = 1234567 AND reserved = 0").await, 1, "{float_type}");
    }
}

async fn floating_point_rounding_is_no_shortfall(engine: Engine) {
    for float_type in list_float_types(engine) {
        // Another order has reserved and paid for 1000 in between. SKU 3 is really short.
        let rows = "INSERT INTO shelf VALUES (1, 0, 0.1), (2, 0, 0.3), (3, 0, 0.6);
                    UPDATE shelf SET reserved = reserved + 1000; UPDATE shelf SET reserved = reserved - 1000;
                    INSERT INTO sale_line VALUES (1, 1, 0.1), (1, 2, 0.3), (2, 3, 0.7)";
        let context = create_shop_with_floats(engine, float_type, rows).await;

        context.program.run("order cancel 1").await;
        context.program.run("order cancel 2").await;

        let shortfalls =
            context.db.query_lines("SELECT order_id FROM order_release_log WHERE kind = 'shortfall'").await;
        assert_eq!(shortfalls, ["2"], "{float_type}");
        assert_eq!(context.db.count_rows("shelf WHERE reserved >= 0 AND reserved < 0.001").await, 3, "{float_type}");
        let restored = &context.get_log_details("1", "released").await[0]["restored"]["stock"];
        assert_eq!(*restored, json!([{"sku": 1, "quantity": 0.1}, {"sku": 2, "quantity": 0.3}]), "{float_type}");
    }
}

async fn floating_point_keys_match(engine: Engine) {
    for float_type in list_float_types(engine) {
        let rows = "INSERT INTO shelf VALUES (0.1, 0, 1), (1234567, 0, 1), (0.30000000000000004, 0, 1);
                    INSERT INTO sale_line SELECT 1, sku, 1 FROM shelf";
        let context = create_shop_with_floats(engine, float_type, rows).await;

        context.program.run("order cancel 1").await;

        assert_eq!(context.db.count_rows("shelf WHERE available = 1").await, 3, "{float_type}");
    }
}

async fn binary_values_of_any_length_are_keys_ids_parameters_and_fields(engine: Engine) {
    // The column type, the prefix of the text form, and the length of the stock key in bytes.
    let cases: &[(&str, &str, usize)] = engine.select_by_dialect(
        &[("bytea", r"\x", 12)],
        &[("binary(12)", "", 12), ("varbinary(300)", r"\x", 300)],
        &[("blob", "", 20), ("binary(12)", r"\x", 12)],
    );
    for &(binary_type, prefix, key_length) in cases {
        let quote =
            |hex: &str| engine.select_by_dialect(format!(r"'\x{hex}'"), format!("x'{hex}'"), format!("x'{hex}'"));
        let (id, sku) = ("ff00e2a1b2c3d4e5f6070800", "00fe".repeat(key_length / 2));
        let sql = format!(
            "CREATE TABLE sale (no {binary_type} PRIMARY KEY, state integer);
             CREATE TABLE sale_line (sale_no {binary_type}, sku {binary_type}, amount integer);
             CREATE TABLE shelf (sku {binary_type} PRIMARY KEY, available integer);
             CREATE TABLE note (sale_no {binary_type});
             INSERT INTO sale VALUES ({0}, 101); INSERT INTO shelf VALUES ({1}, 0);
             INSERT INTO sale_line VALUES ({0}, {1}, 2)",
            quote(id),
            quote(&sku)
        );
        let mapping = "orders.also = ['INSERT INTO note VALUES (:no)']\nevent.fields.copy = 'no'";
        let context = create_shop(engine, mapping, &sql).await.with_config("broker.enabled = true");

        for malformed in ["abc", r"\xzz", r"\x0"] {
            let output = context.program.try_run(&format!("order cancel {malformed} --json")).await;
            assert_eq!(output.json()["outcome"], "not_found", "{binary_type}");
        }
        context.program.run(&format!("order cancel {prefix}{}", id.to_uppercase())).await;

        assert_eq!(context.db.query_value("SELECT available FROM shelf").await, "2", "{binary_type}");
        assert_eq!(context.db.count_rows("note JOIN sale ON sale_no = no").await, 1, "{binary_type}");
        let outbox = context.db.query_value("SELECT events FROM order_release_outbox").await;
        for (name, hex) in [("order_id", id), ("copy", id), ("sku", &sku)] {
            assert!(outbox.contains(&format!("\"{name}\":{}", json!(format!("{prefix}{hex}")))), "{outbox}");
        }
    }
}

async fn text_in_a_varbinary_column_stays_text(engine: Engine) {
    let sql = "CREATE TABLE sale (no varbinary(20) PRIMARY KEY, state integer);
               CREATE TABLE sale_line (sale_no varchar(20), sku varchar(20), amount integer) CHARSET = utf8mb4;
               CREATE TABLE shelf (sku varbinary(20) PRIMARY KEY, available integer);
               INSERT INTO sale VALUES ('订单-1', 101); INSERT INTO shelf VALUES ('cafe', 0);
               INSERT INTO sale_line VALUES ('订单-1', 'cafe', 2)";
    let context = create_shop(engine, "", sql).await;

    context.program.run("order cancel 订单-1").await;

    assert_eq!(context.db.query_value("SELECT available FROM shelf").await, "2");
}
