//! A database with a workload loaded into the built-in tables.

use std::cell::Cell;

use crate::harness::{Database, Engine, Program, Server, Session};
use crate::process::Process;
use crate::timing::wait_until;
use crate::workload::{self, Workload};

const SHOP_TABLES: &str = "orders, order_items, inventory";
const CHECKOUT_LINES: &str = "order_items WHERE order_id > 'C'";
const WORKER_TABLES: [&str; 4] =
    ["order_release_timers", "order_release_log", "order_release_outbox", "order_release_tallies"];

pub struct BenchDatabase {
    pub db: Database,
    pub workload: Workload,
    /// The URL that consumers connect to. It may point at a proxy that adds latency.
    pub url: String,
    is_unmodified: Cell<bool>,
}

impl BenchDatabase {
    pub async fn load(engine: Engine, workload: Workload) -> Self {
        let db = Database::create(engine).await;
        Process::run_to_completion(&Program::new(&db.url, None), &["migrate"]).await;
        db.execute("CREATE TABLE initial_state AS SELECT * FROM order_release_state").await;
        let (orders_sql, lines_sql) = (workload.insert_orders_sql(engine), workload.insert_lines_sql(engine));
        tokio::join!(bulk_load(&db, &orders_sql), bulk_load(&db, &lines_sql));
        bulk_load(&db, &workload.create_initial_stock_sql(engine)).await;
        Self { url: db.url.clone(), db, workload, is_unmodified: Cell::new(true) }
    }

    /// Restores the tables to their initial state. Reloads them, because an UPDATE would leave dead rows.
    pub async fn reset(&self) {
        if !self.is_unmodified.replace(false) {
            self.truncate_tables(&["orders"]).await;
            self.db.execute(&format!("DELETE FROM {CHECKOUT_LINES}")).await;
            bulk_load(&self.db, &self.workload.insert_orders_sql(self.db.engine)).await;
        }
        self.truncate_tables(&["inventory"]).await;
        bulk_load(&self.db, "INSERT INTO inventory (sku, available, reserved) SELECT * FROM initial_stock").await;
        self.truncate_tables(&WORKER_TABLES).await;
        // Resets the heartbeat, since the worker would treat the time since the previous run as an outage.
        self.truncate_tables(&["order_release_state"]).await;
        self.db.execute("INSERT INTO order_release_state SELECT * FROM initial_state").await;
        analyze_and_flush(&self.db, SHOP_TABLES).await;
    }

    async fn truncate_tables(&self, tables: &[&str]) {
        let command = self.db.engine.select_by_dialect("TRUNCATE", "TRUNCATE", "DELETE FROM");
        for table in tables {
            self.db.execute(&format!("{command} {table}")).await;
        }
    }

    /// Waits until the stock of every order of the workload is restored, and returns the Unix time.
    pub async fn wait_until_restocked(&self, worker: &mut Process) -> f64 {
        let last_id = workload::format_order_id(self.workload.order_count);
        let last_pending_sql = format!("SELECT count(*) FROM orders WHERE id = '{last_id}' AND status = 'pending'");
        let checkout_quantity_sql = format!("(SELECT coalesce(sum(quantity), 0) FROM {CHECKOUT_LINES})");
        let total_reserved_sql = format!("SELECT sum(reserved) - {checkout_quantity_sql} FROM inventory");
        // Timers do not fire in id order. This query stops at the first SKU with more reserved stock than all checkouts
        // together could account for.
        let any_reserved_sql = format!(
            "SELECT count(*) FROM (SELECT 1 FROM inventory WHERE reserved > {checkout_quantity_sql} LIMIT 1) AS first_reserved"
        );
        wait_until_zero(&self.db, worker, &[&last_pending_sql, &any_reserved_sql, &total_reserved_sql]).await
    }

    /// Asserts that exactly the unpaid orders among the first `order_count` are cancelled, and that all stock counters
    /// match.
    pub async fn verify_released(&self, order_count: usize) {
        let unpaid_every = self.workload.unpaid_every;
        let (cancelled, mismatches) = ("orders WHERE status = 'cancelled'", workload::stock_mismatches_sql());
        let paid = "orders WHERE status = 'paid' AND id > 'B' AND id < 'C'";
        let actual =
            tokio::join!(self.db.count_rows(cancelled), self.db.count_rows(paid), self.db.count_rows(&mismatches));
        let expected_paid = self.workload.order_count - self.workload.order_count / unpaid_every;
        let expected = ((order_count / unpaid_every) as i64, expected_paid as i64, 0);
        assert_eq!(actual, expected, "(cancelled orders, paid orders, SKUs with wrong counters)");
    }

    pub async fn close(self) {
        drop_database(self.db).await;
    }
}

/// Runs bulk-load `sql` with the engine's fastest session settings.
pub async fn bulk_load(db: &Database, sql: &str) {
    let settings = db.engine.select_by_dialect(
        "SET maintenance_work_mem = '1GB';",
        "SET sql_log_bin = 0 /*!80003 , cte_max_recursion_depth = 1000000000 */;",
        "",
    );
    Session::connect(&db.url).await.unwrap().execute(&format!("{settings} {sql}")).await;
}

/// Updates planner statistics and flushes dirty pages, so that the cost of loading is not measured.
pub async fn analyze_and_flush(db: &Database, tables: &str) {
    let statements = db.engine.select_by_dialect(
        [format!("VACUUM ANALYZE {tables}"), "CHECKPOINT".into()],
        [format!("ANALYZE TABLE {tables}"), format!("FLUSH TABLES {tables} FOR EXPORT; UNLOCK TABLES")],
        ["ANALYZE".into(), "PRAGMA wal_checkpoint(TRUNCATE)".into()],
    );
    for statement in statements {
        db.execute(&statement).await;
    }
}

/// Polls each of `queries` in sequence until it returns 0, and returns the Unix time. The last is the real condition.
/// The earlier ones are cheap, and keep it from loading the database until the run is nearly complete.
pub async fn wait_until_zero(db: &Database, worker: &mut Process, queries: &[&str]) -> f64 {
    let (mut session, mut time) = (db.get_session().await, 0.0);
    for query in queries {
        time = wait_until(query, async || {
            worker.assert_running();
            session.query_rows(query).await[0][0] == "0"
        })
        .await;
    }
    time
}

/// Drops `db`, whose background maintenance would otherwise affect later scenarios.
pub async fn drop_database(db: Database) {
    if db.engine != Engine::Sqlite {
        let server = Server::get_shared(db.engine.name()).await;
        let sql = format!("DROP DATABASE {} {}", db.name, db.engine.select_by_dialect("WITH (FORCE)", "", ""));
        Session::connect(server.get_property("url")).await.unwrap().execute(&sql).await;
    }
}
