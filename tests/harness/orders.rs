//! The built-in tables, written with plain SQL as another service would write them.

use super::Database;

impl Database {
    /// SQL that inserts the orders `ids`, each with `lines` and no deadline, and reserves their stock.
    pub fn insert_orders_sql(ids: &[impl AsRef<str>], lines: &[(&str, i64)]) -> String {
        let join_rows = |row: &dyn Fn(&str) -> String| {
            let rows: Vec<_> = ids.iter().map(|id| row(id.as_ref())).collect();
            rows.join(", ")
        };
        let orders = join_rows(&|id| format!("('{id}')"));
        let mut sql = format!("INSERT INTO orders (id) VALUES {orders}");
        for (sku, quantity) in lines {
            let items = join_rows(&|id| format!("('{id}', '{sku}', {quantity})"));
            let total = quantity * ids.len() as i64;
            sql += &format!(
                "; INSERT INTO order_items (order_id, sku, quantity) VALUES {items};
                 UPDATE inventory SET available = available - {total}, reserved = reserved + {total}
                 WHERE sku = '{sku}'"
            );
        }
        sql
    }

    /// SQL that marks a single-line order as paid and consumes its reservation.
    pub fn pay_order_sql(id: &str, (sku, quantity): (&str, i64)) -> String {
        format!(
            "UPDATE orders SET status = 'paid' WHERE id = '{id}';
             UPDATE inventory SET reserved = reserved - {quantity} WHERE sku = '{sku}'"
        )
    }

    pub async fn insert_order(&self, id: &str, lines: &[(&str, i64)]) {
        self.execute_transaction(&Self::insert_orders_sql(&[id], lines)).await;
    }

    /// Inserts orders `O1` to `O{count}`, after adding the stock that they reserve.
    pub async fn insert_orders(&self, count: usize, lines: &[(&str, i64)]) -> Vec<String> {
        for (sku, quantity) in lines {
            let added = quantity * count as i64;
            let sql = format!("UPDATE inventory SET available = available + {added} WHERE sku = '{sku}'");
            self.execute(&sql).await;
        }
        let ids: Vec<_> = (1..=count).map(|number| format!("O{number}")).collect();
        self.execute_transaction(&Self::insert_orders_sql(&ids, lines)).await;
        ids
    }

    /// Sets the order's `expires_at` to now plus `ms`, and returns that time.
    pub async fn set_deadline(&self, id: &str, ms: i64) -> i64 {
        let time = self.engine.now_plus_sql(ms);
        let sql = format!("UPDATE orders SET expires_at = {time} WHERE id = '{id}'");
        self.execute(&sql).await;
        self.get_order_time(id, "expires_at").await
    }

    /// Returns the order's `column`, `created_at` or `expires_at`, in milliseconds since the epoch.
    pub async fn get_order_time(&self, id: &str, column: &str) -> i64 {
        let time = self.engine.epoch_ms_sql(column);
        self.query_number(&format!("SELECT {time} FROM orders WHERE id = '{id}'")).await
    }

    pub async fn get_status(&self, id: &str) -> String {
        self.query_value(&format!("SELECT status FROM orders WHERE id = '{id}'")).await
    }

    /// Returns the SKU's `(available, reserved)` counts.
    pub async fn get_stock(&self, sku: &str) -> (i64, i64) {
        let sql = format!("SELECT available, coalesce(reserved, 0) FROM inventory WHERE sku = '{sku}'");
        let counts = self.query_value(&sql).await;
        let (available, reserved) = counts.split_once(' ').unwrap();
        (available.parse().unwrap(), reserved.parse().unwrap())
    }

    /// Waits until the audit trigger has recorded exactly `count` cancellations.
    pub async fn wait_for_cancellations(&self, count: i64) {
        let count_cancellations = async || self.count_rows("cancellations").await;
        // The timeout restarts at each increase, so that a large backlog on a loaded machine does not exceed it.
        let mut actual = count_cancellations().await;
        while actual < count {
            let (previous, description) = (actual, format!("{count} cancellations, after {actual}"));
            let get_higher_count = async || Some(count_cancellations().await).filter(|new| *new > previous);
            actual = super::wait_for_value(&description, get_higher_count).await;
        }
        assert_eq!(actual, count, "the number of cancellations");
    }
}
