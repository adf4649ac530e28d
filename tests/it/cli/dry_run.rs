//! `order cancel --dry-run` reports what `order cancel` does, and changes nothing.

use serde_json::{Value, json};

use crate::harness::*;

on_every_engine!(
    dry_run_reports_each_changed_row_before_the_installation,
    dry_run_reports_a_deleted_order_and_a_failing_statement,
);
on_engines!([mysql, mariadb]: write_that_a_rollback_would_not_undo_is_not_run);

const TABLES: [&str; 5] = ["sale", "shelf", "coupon", "history", "cart"];
const MAPPING: &str = r#"
    event = { url = "http://127.0.0.1:0/", fields.buyer = "buyer" }

    [orders]
    table = "sale"
    id = "id"
    unpaid = "state = 1"
    also = [
        "UPDATE coupon SET used = 0 WHERE owner = :buyer AND used = 1",
        "INSERT INTO history (sale_id, remark) VALUES (:id, 'expired')",
        "DELETE FROM cart WHERE sale_id = :id",
        { when = "buyer = 'bob'", run = "DELETE FROM coupon" },
    ]

    [restore.stock]
    lines = [
        "SELECT sale_id AS order_id, sku, quantity FROM line WHERE sku = 'A'",
        "SELECT sale_id AS order_id, sku, quantity FROM line WHERE sku <> 'A'",
    ]
    table = "shelf"
    key = ["sku"]
    raise = ["available", "total"]
    lower = "reserved"
    also_lower = ["sales"]

    [restore.points]
    lines = "SELECT sale_id AS order_id, sku, quantity FROM line WHERE quantity > 100"
    table = "shelf"
    key = ["sku"]
    raise = "total""#;

/// `coupon` and `history` have more rows than a dry run compares.
async fn create_shop(engine: Engine, release_config: &str) -> TestContext {
    let context = TestContext::from_parts(Database::create(engine).await, None);
    let serial = engine.select_by_dialect("serial", "integer AUTO_INCREMENT", "integer");
    let coupons: String = (3..1100).map(|id| format!(", ({id}, 'eve', 1)")).collect();
    let history = vec!["(0, 'old')"; 1100].join(", ");
    let sql = format!(
        "CREATE TABLE sale (id integer PRIMARY KEY, buyer varchar(9), state integer);
         CREATE TABLE line (sale_id integer, sku varchar(9), quantity integer);
         CREATE TABLE shelf (sku varchar(9) PRIMARY KEY, available integer, total integer, reserved integer, sales integer);
         CREATE TABLE coupon (id integer PRIMARY KEY, owner varchar(9), used integer);
         CREATE TABLE history (id {serial} PRIMARY KEY, sale_id integer, remark varchar(9));
         CREATE TABLE cart (sale_id integer, sku varchar(9));
         INSERT INTO sale VALUES (7, 'ann', 1), (8, 'ann', 2);
         INSERT INTO line VALUES (7, 'A', 2), (7, 'B', 3), (7, 'gone', 1);
         INSERT INTO shelf VALUES ('A', 8, 8, 2, 5), ('B', 0, 0, 1, 0), ('C', 1, 1, 1, 1);
         INSERT INTO coupon VALUES (1, 'ann', 1), (2, 'ann', 0){coupons};
         INSERT INTO history (sale_id, remark) VALUES {history};
         INSERT INTO cart VALUES (7, NULL), (8, 'A')"
    );
    context.db.execute(&sql).await;
    context.with_config(MAPPING).with_config(release_config)
}

async fn read_tables(db: &Database) -> Vec<String> {
    let mut rows = Vec::new();
    for table in TABLES {
        rows.extend(db.query_lines(&format!("SELECT '{table}', {table}.* FROM {table} ORDER BY 2")).await);
    }
    rows
}

fn build_change(table: &str, key: Value, before: Value, after: Value) -> Value {
    json!({"table": table, "key": key, "before": before, "after": after})
}

async fn dry_run_reports_each_changed_row_before_the_installation(engine: Engine) {
    let context = create_shop(engine, "orders.cancel = 'state = 3'").await;
    let (db, program) = (&context.db, &context.program);
    let rows_before = read_tables(db).await;

    let report = program.run_json("order cancel 7 --dry-run").await;

    let steps = report["steps"].as_array().unwrap();
    let new_entry = json!({"id": "1101", "sale_id": "7", "remark": "expired"});
    let expected_changes = json!([
        [build_change("sale", json!({"id": "7"}), json!({"state": "1"}), json!({"state": "3"}))],
        [build_change("coupon", json!({"id": "1"}), json!({"used": "1"}), json!({"used": "0"}))],
        [build_change("history", json!({"id": "1101"}), Value::Null, new_entry)],
        [build_change("cart", json!({}), json!({"sale_id": "7", "sku": null}), Value::Null)],
        [],
        [],
        [
            build_change(
                "shelf",
                json!({"sku": "A"}),
                json!({"available": "8", "total": "8", "reserved": "2", "sales": "5"}),
                json!({"available": "10", "total": "10", "reserved": "0", "sales": "3"})
            ),
            build_change(
                "shelf",
                json!({"sku": "B"}),
                json!({"available": "0", "total": "0", "reserved": "1"}),
                json!({"available": "1", "total": "1", "reserved": "0"})
            ),
        ],
    ]);
    assert_eq!(Value::from_iter(steps.iter().map(|step| step["changes"].clone())), expected_changes, "{report:#}");
    assert_eq!((&steps[1]["row_count"], &steps[1]["parameters"]), (&json!(1), &json!({"buyer": "ann"})));
    assert_eq!(report["event"]["body"]["buyer"], "ann");
    let text = program.run("order cancel 7 --dry-run").await.stdout;
    for expected_text in [
        "Order 7 would be released.",
        "update sale (id = 7)\n    state: 1 -> 3\n",
        "sale_id = 7, sku = NULL",
        "does not meet its `when`",
        "restore.points\n  its lines have no row",
        "NOT restored: 2 of sku=B (less was held)",
        "NOT restored: 1 of sku=gone (the row is missing)",
        "event order.released, to webhook",
    ] {
        assert!(text.contains(expected_text), "{expected_text:?} is not in:\n{text}");
    }
    for (id, expected_text) in [("8", r#"`state = 1`, and state is "2""#), ("9", r#"has id = "9""#)] {
        let output = program.try_run(&format!("order cancel {id} --dry-run")).await;
        assert!(output.code == Some(1) && output.stdout.contains(expected_text), "{output:?}");
    }
    assert_eq!(read_tables(db).await, rows_before);
    program.try_run("status").await.assert_failed(2, "lacks the worker's tables");

    program.run("migrate").await;
    let cancellation = program.run_json("order cancel 7").await;
    assert_eq!((&cancellation["restored"], &cancellation["shortfall"]), (&report["restored"], &report["shortfall"]));
    let rows_after = read_tables(db).await;
    let removed_rows: Vec<_> = rows_before.iter().filter(|row| !rows_after.contains(row)).collect();
    assert_eq!(removed_rows, ["sale 7 ann 1", "shelf A 8 8 2 5", "shelf B 0 0 1 0", "coupon 1 ann 1", "cart 7 NULL"]);
}

async fn dry_run_reports_a_deleted_order_and_a_failing_statement(engine: Engine) {
    let context = create_shop(engine, "orders.delete = true").await;
    let (db, program) = (&context.db, &context.program);
    program.run("migrate").await;
    let rows_before = read_tables(db).await;

    let report = program.run_json("order cancel 7 --dry-run").await;
    let failing_program = program.with_config("orders.also = ['UPDATE coupon SET id = 2 WHERE id = 1']");
    let failure = failing_program.try_run("order cancel 7 --dry-run --json").await;

    let old_row = json!({"id": "7", "buyer": "ann", "state": "1"});
    assert_eq!(report["steps"][4]["name"], "orders.delete");
    assert_eq!(report["steps"][4]["changes"], json!([build_change("sale", json!({"id": "7"}), old_row, Value::Null)]));
    assert_eq!((failure.code, &failure.json()["outcome"]), (Some(1), &json!("failed")));
    assert!(failure.json()["reason"].as_str().unwrap().contains("orders.also[0]: "), "{failure:?}");
    assert_eq!(read_tables(db).await, rows_before);
    assert_eq!(db.count_rows("order_release_log").await + db.count_rows("order_release_outbox_webhook").await, 0);
}

async fn write_that_a_rollback_would_not_undo_is_not_run(engine: Engine) {
    let context = create_shop(engine, "orders.cancel = 'state = 3'").await;
    let (db, program) = (&context.db, &context.program);
    db.execute("ALTER TABLE history ENGINE = MyISAM").await;
    let insert = "INSERT INTO history (remark) VALUES ('trigger')";
    db.execute(&engine.create_trigger_sql("on_coupon", "coupon", "TRUE", insert)).await;
    db.execute("CREATE PROCEDURE finish() COMMIT").await;
    let rows_before = read_tables(db).await;

    let steps = program.run_json("order cancel 7 --dry-run").await["steps"].take();
    let call = program.with_config("orders.also = ['CALL finish()']").run("order cancel 7 --dry-run").await;
    db.execute(&engine.create_trigger_sql("on_shelf", "shelf", "TRUE", insert)).await;
    let refusal = program.try_run("order cancel 7 --dry-run").await;

    for step in [&steps[1], &steps[2]] {
        assert!(step["note"].as_str().unwrap().contains("may write history"), "{step}");
    }
    assert_eq!(steps[3]["row_count"], 1);
    assert!(call.stdout.contains("CALL may commit"), "{call:?}");
    refusal.assert_failed(2, "could not be rolled back, because it may write history");
    assert_eq!(read_tables(db).await, rows_before);

    // The catalog of another database is not inspected, so only the rollback shows this write.
    let other = Database::create(engine).await;
    other.execute("CREATE TABLE trace (id integer) ENGINE = MyISAM").await;
    db.execute("DROP TRIGGER on_shelf").await;
    let insert = format!("INSERT INTO {}.trace VALUES (1)", other.name);
    db.execute(&engine.create_trigger_sql("on_sale", "sale", "TRUE", &insert)).await;
    program.try_run("order cancel 7 --dry-run").await.assert_failed(1, "that change remains");
}

#[tokio::test]
async fn dry_run_reads_redis_and_computes_the_values_that_a_release_leaves() {
    let (context, redis) = tokio::join!(TestContext::without_broker(Engine::Sqlite), Redis::start("redis"));
    let program = redis.configure_program(&context.program).with_config(
        r#"[redis.actions]
        a = { command = "INCRBY", rows = "SELECT order_id, 'stock:' || sku AS redis_key, quantity FROM order_items" }
        b = { command = "HINCRBY", rows = "SELECT id AS order_id, 'seats' AS redis_key, 'x' AS field, 1 AS quantity FROM orders" }
        c = { command = "SREM", rows = "SELECT id AS order_id, 'buyers' AS redis_key, id AS member FROM orders" }
        d = { command = "DEL", rows = "SELECT id AS order_id, 'cache:1' AS redis_key FROM orders" }"#,
    );
    context.db.insert_order("A1", &[("A", 2), ("B", 1)]).await;
    for command in ["SET stock:A 5", "HSET seats x 1", "SADD buyers A1", "SET cache:1 text"] {
        redis.execute(command).await;
    }

    let denied = program.run("order cancel A1 --dry-run").await;
    let user = url::Url::parse(&redis.url).unwrap().username().to_owned();
    redis.execute(&format!("ACL SETUSER {user} +hget +sismember")).await;
    let text = program.run("order cancel A1 --dry-run").await.stdout;
    let unreachable = program.with_env("REDIS_URL", "redis://127.0.0.1:0").run("order cancel A1 --dry-run").await;

    for expected_text in [
        "INCRBY stock:A 2: 5 -> 7",
        "INCRBY stock:B 1: NOT restored (the counter is missing)",
        "HINCRBY seats x 1: 1 -> 2",
        "SREM buyers A1: present -> absent",
        "DEL cache:1: present -> absent",
    ] {
        assert!(text.contains(expected_text), "{expected_text:?} is not in:\n{text}");
    }
    assert!(denied.stdout.contains("HINCRBY seats x 1: HGET failed"), "{denied:?}");
    assert!(unreachable.stdout.contains("INCRBY stock:A 2: Redis is unreachable"), "{unreachable:?}");
    assert_eq!(redis.query::<i64>(&["DBSIZE"]).await, 4);
    assert_eq!((redis.get_counter("stock:A").await, context.db.get_stock("A").await), (Some(5), (8, 2)));
}
