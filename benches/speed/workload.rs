//! The orders of a run, and the set-based SQL that loads and checks them.

use crate::harness::{Engine, HOUR};
use crate::options::scale_count;

/// The stock of each SKU before any order.
const INITIAL_STOCK: u64 = 1_000_000_000;
/// Offsets for the numbers in order ids and SKUs, so that they have a fixed width and sort numerically.
const ID_OFFSET: usize = 100_000_000;
const SKU_OFFSET: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub order_count: usize,
    pub lines_per_order: usize,
    pub sku_count: usize,
    /// Order `n` is unpaid if `n` is a multiple of this. The last order is always unpaid.
    pub unpaid_every: usize,
    /// Whether the orders have deadlines in the database. If so, all are in the past.
    pub has_deadlines: bool,
}

/// The id of order `n`, counted from 1. The prefix is B; historical orders use A, and checkout orders use C.
pub fn format_order_id(n: usize) -> String {
    format!("B{}", ID_OFFSET + n)
}

pub fn format_sku(n: usize) -> String {
    format!("SKU-{}", SKU_OFFSET + n)
}

/// A derived table whose column `n` runs from 1 to `count`.
pub fn number_series_sql(engine: Engine, count: usize) -> String {
    match engine {
        Engine::Postgres => format!("(SELECT generate_series(1, {count}::bigint) AS n) AS numbers"),
        Engine::Mysql57 => {
            let digits = (0..10).map(|digit| format!("SELECT {digit} AS d")).collect::<Vec<_>>().join(" UNION ALL ");
            let series = (0..count.ilog10()).fold(digits.clone(), |series, _| {
                format!("SELECT high.d * 10 + low.d AS d FROM ({series}) AS high, ({digits}) AS low")
            });
            format!("(SELECT d + 1 AS n FROM ({series}) AS s WHERE d < {count} ORDER BY d LIMIT {count}) AS numbers")
        }
        _ => format!(
            "(WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s) AS numbers"
        ),
    }
}

/// An SQL expression for a deterministic pseudo-random number below `range`: a square of `n`, modulo a prime.
pub fn pseudo_random_sql(range: usize) -> String {
    format!("n * 48271 % 2147483647 * n % 2147483647 % {range}")
}

impl Workload {
    /// Orders of 3 lines over 10,000 SKUs.
    pub fn spread(order_count: usize) -> Self {
        Self {
            order_count: scale_count(order_count),
            lines_per_order: 3,
            sku_count: 10_000,
            unpaid_every: 1,
            has_deadlines: false,
        }
    }

    /// Orders of one line, all for one SKU.
    pub fn hot(order_count: usize) -> Self {
        Self { lines_per_order: 1, sku_count: 1, ..Self::spread(order_count) }
    }

    pub fn insert_orders_sql(&self, engine: Engine) -> String {
        let Self { order_count, unpaid_every, has_deadlines, .. } = *self;
        let (created, numbers) = (engine.now_plus_sql(-2 * HOUR), number_series_sql(engine, order_count));
        let deadline = if has_deadlines { engine.now_plus_sql(-HOUR) } else { "NULL".into() };
        format!(
            "INSERT INTO orders (id, status, created_at, expires_at)
             SELECT concat('B', {ID_OFFSET} + n), CASE WHEN n % {unpaid_every} = 0 THEN 'pending' ELSE 'paid' END,
                 {created}, {deadline} FROM {numbers}"
        )
    }

    pub fn insert_lines_sql(&self, engine: Engine) -> String {
        let (lines_per_order, division_operator) = (self.lines_per_order, engine.select_by_dialect("/", "DIV", "/"));
        let (sku, numbers) =
            (pseudo_random_sql(self.sku_count), number_series_sql(engine, self.order_count * lines_per_order));
        format!(
            "INSERT INTO order_items (order_id, sku, quantity)
             SELECT concat('B', {ID_OFFSET} + 1 + (n - 1) {division_operator} {lines_per_order}),
                 concat('SKU-', {SKU_OFFSET} + {sku}), 1 + n % 3 FROM {numbers}"
        )
    }

    /// SQL that computes the stock counters for the loaded orders into `initial_stock`, which each run copies.
    pub fn create_initial_stock_sql(&self, engine: Engine) -> String {
        let (numbers, sku) =
            (number_series_sql(engine, self.sku_count), format!("concat('SKU-', {SKU_OFFSET} + n - 1)"));
        format!(
            "INSERT INTO inventory (sku) SELECT {sku} FROM {numbers};
             CREATE TABLE initial_stock AS {}",
            expected_stock_sql()
        )
    }

    /// PostgreSQL statements that add historical paid orders of one line each. They rebuild the indexes after the
    /// insert, which is much faster.
    pub fn insert_history_sql(&self, order_count: usize) -> [String; 2] {
        let (sku, numbers) = (pseudo_random_sql(self.sku_count), number_series_sql(Engine::Postgres, order_count));
        let id = format!("'A' || {ID_OFFSET} + n");
        [
            format!(
                "ALTER TABLE orders DROP CONSTRAINT orders_pkey;
                 INSERT INTO orders (id, status, created_at) SELECT {id}, 'paid', '2020-01-01' FROM {numbers};
                 ALTER TABLE orders ADD PRIMARY KEY (id)"
            ),
            format!(
                "DROP INDEX order_items_order;
                 INSERT INTO order_items SELECT {id}, 'SKU-' || {SKU_OFFSET} + {sku}, 1 FROM {numbers};
                 CREATE INDEX order_items_order ON order_items (order_id)"
            ),
        ]
    }
}

/// A query for each SKU's expected counters, given the order statuses. Historical orders are excluded.
fn expected_stock_sql() -> String {
    let sum = |condition: &str| format!("sum(CASE WHEN {condition} THEN quantity ELSE 0 END)");
    let (deducted, pending) = (sum("status <> 'cancelled'"), sum("status = 'pending'"));
    format!(
        "SELECT inventory.sku, {INITIAL_STOCK} - coalesce(deducted, 0) AS available, coalesce(pending, 0) AS reserved
         FROM inventory LEFT JOIN (
             SELECT sku, {deducted} AS deducted, {pending} AS pending FROM order_items JOIN orders ON id = order_id
             WHERE id > 'B' AND order_id > 'B' GROUP BY sku
         ) AS sums ON sums.sku = inventory.sku"
    )
}

/// A FROM clause that selects the SKUs whose counters differ from the expected values.
pub fn stock_mismatches_sql() -> String {
    format!(
        "inventory AS actual JOIN ({}) AS expected ON expected.sku = actual.sku
         WHERE actual.available <> expected.available OR actual.reserved <> expected.reserved",
        expected_stock_sql()
    )
}
