//! Custom tables, which the worker accesses only through a mapping.

mod batching;
mod checks;
mod conditions;
mod counters;
mod deletion;
mod filter;
mod ids;
mod implausible_deadlines;
mod isolation;
mod lists;
mod scans;
mod schema_changes;
mod times;
mod types;
mod unscheduled_orders;

use crate::harness::*;

const MAPPING: &str = "
    [orders]
    table = 'sale'
    id = 'no'
    unpaid = 'state = 101'
    cancel = 'state = 103'

    [restore.stock]
    lines = 'SELECT sale_no AS order_id, product, depot, amount AS quantity FROM sale_line'
    table = 'shelf'
    key = ['product', 'depot']
    raise = 'amount'";

/// The schema of a small shop, in which product 1 has 8 units in each of depots 1 and 2.
#[derive(Clone, Copy)]
struct Tables<'a> {
    id_type: &'a str,
    amount_type: &'a str,
    /// The primary key of `sale`, and any additional columns.
    extra_columns: &'a str,
}

const DEFAULT_TABLES: Tables = Tables { id_type: "bigint", amount_type: "integer", extra_columns: "PRIMARY KEY (no)" };

impl Tables<'_> {
    /// Creates the tables. The audit trigger identifies a sale by its `label`, so it works for any id type.
    async fn create(self, engine: Engine, mapping: &str) -> TestContext {
        let Self { id_type, amount_type, extra_columns } = self;
        let context = TestContext::empty(engine).await.with_config(MAPPING).with_config(mapping);
        let tables = format!(
            "CREATE TABLE sale (no {id_type} NOT NULL, label varchar(40), state smallint DEFAULT 101, {extra_columns});
             CREATE TABLE sale_line (sale_no {id_type}, product integer, depot integer, amount {amount_type});
             CREATE TABLE shelf (product integer, depot integer, amount {amount_type}, PRIMARY KEY (product, depot));
             INSERT INTO shelf VALUES (1, 1, 8), (1, 2, 8)"
        );
        context.db.execute(&tables).await;
        context.db.install_audit_trigger("sale", "NEW.label", "NEW.state = 103").await;
        context
    }
}

/// Creates the default tables, with `columns` added to `sale`.
async fn create_shop_with_columns(engine: Engine, columns: &str, mapping: &str) -> TestContext {
    let extra_columns = &format!("{columns}, {}", DEFAULT_TABLES.extra_columns);
    Tables { extra_columns, ..DEFAULT_TABLES }.create(engine, mapping).await
}

/// Inserts a sale of 2 units of product 1 from depot 2. `no` and `values` are SQL expressions.
async fn insert_sale(context: &TestContext, no: &str, label: &str, values: &[(&str, &str)]) {
    let (columns, values): (String, String) =
        values.iter().map(|(column, value)| (format!(", {column}"), format!(", {value}"))).unzip();
    let sale = format!(
        "INSERT INTO sale (no, label{columns}) VALUES ({no}, '{label}'{values});
         INSERT INTO sale_line VALUES ({no}, 1, 2, 2)"
    );
    context.db.execute_transaction(&sale).await;
}

/// Returns the stock amounts of depots 1 and 2.
async fn get_stock_amounts(context: &TestContext) -> Vec<String> {
    context.db.query_lines("SELECT amount FROM shelf ORDER BY depot").await
}

async fn list_cancelled_labels(context: &TestContext) -> Vec<String> {
    let labels = "SELECT order_id FROM cancellations ORDER BY order_id";
    context.db.query_lines(labels).await
}

/// Publishes a direct message for each of `ids`, and waits until the worker has evaluated them all.
async fn evaluate_orders(context: &TestContext, worker: &Worker, ids: &[&str]) {
    let expected_count = worker.count_evaluations(&["direct"]).await + ids.len() as u64;
    let messages = ids.iter().map(|id| Message::direct(id));
    context.broker().publish_all(messages).await;
    worker.wait_for_evaluations(expected_count, &["direct"]).await;
}

/// Returns the findings of `doctor` that are not ok and have `subject`.
async fn list_doctor_findings(program: &Program, subject: &str) -> Vec<serde_json::Value> {
    let report = program.try_run("doctor --json").await.json();
    let findings = report["findings"].as_array().unwrap();
    assert!(
        findings.iter().all(|finding| finding["subject"] != "database" || finding["level"] != "problem"),
        "{report}"
    );
    findings.iter().filter(|finding| finding["subject"] == subject && finding["level"] != "ok").cloned().collect()
}
