//! The labels of report rows.

use crate::harness::Engine;
use crate::report::format_number;
use crate::workload::Workload;

pub fn get_engine_label(engine: Engine) -> &'static str {
    engine.select_by_dialect("PostgreSQL", if engine == Engine::Mysql57 { "MySQL 5.7" } else { "MySQL" }, "SQLite")
}

/// Returns a label such as "PostgreSQL, 100,000 orders of 3 lines over 10,000 SKUs".
pub fn describe_workload(engine: Engine, workload: Workload) -> String {
    let sku_count = match workload.sku_count {
        1 => "on one hot SKU".into(),
        sku_count => format!("of {} lines over {} SKUs", workload.lines_per_order, format_number(sku_count as f64)),
    };
    format!("{}, {} orders {sku_count}", get_engine_label(engine), format_number(workload.order_count as f64))
}
