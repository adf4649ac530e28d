//! A release reads only its own lines, and `doctor` names each statement that scans a table.

use super::*;

on_engines!([postgres, mysql, mysql57, mariadb, sqlite]:
    release_reads_only_its_own_lines_of_a_union,
    branches_of_a_union_correspond_by_position,
    doctor_names_each_statement_that_scans,
);

/// `abs` overflows on the lines of every other order, so a release that reads one of them fails.
async fn release_reads_only_its_own_lines_of_a_union(engine: Engine) {
    let mapping = "restore.stock.lines = '''
        SELECT sale_no AS order_id, product, depot, amount AS quantity FROM sale_line WHERE abs(amount) > 0
        UNION ALL
        SELECT sale_no, 1, 1, abs(amount) * 3 FROM sale_line WHERE abs(amount) > 1'''";
    let context = Tables { amount_type: "bigint", ..DEFAULT_TABLES }.create(engine, mapping).await;
    let analyze = engine.select_by_dialect("ANALYZE sale_line", "ANALYZE TABLE sale_line", "ANALYZE sale_line");
    let other_lines = format!(
        "CREATE INDEX line_by_sale ON sale_line (sale_no);
         CREATE TABLE digit (n integer);
         INSERT INTO digit VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9);
         INSERT INTO sale_line SELECT 2 + a.n + 10 * b.n + 100 * c.n + 1000 * d.n, 1, 1, -9223372036854775807 - 1
             FROM digit a, digit b, digit c, digit d;
         {analyze}"
    );
    context.db.execute(&other_lines).await;
    insert_sale(&context, "1", "1", &[]).await;
    context.program.run("migrate").await;

    context.program.run("order cancel 1").await;

    assert_eq!(get_stock_amounts(&context).await, ["14", "10"]);
}

async fn branches_of_a_union_correspond_by_position(engine: Engine) {
    let mapping = r#"restore.stock.lines = """
        SELECT amount AS quantity, sale_no AS order_id, depot, product FROM sale_line -- 2 units to depot 2
        UNION ALL SELECT 10, no, 1, 1 FROM sale
        UNION ALL SELECT l.amount * 50 AS depot, s.no, l.depot, l.product FROM sale s, sale_line l WHERE l.sale_no = s.no
        UNION ALL SELECT -1, no, 2, 1 FROM sale
        UNION ALL SELECT 5, no, NULL, NULL FROM sale;""""#;
    let context = DEFAULT_TABLES.create(engine, mapping).await;
    context.db.execute("CREATE INDEX line_by_sale ON sale_line (sale_no)").await;
    insert_sale(&context, "1", "1", &[]).await;
    let program = context.program.with_config("sweep.enabled = false");
    program.run("migrate").await;

    assert_eq!(list_doctor_findings(&program, "indexes").await, [] as [serde_json::Value; 0]);
    program.run("order cancel 1").await;

    assert_eq!(get_stock_amounts(&context).await, ["18", "109"]);
}

async fn doctor_names_each_statement_that_scans(engine: Engine) {
    let mapping = r#"
        sweep.enabled = false
        orders.unpaid = "state = 101 AND NOT EXISTS (SELECT 1 FROM payment WHERE payment.sale_no = sale.no)"
        orders.also = [
            "INSERT INTO payment VALUES (:no, 0)",
            "UPDATE coupon SET used = 0 WHERE code = :coupon_code",
            "DELETE FROM coupon WHERE id = :no",
        ]
        restore.stock.lines = [
            "SELECT sale_no AS order_id, product, depot, amount AS quantity FROM sale_line",
            "SELECT sale_no + 0 AS order_id, 1 AS product, 1 AS depot, amount AS quantity FROM gift",
        ]
        [redis]
        url = "REDIS_URL"
        actions.cache = { command = "DEL", rows = "SELECT abs(sale_no) AS order_id, 'k' AS redis_key FROM gift" }"#;
    let redis = Redis::start("redis").await;
    let mapping = mapping.replace("REDIS_URL", &redis.url);
    let context = create_shop_with_columns(engine, "coupon_code integer", &mapping).await;
    let tables = "
        CREATE TABLE payment (sale_no bigint, amount integer);
        CREATE TABLE coupon (id bigint PRIMARY KEY, code integer, used integer);
        CREATE TABLE gift (sale_no bigint PRIMARY KEY, amount integer);
        CREATE INDEX line_by_sale ON sale_line (sale_no);
        INSERT INTO coupon VALUES (1, 1, 1), (2, 2, 1)";
    context.db.execute(tables).await;
    insert_sale(&context, "1", "1", &[]).await;
    let list_scans = async || {
        let findings = list_doctor_findings(&context.program, "indexes").await;
        let messages = findings.iter().map(|finding| finding["message"].as_str().unwrap());
        Vec::from_iter(messages.map(|message| message.split(" for each release").next().unwrap().to_owned()))
    };

    let expected = [
        "the lookup by orders.id scans all of payment",
        "restore.stock.lines[1] scans all of gift",
        "redis.actions.cache.rows scans all of gift",
        "orders.also[1] scans all of coupon",
    ];
    assert_eq!(list_scans().await, expected);

    let indexes = "CREATE INDEX payment_by_sale ON payment (sale_no); CREATE INDEX coupon_by_code ON coupon (code)";
    context.db.execute(indexes).await;
    assert_eq!(list_scans().await, expected[1..3]);
}
