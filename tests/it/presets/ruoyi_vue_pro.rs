//! YunaiV/ruoyi-vue-pro's mall module.

use super::{ZONE, assert_doctor_is_clean, assert_orders_are_released, collect_events, create_shop, is_current_sql};
use crate::harness::*;

const CANCEL: &str = include_str!("../../../config/ruoyi-vue-pro.toml");
const AUTO_CONFIRM: &str = include_str!("../../../config/ruoyi-vue-pro-auto-confirm.toml");

const COMMON_COLUMNS: &str = "create_time datetime NOT NULL DEFAULT CURRENT_TIMESTAMP,
    update_time datetime NOT NULL DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP,
    deleted bit(1) NOT NULL DEFAULT b'0', tenant_id bigint NOT NULL DEFAULT 0";
const ACTIVITY_SKU_COLUMNS: &str =
    "activity_id bigint NOT NULL, sku_id bigint NOT NULL, stock int NOT NULL, KEY added (activity_id)";

/// Each table's name, and its columns besides `id` and `COMMON_COLUMNS`. The indexes are those of the guide.
const TABLES: &[(&str, &str)] = &[
    (
        "trade_order",
        "type int NOT NULL DEFAULT 0, user_id bigint NOT NULL DEFAULT 1, status int NOT NULL, cancel_type int,
         cancel_time datetime, pay_order_id bigint, pay_status bit(1) NOT NULL DEFAULT b'0', pay_channel_code varchar(16),
         delivery_time datetime, receive_time datetime, coupon_id bigint, use_point int NOT NULL DEFAULT 0,
         seckill_activity_id bigint, bargain_activity_id bigint, point_activity_id bigint, KEY added (status)",
    ),
    ("trade_order_item", "order_id bigint NOT NULL, sku_id bigint NOT NULL, count int NOT NULL, KEY added (order_id)"),
    (
        "trade_order_log",
        "user_id bigint NOT NULL, user_type tinyint NOT NULL, order_id bigint NOT NULL, before_status tinyint,
         after_status tinyint, operate_type int NOT NULL, content varchar(2000) NOT NULL",
    ),
    ("pay_order", "status tinyint NOT NULL, expire_time datetime NOT NULL"),
    ("product_sku", "spu_id bigint NOT NULL, stock int, sales_count int"),
    ("product_spu", "stock int NOT NULL, sales_count int"),
    ("promotion_coupon", "status tinyint NOT NULL, valid_end_time datetime NOT NULL"),
    ("promotion_seckill_activity", "stock int"),
    ("promotion_seckill_product", ACTIVITY_SKU_COLUMNS),
    ("promotion_bargain_activity", "stock int NOT NULL"),
    ("promotion_point_activity", "stock int"),
    ("promotion_point_product", ACTIVITY_SKU_COLUMNS),
    ("member_user", "point int NOT NULL"),
    (
        "member_point_record",
        "user_id bigint NOT NULL, biz_id varchar(255) NOT NULL, biz_type tinyint NOT NULL, title varchar(255) NOT NULL,
         description varchar(5000), point int NOT NULL, total_point int NOT NULL",
    ),
];

async fn create_ruoyi(preset: &str, released_status: i64) -> TestContext {
    let create_table = |(name, columns): &(&str, &str)| {
        format!(
            "CREATE TABLE {name} (id bigint AUTO_INCREMENT PRIMARY KEY, {COMMON_COLUMNS}, {columns}) COLLATE utf8mb4_unicode_ci"
        )
    };
    let tables = Vec::from_iter(TABLES.iter().map(create_table)).join(";");
    let context = create_shop(Engine::Mysql, preset, &tables).await.with_config(ZONE);
    context.db.install_audit_trigger("trade_order", "NEW.id", &format!("NEW.status = {released_status}")).await;
    context
}

/// Returns `columns` of each row, and whether its `update_time` is current.
async fn list_rows(context: &TestContext, table: &str, columns: &str) -> Vec<String> {
    let updated = is_current_sql("update_time");
    context.db.query_lines(&format!("SELECT {columns}, {updated} FROM {table} ORDER BY id")).await
}

async fn list_log_entries(context: &TestContext) -> Vec<String> {
    let columns = "order_id, user_id, user_type, before_status, after_status, operate_type, content, tenant_id";
    let mut entries =
        list_rows(context, "trade_order_log", &format!("{columns}, {}", is_current_sql("create_time"))).await;
    entries.sort();
    entries
}

#[tokio::test]
async fn due_orders_are_cancelled_with_their_stock_coupons_points_and_log() {
    let context = create_ruoyi(CANCEL, 40).await;
    // Orders 1 and 2 are ordinary, 3 is from a flash sale, 4 is a bargain without a pay order, and 5 is from the
    // points shop. Order 6 is paid, only the pay order of 7 has succeeded, 8 is not due, and 9 is deleted.
    let orders = "
        SET @created = @due - INTERVAL 3 HOUR;
        INSERT INTO pay_order (id, status, expire_time) VALUES (11, 0, @due), (12, 30, @due), (13, 0, @due),
            (15, 0, @due), (16, 10, @due), (17, 10, @due), (18, 0, @due + INTERVAL 1 HOUR), (19, 0, @due);
        INSERT INTO trade_order (id, type, status, pay_status, pay_order_id, coupon_id, use_point, deleted, create_time)
        VALUES (1, 0, 0, 0, 11, 1, 100, 0, @created), (2, 0, 0, 0, 12, 2, 100, 0, @created),
            (3, 1, 0, 0, 13, NULL, 0, 0, @created), (4, 2, 0, 0, NULL, NULL, 0, 0, @due - INTERVAL 2 HOUR),
            (5, 4, 0, 0, 15, NULL, 100, 0, @created), (6, 0, 10, 1, 16, 3, 100, 0, @created),
            (7, 0, 0, 0, 17, NULL, 100, 0, @created), (8, 0, 0, 0, 18, NULL, 100, 0, @created),
            (9, 0, 0, 0, 19, NULL, 100, 1, @created);
        UPDATE trade_order SET tenant_id = 9, seckill_activity_id = IF(type = 1, 1, NULL),
            bargain_activity_id = IF(type = 2, 1, NULL), point_activity_id = IF(type = 4, 1, NULL);
        INSERT INTO trade_order_item (order_id, sku_id, count) VALUES
            (1, 1, 2), (1, 2, 1), (2, 1, 3), (2, 4, 9), (3, 3, 1), (4, 3, 2), (5, 3, 4), (6, 5, 1), (7, 5, 1), (8, 5, 1), (9, 5, 1);
        INSERT INTO product_sku (id, spu_id, stock, sales_count, deleted) VALUES
            (1, 1, 10, 20, 0), (2, 1, 10, 20, 0), (3, 2, 10, 20, 0), (4, 2, 10, 20, 1), (5, 3, 10, 20, 0);
        INSERT INTO product_spu (id, stock, sales_count) VALUES (1, 20, 40), (2, 10, 40), (3, 10, 20);
        INSERT INTO promotion_coupon (id, status, valid_end_time) VALUES
            (1, 2, @due + INTERVAL 1 HOUR), (2, 2, @due - INTERVAL 1 HOUR), (3, 2, @due + INTERVAL 1 HOUR);
        INSERT INTO promotion_seckill_activity (id, stock) VALUES (1, 10);
        INSERT INTO promotion_bargain_activity (id, stock) VALUES (1, 10);
        INSERT INTO promotion_point_activity (id, stock) VALUES (1, 10);
        INSERT INTO promotion_seckill_product (activity_id, sku_id, stock, deleted) VALUES (1, 3, 5, 1), (1, 3, 5, 0), (1, 1, 5, 0);
        INSERT INTO promotion_point_product (activity_id, sku_id, stock, deleted) VALUES (1, 3, 5, 1), (1, 3, 5, 0), (2, 3, 5, 0);
        INSERT INTO member_user (id, point) VALUES (1, 50)";

    assert_orders_are_released(&context, orders, &[1, 2, 3, 4, 5]).await;

    let columns = format!("status, coalesce(cancel_type, 0), {}", is_current_sql("cancel_time"));
    let orders = list_rows(&context, "trade_order", &columns).await;
    assert_eq!(orders[..5], ["40 10 1 1"; 5]);
    assert_eq!(orders[5..], ["10 0 0 0", "0 0 0 0", "0 0 0 0", "0 0 0 0"]);
    for (table, columns, expected) in [
        ("product_sku", "stock, sales_count", &["15 15 1", "11 19 1", "17 13 1", "10 20 0", "10 20 0"][..]),
        ("product_spu", "stock, sales_count", &["26 34 1", "17 33 1", "10 20 0"]),
        ("promotion_seckill_activity", "stock", &["11 1"]),
        ("promotion_seckill_product", "stock", &["5 0", "6 1", "5 0"]),
        ("promotion_bargain_activity", "stock", &["12 1"]),
        ("promotion_point_activity", "stock", &["14 1"]),
        ("promotion_point_product", "stock", &["5 0", "9 1", "5 0"]),
        ("promotion_coupon", "status", &["1 1", "3 1", "2 0"]),
        ("member_user", "point", &["350 1"]),
        ("member_point_record", "total_point", &["150 1", "250 1", "350 1"]),
    ] {
        assert_eq!(list_rows(&context, table, columns).await, expected, "{table}");
    }
    let ledger = "SELECT biz_id, user_id, biz_type, point, tenant_id, title, description FROM member_point_record ORDER BY biz_id";
    assert_eq!(
        context.db.query_lines(ledger).await,
        [1, 2, 5].map(|id| format!("{id} 1 12 100 9 订单积分抵扣（整单取消） 订单取消，退还 100 积分"))
    );
    let expected_log = [1, 2, 3, 4, 5].map(|id| format!("{id} 0 0 0 40 41 到期未支付，系统自动取消订单 9 1 1"));
    assert_eq!(list_log_entries(&context).await, expected_log);
    assert_doctor_is_clean(&context, &[]).await;

    // The shop treats a payment of a cancelled order as a duplicate, and leaves the order's row unchanged.
    context.program.run("audit").await;
    context.db.execute("UPDATE pay_order SET status = 10 WHERE id = 11").await;
    let audit = context.program.try_run("audit").await;
    assert!(audit.code == Some(1) && audit.stdout.contains("paid"), "{audit:#?}");
}

#[tokio::test]
async fn shipped_orders_are_confirmed_and_reported_to_the_webhook() {
    let endpoint = Endpoint::start().await;
    let context = create_ruoyi(AUTO_CONFIRM, 30).await.with_config(&format!("event.url = '{}'", endpoint.url));
    // Order 3 is not shipped, 4 was refunded, and 5 is not due.
    let orders = "
        SET @shipped = @due - INTERVAL 14 DAY;
        INSERT INTO trade_order (id, status, pay_channel_code, tenant_id, delivery_time) VALUES
            (1, 20, 'wx_lite', 9, @shipped), (2, 20, 'wx_lite', 9, @shipped), (3, 10, 'wallet', 9, NULL),
            (4, 40, 'wallet', 9, @shipped), (5, 20, 'wallet', 9, @shipped + INTERVAL 1 HOUR)";

    let _worker = assert_orders_are_released(&context, orders, &[1, 2]).await;

    let columns = format!("status, {}", is_current_sql("receive_time"));
    assert_eq!(list_rows(&context, "trade_order", &columns).await, ["30 1 1", "30 1 1", "10 0 0", "40 0 0", "20 0 0"]);
    let expected_log = [1, 2].map(|id| format!("{id} 0 0 20 30 31 到期未收货，系统自动确认收货 9 1 1"));
    assert_eq!(list_log_entries(&context).await, expected_log);
    let event = &collect_events(endpoint, 2).await["1"];
    assert!(event["tenantId"] == 9 && event["payChannelCode"] == "wx_lite", "{event}");
    assert_doctor_is_clean(&context, &[]).await;
}
