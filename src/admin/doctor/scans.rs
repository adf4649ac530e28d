//! Runs EXPLAIN on each statement of a release, and names those that scan a table.

use super::query_plan::find_scanned_tables;
use crate::admin::findings::{Findings, Level};
use crate::admin::probe::read_sample_orders;
use crate::mapping::orders::{OrderLookup, OrderRow};
use crate::storage::Store;
use crate::{Fault, Result};

pub async fn check_scans(findings: &mut Findings, Store { db, mapping }: &Store) -> Result<()> {
    let lookups = match db.read(async |conn| read_sample_orders(conn, mapping).await).await {
        // The dry run reports an unreadable row.
        Err(error) if error.fault() == Fault::Rows => Vec::new(),
        lookups => lookups?,
    };
    let order = OrderRow::to_sample(lookups.iter().find_map(OrderLookup::as_row), mapping);
    let conn = db.connect().await?;
    let mut statements = mapping.list_read_statements(&conn, &order);
    // In shadow mode the account may lack the privileges to explain a write.
    if !mapping.is_shadow {
        statements.extend(mapping.list_write_statements(&conn, Some(&order)));
    }
    drop(conn);

    for (key, sql, params) in statements {
        // The key is followed by a space where a missing index or privilege has been reported for it.
        let mention = format!(" {key} ");
        let mut reported = findings.findings.iter().filter(|finding| finding.level != Level::Ok);
        if reported.any(|finding| format!(" {}", finding.message).contains(&mention)) {
            continue;
        }
        // Each has its own transaction, because on PostgreSQL an error aborts it.
        match db.read(async |conn| find_scanned_tables(conn, &sql, params).await).await {
            Ok(tables) if tables.is_empty() => {}
            Ok(tables) => findings.add(
                Level::Note,
                "indexes",
                format!(
                    "{key} scans all of {} for each release, according to EXPLAIN",
                    Vec::from_iter(tables).join(", ")
                ),
                "unless that table is small, index the columns that the statement compares, and compare them without \
                 a function or a type conversion. Keep GROUP BY, DISTINCT and nested unions out of queries and views",
            ),
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => findings.add(
                Level::Note,
                "indexes",
                format!("the plan of {key} cannot be read ({error})"),
                "check with EXPLAIN that it uses an index",
            ),
        }
    }
    Ok(())
}
