//! Drains a full release queue with the mall preset: MySQL, classic queues and Java-serialized bodies.

use crate::bench_database::{analyze_and_flush, bulk_load, drop_database, wait_until_zero};
use crate::harness::{Database, Engine, Message};
use crate::options::scale_count;
use crate::process::Process;
use crate::queues::Queues;
use crate::report::{Measurement, Report, format_number};
use crate::resource_usage::CpuUsage;
use crate::workload::{number_series_sql, pseudo_random_sql};

const SKU_COUNT: usize = 10_000;
const MEMBER_COUNT: usize = 5000;
const TABLES: &str = "oms_order, oms_order_item, pms_sku_stock, sms_coupon_history, ums_member";
const RECOMMENDED_INDEXES: &str = "CREATE INDEX by_status ON oms_order (status, delete_status);
                               CREATE INDEX by_order ON oms_order_item (order_id)";

pub async fn measure_full_queue(report: &mut Report) {
    for (order_count, indexed) in [(700, false), (10_000, false), (700, true), (30_000, true)] {
        let (db, order_count) = (Database::create(Engine::Mysql).await, scale_count(order_count));
        bulk_load(&db, &create_tables_sql(order_count)).await;
        if indexed {
            bulk_load(&db, RECOMMENDED_INDEXES).await;
        }
        analyze_and_flush(&db, TABLES).await;
        let queues = Queues::create(&db.url, include_str!("../../../config/mall.toml")).await;
        let messages = (1..=order_count).map(|id| Message::with_body(serialize_java_long(id as i64)));
        queues.publish_dead_letters(messages, "mall.order.cancel.ttl", "mall.order.cancel").await;

        let (mut worker, subscribed_at) =
            Process::start_worker(&queues.program.with_config("database.time_zone = 'UTC'")).await;
        let before = CpuUsage::read(Some(worker.pid()));
        let last_unpaid_sql = format!("SELECT count(*) FROM oms_order WHERE id = {order_count} AND status = 0");
        let restocked_at =
            wait_until_zero(&db, &mut worker, &[&last_unpaid_sql, "SELECT sum(lock_stock) FROM pms_sku_stock"]).await;
        println!("  {}", CpuUsage::read(Some(worker.pid())).since(&before));
        worker.stop().await;
        verify_tables(&db, order_count).await;
        let (with, count) = (if indexed { "with" } else { "without" }, format_number(order_count as f64));
        let label =
            format!("Full release queue, the mall preset {with} the recommended indexes: {count} orders of 3 lines");
        report.add_measurement(&label, Measurement::from_rate(order_count as f64 / (restocked_at - subscribed_at)));
        drop_database(db).await;
    }
}

/// SQL that creates and fills the tables. Every tenth order used a coupon, and every fifth spent 100 points.
fn create_tables_sql(order_count: usize) -> String {
    let series = |count| number_series_sql(Engine::Mysql, count);
    let (order_series, line_series, sku) = (series(order_count), series(3 * order_count), pseudo_random_sql(SKU_COUNT));
    let (sku_series, member_series) = (series(SKU_COUNT), series(MEMBER_COUNT));
    format!(
        "CREATE TABLE oms_order (id bigint PRIMARY KEY, order_sn varchar(64), member_id bigint NOT NULL,
             member_username varchar(64), coupon_id bigint, use_integration int, status int,
             delete_status int NOT NULL, create_time datetime, modify_time datetime);
         CREATE TABLE oms_order_item (id bigint PRIMARY KEY, order_id bigint, product_sku_id bigint, product_quantity int);
         CREATE TABLE pms_sku_stock (id bigint PRIMARY KEY, stock int, lock_stock int);
         CREATE TABLE sms_coupon_history (id bigint PRIMARY KEY, coupon_id bigint, member_id bigint, use_status int,
             use_time datetime, INDEX (member_id), INDEX (coupon_id));
         CREATE TABLE ums_member (id bigint PRIMARY KEY, integration int);

         INSERT INTO oms_order SELECT n, concat('2027', n), 1 + n % {MEMBER_COUNT}, concat('member', n % {MEMBER_COUNT}),
             IF(n % 10 = 0, 1 + n % 7, NULL), IF(n % 5 = 0, 100, NULL), 0, 0, UTC_TIMESTAMP() - INTERVAL 1 DAY, NULL
             FROM {order_series};
         INSERT INTO oms_order_item SELECT n, (n + 2) DIV 3, 1 + {sku}, 1 + n % 3 FROM {line_series};
         INSERT INTO pms_sku_stock SELECT n, 1000, coalesce(reserved, 0) FROM {sku_series} LEFT JOIN
             (SELECT product_sku_id, sum(product_quantity) AS reserved FROM oms_order_item GROUP BY 1) AS sums
             ON product_sku_id = n;
         INSERT INTO sms_coupon_history SELECT id, coupon_id, member_id, 1, create_time FROM oms_order
             WHERE coupon_id IS NOT NULL;
         INSERT INTO ums_member SELECT n, 0 FROM {member_series}"
    )
}

async fn verify_tables(db: &Database, order_count: usize) {
    assert_eq!(db.count_rows("oms_order WHERE status <> 4").await, 0);
    assert_eq!(db.count_rows("pms_sku_stock WHERE stock <> 1000 OR lock_stock <> 0").await, 0);
    assert_eq!(db.count_rows("sms_coupon_history WHERE use_status <> 0").await, 0);
    assert_eq!(db.query_number("SELECT sum(integration) FROM ums_member").await, order_count as i64 / 5 * 100);
}

/// A serialized `java.lang.Long` ends with its value.
fn serialize_java_long(value: i64) -> Vec<u8> {
    let sample = include_bytes!("../../../tests/samples/long-738529527931269425.ser");
    [&sample[..sample.len() - 8], &value.to_be_bytes()].concat()
}
