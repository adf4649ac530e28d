//! linlinjava/litemall.

use super::{
    NOW, SETTINGS_SCAN, ZONE, assert_doctor_is_clean, assert_orders_are_released, create_shop, is_current_sql,
};
use crate::harness::*;

const CANCEL: &str = include_str!("../../../config/litemall.toml");
const AUTO_CONFIRM: &str = include_str!("../../../config/litemall-auto-confirm.toml");

/// The indexes named `added` are those of the guide.
const TABLES: &str = "
    CREATE TABLE litemall_order (id int AUTO_INCREMENT PRIMARY KEY, order_status smallint NOT NULL,
        coupon_price decimal(10, 2) NOT NULL DEFAULT 0, ship_time datetime, confirm_time datetime, end_time datetime,
        add_time datetime, update_time datetime, deleted tinyint(1) DEFAULT 0, KEY added (order_status));
    CREATE TABLE litemall_order_goods (id int AUTO_INCREMENT PRIMARY KEY, order_id int NOT NULL, product_id int NOT NULL,
        number smallint NOT NULL, deleted tinyint(1) DEFAULT 0, KEY (order_id));
    CREATE TABLE litemall_goods_product (id int PRIMARY KEY, number int NOT NULL, update_time datetime);
    CREATE TABLE litemall_coupon_user (id int PRIMARY KEY, status smallint, order_id int, update_time datetime,
        deleted tinyint(1) DEFAULT 0, KEY added (order_id));
    CREATE TABLE litemall_system (id int AUTO_INCREMENT PRIMARY KEY, key_name varchar(255) NOT NULL,
        key_value varchar(255) NOT NULL, deleted tinyint(1) DEFAULT 0) CHARSET = utf8mb4;
    INSERT INTO litemall_goods_product (id, number) VALUES (1, 10), (2, 10), (3, 10)";

async fn create_litemall(engine: Engine, preset: &str, released_status: i64, settings: &str) -> TestContext {
    let context = create_shop(engine, preset, TABLES).await.with_config(ZONE);
    context.db.execute(&format!("INSERT INTO litemall_system (key_name, key_value, deleted) VALUES {settings}")).await;
    let is_released = format!("NEW.order_status = {released_status}");
    context.db.install_audit_trigger("litemall_order", "NEW.id", &is_released).await;
    context
}

async fn due_orders_are_cancelled_with_their_stock_and_coupons(engine: Engine) {
    let settings = "('litemall_order_unpaid', '45', 0), ('litemall_order_unpaid', '90', 1)";
    let context = create_litemall(engine, CANCEL, 103, settings).await;
    // Order 3 is paid, 4 was cancelled by its buyer, 5 is deleted, and 6 is not due.
    let orders = "
        SET @created = @due - INTERVAL 45 MINUTE;
        INSERT INTO litemall_order (id, order_status, coupon_price, deleted, add_time, update_time) VALUES
            (1, 101, 5, 0, @created, @created), (2, 101, 0, 0, @created, NULL), (3, 201, 5, 0, @created, @created),
            (4, 102, 0, 0, @created, @created), (5, 101, 0, 1, @created, @created),
            (6, 101, 5, 0, @due - INTERVAL 35 MINUTE, @created);
        INSERT INTO litemall_order_goods (order_id, product_id, number, deleted) VALUES
            (1, 1, 2, 0), (1, 2, 1, 0), (2, 1, 3, 0), (2, 3, 9, 1), (3, 3, 1, 0), (4, 3, 1, 0), (5, 3, 1, 0), (6, 3, 1, 0);
        INSERT INTO litemall_coupon_user (id, status, order_id) VALUES (1, 1, 1), (2, 1, 3), (3, 1, 6)";

    assert_orders_are_released(&context, orders, &[1, 2]).await;

    let (ended, updated) = (is_current_sql("end_time"), is_current_sql("update_time"));
    assert_eq!(
        context
            .db
            .query_lines(&format!("SELECT order_status, {ended}, {updated} FROM litemall_order ORDER BY id"))
            .await,
        ["103 1 1", "103 1 1", "201 0 0", "102 0 0", "101 0 0", "101 0 0"]
    );
    let stock = format!("SELECT number, {updated} FROM litemall_goods_product ORDER BY id");
    assert_eq!(context.db.query_lines(&stock).await, ["15 1", "11 1", "10 0"]);
    let coupons = format!("SELECT status, {updated} FROM litemall_coupon_user ORDER BY id");
    assert_eq!(context.db.query_lines(&coupons).await, ["0 1", "1 0", "1 0"]);
    assert_doctor_is_clean(&context, &[SETTINGS_SCAN]).await;
}

async fn shipped_orders_are_confirmed(engine: Engine) {
    let context = create_litemall(engine, AUTO_CONFIRM, 402, "('litemall_order_unconfirm', '10', 0)").await;
    // Order 3 was confirmed by its buyer, 4 is not shipped, and 5 is not due.
    let orders = "
        SET @created = @due - INTERVAL 20 DAY, @shipped = @due - INTERVAL 10 DAY;
        INSERT INTO litemall_order (id, order_status, add_time, ship_time) VALUES
            (1, 301, @created, @shipped), (2, 301, @created, @shipped), (3, 401, @created, @shipped),
            (4, 201, @created, NULL), (5, 301, @created, @due - INTERVAL 8 DAY)";

    assert_orders_are_released(&context, orders, &[1, 2]).await;

    let (confirmed, updated) = (is_current_sql("confirm_time"), is_current_sql("update_time"));
    let orders = format!("SELECT order_status, {confirmed}, {updated} FROM litemall_order ORDER BY id");
    assert_eq!(context.db.query_lines(&orders).await, ["402 1 1", "402 1 1", "401 0 0", "201 0 0", "301 0 0"]);
    assert_doctor_is_clean(&context, &[SETTINGS_SCAN]).await;
}

on_engines!([mysql, mysql57]: due_orders_are_cancelled_with_their_stock_and_coupons, shipped_orders_are_confirmed);

#[tokio::test]
async fn missing_setting_means_30_minutes_and_an_invalid_one_releases_nothing() {
    for (setting, expected_statuses) in [
        ("('another_setting', '1', 0)", ["103", "101"]),
        ("('litemall_order_unpaid', '0', 0)", ["101", "101"]),
        ("('litemall_order_unpaid', '1h', 0)", ["101", "101"]),
    ] {
        let context = create_litemall(Engine::Mysql, CANCEL, 103, setting).await;
        let orders = format!(
            "INSERT INTO litemall_order (id, order_status, add_time)
             VALUES (1, 101, {NOW} - INTERVAL 31 MINUTE), (2, 101, {NOW} - INTERVAL 25 MINUTE)"
        );
        context.db.execute(&orders).await;
        context.program.run("migrate").await;

        context.program.try_run("sweep --all").await;

        let statuses = context.db.query_lines("SELECT order_status FROM litemall_order ORDER BY id").await;
        assert_eq!(statuses, expected_statuses, "{setting}");
    }
}

#[tokio::test]
async fn optimistic_lock_changes_even_if_it_is_not_older_than_the_release() {
    let context = create_litemall(Engine::Mysql, CANCEL, 103, "('litemall_order_unpaid', '30', 0)").await;
    let order = format!(
        "INSERT INTO litemall_order (id, order_status, add_time, update_time) VALUES (1, 101, {NOW}, '2100-01-01')"
    );
    context.db.execute(&order).await;
    context.program.run("migrate").await;

    context.program.run("order cancel 1").await;

    assert_eq!(context.db.count_rows("litemall_order WHERE update_time = '2100-01-01 00:00:01'").await, 1);
}
