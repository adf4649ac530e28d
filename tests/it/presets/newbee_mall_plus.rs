//! newbee-ltd/newbee-mall-plus.

use super::{ZONE, assert_doctor_is_clean, assert_orders_are_released, create_shop, is_current_sql};
use crate::harness::*;

const PRESET: &str = include_str!("../../../config/newbee-mall-plus.toml");
const COUNTER_KEY: &str = "newbee-mall-plus:seckill_goods_stock:7";

/// The indexes named `added` are those of the guide.
const TABLES: &str = "
    CREATE TABLE tb_newbee_mall_order (order_id bigint AUTO_INCREMENT PRIMARY KEY, pay_status tinyint NOT NULL,
        order_status tinyint NOT NULL, create_time datetime NOT NULL DEFAULT CURRENT_TIMESTAMP,
        update_time datetime NOT NULL DEFAULT CURRENT_TIMESTAMP, KEY added (order_status));
    CREATE TABLE tb_newbee_mall_order_item (order_item_id bigint AUTO_INCREMENT PRIMARY KEY, order_id bigint NOT NULL,
        seckill_id bigint, goods_id bigint NOT NULL, goods_count int NOT NULL, KEY added (order_id));
    CREATE TABLE tb_newbee_mall_goods_info (goods_id bigint unsigned PRIMARY KEY, stock_num int NOT NULL,
        update_time datetime NOT NULL DEFAULT CURRENT_TIMESTAMP);
    CREATE TABLE tb_newbee_mall_seckill (seckill_id bigint PRIMARY KEY, seckill_num int NOT NULL);
    CREATE TABLE tb_newbee_mall_user_coupon_record (coupon_user_id bigint PRIMARY KEY, use_status tinyint,
        order_id bigint, update_time datetime, is_deleted tinyint DEFAULT 0, KEY added (order_id));
    INSERT INTO tb_newbee_mall_goods_info (goods_id, stock_num) VALUES (1, 10), (2, 10), (3, 10);
    INSERT INTO tb_newbee_mall_seckill VALUES (7, 20)";

#[tokio::test]
async fn due_orders_are_cancelled_with_their_stock_flash_sale_counters_and_coupons() {
    let (mut context, redis) = tokio::join!(create_shop(Engine::Mysql, PRESET, TABLES), Redis::start("redis"));
    context.program.with_config(ZONE).try_run("run").await.assert_failed(2, "redis.url");
    context.program = redis.configure_program(&context.program).with_config(ZONE);
    context.db.install_audit_trigger("tb_newbee_mall_order", "NEW.order_id", "NEW.order_status = -2").await;
    redis.execute(&format!("SET {COUNTER_KEY} 20")).await;
    // Orders 3 to 5 are from a flash sale. Orders 5 and 6 are paid, and 7 is not due.
    let orders = "
        SET @created = @due - INTERVAL 300 SECOND, @flash = @due - INTERVAL 30 SECOND;
        INSERT INTO tb_newbee_mall_order (order_id, order_status, pay_status, create_time) VALUES
            (1, 0, 0, @created), (2, 0, 0, @created), (3, 0, 0, @flash), (4, 0, 0, @flash), (5, 1, 1, @flash),
            (6, 1, 1, @created), (7, 0, 0, @flash);
        INSERT INTO tb_newbee_mall_order_item (order_id, seckill_id, goods_id, goods_count) VALUES
            (1, NULL, 1, 2), (1, NULL, 2, 1), (2, NULL, 1, 3), (3, 7, 3, 1), (4, 7, 3, 1), (5, 7, 3, 1),
            (6, NULL, 3, 1), (7, NULL, 3, 1);
        INSERT INTO tb_newbee_mall_user_coupon_record (coupon_user_id, use_status, order_id)
            VALUES (1, 1, 1), (2, 1, 6), (3, 1, 7)";

    let _worker = assert_orders_are_released(&context, orders, &[1, 2, 3, 4]).await;

    let updated = is_current_sql("update_time");
    let orders = format!("SELECT order_status, {updated} FROM tb_newbee_mall_order ORDER BY order_id");
    assert_eq!(context.db.query_lines(&orders).await, ["-2 1", "-2 1", "-2 1", "-2 1", "1 0", "1 0", "0 0"]);
    let stock = format!("SELECT stock_num, {updated} FROM tb_newbee_mall_goods_info ORDER BY goods_id");
    assert_eq!(context.db.query_lines(&stock).await, ["15 1", "11 1", "10 0"]);
    let coupons =
        format!("SELECT use_status, {updated} FROM tb_newbee_mall_user_coupon_record ORDER BY coupon_user_id");
    assert_eq!(context.db.query_lines(&coupons).await, ["0 1", "1 0", "1 0"]);
    assert_eq!(context.db.query_number("SELECT seckill_num FROM tb_newbee_mall_seckill").await, 22);
    redis.wait_for_counter(COUNTER_KEY, 22).await;
    assert_doctor_is_clean(&context, &[]).await;
}
