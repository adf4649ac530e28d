//! crmeb/CRMEB.

use super::{SETTINGS_SCAN, assert_doctor_is_clean, assert_orders_are_released, collect_events, create_shop};
use crate::harness::*;

const CANCEL: &str = include_str!("../../../config/crmeb.toml");
const AUTO_CONFIRM: &str = include_str!("../../../config/crmeb-auto-confirm.toml");

/// Product 1 has SKUs 1 and 2, and product 2 has SKU 3. Every promotion has the id 1, and sells product 2.
/// Their SKUs thus share `product_id` and `suk` with SKU 1, and the flash sale's also shares `unique`.
const TABLES: &str = r#"
    ALTER DATABASE DEFAULT CHARACTER SET utf8;
    CREATE TABLE eb_store_order (id int unsigned PRIMARY KEY, pid int NOT NULL DEFAULT 0, uid int unsigned NOT NULL DEFAULT 1,
        paid tinyint unsigned NOT NULL DEFAULT 0, pay_type varchar(32) NOT NULL DEFAULT '', add_time int unsigned NOT NULL DEFAULT 0,
        status tinyint(1) NOT NULL DEFAULT 0, refund_status tinyint unsigned NOT NULL DEFAULT 0, refund_type tinyint(1) NOT NULL DEFAULT 0,
        coupon_id int unsigned NOT NULL DEFAULT 0, coupon_price decimal(12, 2) unsigned NOT NULL DEFAULT 0,
        use_integral decimal(12, 2) unsigned NOT NULL DEFAULT 0, back_integral decimal(12, 2) unsigned NOT NULL DEFAULT 0,
        mark varchar(512) NOT NULL DEFAULT 'note', is_del tinyint unsigned NOT NULL DEFAULT 0, is_cancel tinyint(1) NOT NULL DEFAULT 0,
        combination_id int unsigned NOT NULL DEFAULT 0, pink_id int unsigned NOT NULL DEFAULT 0, seckill_id int unsigned NOT NULL DEFAULT 0,
        bargain_id int unsigned NOT NULL DEFAULT 0, advance_id int NOT NULL DEFAULT 0, KEY (paid), KEY (status), KEY (is_del));
    CREATE TABLE eb_store_order_cart_info (id int AUTO_INCREMENT PRIMARY KEY, oid int NOT NULL, product_id int NOT NULL,
        cart_info text, KEY (oid), KEY (product_id));
    CREATE TABLE eb_store_order_status (oid int unsigned NOT NULL, change_type varchar(32) NOT NULL,
        change_message varchar(256) NOT NULL DEFAULT '', change_time int unsigned NOT NULL, KEY (oid), KEY (change_type));
    CREATE TABLE eb_store_product (id mediumint PRIMARY KEY, stock mediumint unsigned NOT NULL, sales mediumint unsigned NOT NULL);
    CREATE TABLE eb_store_product_attr_value (id int PRIMARY KEY, product_id int unsigned NOT NULL, type tinyint(1) NOT NULL,
        suk varchar(128) NOT NULL, `unique` char(8) NOT NULL, stock int unsigned NOT NULL DEFAULT 10,
        sales int unsigned NOT NULL DEFAULT 30, quota int NOT NULL DEFAULT 5, KEY (`unique`, suk), KEY (product_id, suk));
    CREATE TABLE eb_store_seckill (id int unsigned PRIMARY KEY, product_id int unsigned NOT NULL,
        stock int unsigned NOT NULL, sales int unsigned NOT NULL, quota int NOT NULL);
    CREATE TABLE eb_store_bargain LIKE eb_store_seckill;
    CREATE TABLE eb_store_combination LIKE eb_store_seckill;
    CREATE TABLE eb_store_advance LIKE eb_store_seckill;
    CREATE TABLE eb_store_coupon_user (id int PRIMARY KEY, status tinyint(1) NOT NULL, use_time int unsigned NOT NULL);
    CREATE TABLE eb_user (uid int unsigned PRIMARY KEY, integral int unsigned NOT NULL);
    CREATE TABLE eb_user_bill (id int unsigned AUTO_INCREMENT PRIMARY KEY, uid int unsigned NOT NULL, link_id varchar(32) NOT NULL,
        pm tinyint unsigned NOT NULL, title varchar(64) NOT NULL, category varchar(64) NOT NULL, type varchar(64) NOT NULL,
        number decimal(12, 2) unsigned NOT NULL, balance decimal(12, 2) unsigned NOT NULL, mark varchar(512) NOT NULL,
        add_time int unsigned NOT NULL, status tinyint(1) NOT NULL);
    CREATE TABLE eb_system_config (id int unsigned AUTO_INCREMENT PRIMARY KEY, menu_name varchar(255) NOT NULL,
        value varchar(5000) NOT NULL);
    INSERT INTO eb_system_config (menu_name, value) VALUES ('site_name', '"1 shop"'), ('order_activity_time', '"2"'),
        ('order_cancel_time', '"0.1"'), ('order_seckill_time', '1.5'), ('order_bargain_time', '""'), ('order_pink_time', '"3"'),
        ('system_delivery_time', '"7"');
    INSERT INTO eb_store_product VALUES (1, 20, 2), (2, 10, 30);
    INSERT INTO eb_store_product_attr_value (id, product_id, type, suk, `unique`) VALUES
        (1, 1, 0, '红', 'a1'), (2, 1, 0, '蓝', 'a2'), (3, 2, 0, '红', 'b1'),
        (4, 1, 1, '红', 'a1'), (5, 1, 2, '红', 'k1'), (6, 1, 3, '红', 'g1'), (7, 1, 6, '红', 'p1');
    INSERT INTO eb_store_seckill VALUES (1, 2, 10, 30, 5);
    INSERT INTO eb_store_bargain SELECT * FROM eb_store_seckill;
    INSERT INTO eb_store_combination SELECT * FROM eb_store_seckill;
    INSERT INTO eb_store_advance SELECT * FROM eb_store_seckill;
    INSERT INTO eb_store_coupon_user VALUES (1, 1, 99), (2, 1, 99);
    INSERT INTO eb_user VALUES (1, 50)"#;

/// SQL that inserts lines of an order id, a SKU's `unique` and a quantity. The quantity is JSON, so it may be a string.
fn insert_lines_sql(lines: &[(i64, &str, &str)]) -> String {
    let format_row = |(order_id, unique, quantity): &(i64, &str, &str)| {
        let product = format!(r#"{{"id": 1, "attrInfo": {{"unique": "{unique}"}}}}"#);
        format!(r#"({order_id}, 1, '{{"cart_num": {quantity}, "productInfo": {product}}}')"#)
    };
    let rows = Vec::from_iter(lines.iter().map(format_row)).join(", ");
    format!("INSERT INTO eb_store_order_cart_info (oid, product_id, cart_info) VALUES {rows}")
}

async fn list_new_log_entries(context: &TestContext) -> Vec<String> {
    let entries = "SELECT oid, change_type, change_message FROM eb_store_order_status
        WHERE change_time BETWEEN UNIX_TIMESTAMP() - 300 AND UNIX_TIMESTAMP() ORDER BY oid, change_type";
    context.db.query_lines(entries).await
}

async fn due_orders_are_cancelled_with_their_stock_coupons_points_and_log(engine: Engine) {
    let context = create_shop(engine, CANCEL, TABLES).await;
    context.db.install_audit_trigger("eb_store_order", "NEW.id", "NEW.is_cancel = 1").await;
    // Orders 1 and 2 are ordinary, and 3 to 6 are from each promotion. Order 7 is paid, 8 is to be paid offline,
    // 9 is deleted, 10 was cancelled by its buyer, and 11 is not due.
    let orders = "
        INSERT INTO eb_store_order (id, coupon_id, coupon_price, use_integral, add_time)
            VALUES (1, 1, 5, 100, @due_seconds - 360), (2, 0, 0, 100, @due_seconds - 360);
        INSERT INTO eb_store_order (id, seckill_id, bargain_id, combination_id, advance_id, add_time) VALUES
            (3, 1, 0, 0, 0, @due_seconds - 5400), (4, 0, 1, 0, 0, @due_seconds - 7200),
            (5, 0, 0, 1, 0, @due_seconds - 10800), (6, 0, 0, 0, 1, @due_seconds - 360);
        INSERT INTO eb_store_order (id, paid, pay_type, is_del, is_cancel, coupon_id, coupon_price, use_integral, add_time) VALUES
            (7, 1, 'weixin', 0, 0, 2, 5, 100, @due_seconds - 360), (8, 0, 'offline', 0, 0, 2, 5, 100, @due_seconds - 360),
            (9, 0, '', 1, 0, 2, 5, 100, @due_seconds - 360), (10, 0, '', 0, 1, 2, 5, 100, @due_seconds - 360),
            (11, 0, '', 0, 0, 2, 5, 100, @due_seconds)";
    let mut lines = vec![(1, "a1", "2"), (1, "a2", "1"), (2, "a1", "\"3\"")];
    lines.extend([(3, "a1", "1"), (4, "k1", "2"), (5, "g1", "4"), (6, "p1", "8")]);
    lines.extend((7..=11).map(|order_id| (order_id, "a2", "1")));

    assert_orders_are_released(&context, &format!("{orders}; {}", insert_lines_sql(&lines)), &[1, 2, 3, 4, 5, 6]).await;

    let orders = context.db.query_lines("SELECT is_cancel, back_integral, mark FROM eb_store_order ORDER BY id").await;
    assert_eq!(orders[..2], ["1 100.00 订单未支付已超过系统预设时间"; 2]);
    assert_eq!(orders[2..6], ["1 0.00 订单未支付已超过系统预设时间"; 4]);
    assert_eq!(orders[6..], ["0 0.00 note", "0 0.00 note", "0 0.00 note", "1 0.00 note", "0 0.00 note"]);
    let expected_skus = ["15 25 5", "11 29 5", "25 15 5", "11 29 6", "12 28 7", "14 26 9", "18 22 13"];
    for (query, expected) in [
        ("stock, sales, quota FROM eb_store_product_attr_value ORDER BY id", &expected_skus[..]),
        // Product 1 had fewer sales than the restored quantity.
        ("stock, sales FROM eb_store_product ORDER BY id", &["26 0", "25 15"]),
        ("stock, sales, quota FROM eb_store_seckill", &["11 29 6"]),
        ("stock, sales, quota FROM eb_store_bargain", &["12 28 7"]),
        ("stock, sales, quota FROM eb_store_combination", &["14 26 9"]),
        ("stock, sales, quota FROM eb_store_advance", &["18 22 13"]),
        ("status, use_time FROM eb_store_coupon_user ORDER BY id", &["0 0", "1 99"]),
        ("integral FROM eb_user", &["250"]),
        ("balance FROM eb_user_bill ORDER BY id", &["150.00", "250.00"]),
    ] {
        assert_eq!(context.db.query_lines(&format!("SELECT {query}")).await, expected, "{query}");
    }
    let ledger =
        "SELECT link_id, uid, pm, status, category, type, number, title, mark FROM eb_user_bill ORDER BY link_id";
    assert_eq!(
        context.db.query_lines(ledger).await,
        [1, 2].map(|id| format!(
            "{id} 1 1 1 integral pay_product_integral_back 100.00 商品退积分 订单退积分100积分到用户积分"
        ))
    );
    let log = list_new_log_entries(&context).await;
    assert_eq!(log[0], "1 coupon_back 商品退优惠券");
    assert_eq!(log[1..], [1, 2, 3, 4, 5, 6].map(|id| format!("{id} integral_back 商品退积分")));
    assert_doctor_is_clean(&context, &[SETTINGS_SCAN]).await;
}

async fn shipped_orders_are_confirmed_and_reported_to_the_required_webhook(engine: Engine) {
    let (context, endpoint) = tokio::join!(create_shop(engine, AUTO_CONFIRM, TABLES), Endpoint::start());
    context.program.try_run("run").await.assert_failed(2, "event.url");
    let context = context.with_config(&format!("event.url = '{}'", endpoint.url));
    context.db.install_audit_trigger("eb_store_order", "NEW.id", "NEW.status = 2").await;
    // The refund of order 2 was rejected, and that of 3 is pending. Order 4 was split, 5 is not shipped,
    // and 6 was shipped again later.
    let orders = "
        INSERT INTO eb_store_order (id, paid, status, refund_type, pid) VALUES
            (1, 1, 1, 0, 0), (2, 1, 1, 3, 4), (3, 1, 1, 1, 0), (4, 1, 1, 0, -1), (5, 1, 0, 0, 0), (6, 1, 1, 0, 0);
        SET @shipped = @due_seconds - 7 * 86400;
        INSERT INTO eb_store_order_status (oid, change_type, change_time) VALUES
            (1, 'delivery_goods', @shipped), (1, 'remark', @shipped + 3600), (2, 'delivery', @shipped),
            (3, 'delivery', @shipped), (4, 'delivery', @shipped), (5, 'pay_success', @shipped),
            (6, 'delivery', @shipped), (6, 'delivery_fictitious', @shipped + 3600)";

    let _worker = assert_orders_are_released(&context, orders, &[1, 2]).await;

    let statuses = context.db.query_lines("SELECT status FROM eb_store_order ORDER BY id").await;
    assert_eq!(statuses, ["2", "2", "1", "1", "0", "1"]);
    assert_eq!(list_new_log_entries(&context).await, [1, 2].map(|id| format!("{id} take_delivery 已收货[自动收货]")));
    assert_eq!(Vec::from_iter(collect_events(endpoint, 2).await.into_keys()), ["1", "2"]);
    assert_doctor_is_clean(&context, &["one transaction per order", SETTINGS_SCAN]).await;
}

on_engines!(
    [mysql, mysql57]:
    due_orders_are_cancelled_with_their_stock_coupons_points_and_log,
    shipped_orders_are_confirmed_and_reported_to_the_required_webhook,
);

#[tokio::test]
async fn order_without_a_positive_window_is_not_cancelled() {
    let context = create_shop(Engine::Mysql, CANCEL, TABLES).await;
    let orders = r#"
        UPDATE eb_system_config SET value = '"0"' WHERE menu_name IN ('order_cancel_time', 'order_activity_time');
        SET @created = UNIX_TIMESTAMP() - 86400;
        INSERT INTO eb_store_order (id, seckill_id, bargain_id, add_time)
            VALUES (1, 0, 0, @created), (2, 0, 1, @created), (3, 1, 0, @created)"#;
    context.db.execute(orders).await;
    context.program.run("migrate").await;

    context.program.run("sweep --all").await;

    assert_eq!(context.db.query_lines("SELECT is_cancel FROM eb_store_order ORDER BY id").await, ["0", "0", "1"]);
}
