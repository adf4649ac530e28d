//! Runs a release's queries on a sample of unpaid orders, because valid SQL can still select the wrong column.

use crate::admin::findings::{Findings, Level};
use crate::db::Conn;
use crate::domain::OrderId;
use crate::mapping::lines::read_lines;
use crate::mapping::orders::{self, OrderLookup};
use crate::mapping::table::Key;
use crate::mapping::{Mapping, Restore, stock};
use crate::scheduler::sweep::SCAN_TIMEOUT;
use crate::storage::Store;
use crate::{Fault, Result};

const SAMPLE_SIZE: usize = 200;
const SUBJECT: &str = "mapping";

pub async fn check_sample_orders(findings: &mut Findings, store: &Store) -> Result<()> {
    if let Some(reason) = &store.mapping.unbatchable_reason {
        let fix = "none is needed for correctness. For a faster backlog, remove that cause (docs/mapping.md, Batches)";
        findings.add(Level::Note, SUBJECT, format!("releases use one transaction per order: {reason}"), fix);
    }
    let result = store
        .db
        .read(async |conn| {
            conn.statement_timeout = SCAN_TIMEOUT;
            read_sample(findings, conn, &store.mapping).await
        })
        .await;
    match result {
        Err(error) if error.fault() == Fault::Rows => {
            let fix = "correct those rows, or the mapping. A key must list every column needed to identify one row";
            findings.add(Level::Problem, SUBJECT, format!("a release would fail: {error}"), fix);
            Ok(())
        }
        result => result,
    }
}

async fn read_sample(findings: &mut Findings, conn: &mut Conn<'_>, mapping: &Mapping) -> Result<()> {
    let Mapping { table, id, unpaid, .. } = mapping;
    let text = conn.dialect.as_text(&id.sql, &id.ty);
    let sql = format!("SELECT {text} FROM {} WHERE {unpaid} AND {} IS NOT NULL LIMIT {SAMPLE_SIZE}", table.sql, id.sql);
    let rows = conn.fetch(sql, conn.params()).await?;
    let ids = rows.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect::<Result<Vec<_>>>()?;
    let ids = Vec::from_iter(&ids);
    if ids.is_empty() {
        if !mapping.is_built_in {
            let fix = "place an order, and run doctor again. If this note remains, correct orders.unpaid";
            findings.add(Level::Note, SUBJECT, "no order is unpaid now, so the dry run was skipped", fix);
        }
        return Ok(());
    }
    let lookups = orders::find_orders(conn, mapping, &ids).await?;
    if let Some((id, _)) = ids.iter().zip(lookups).find(|(_, lookup)| matches!(lookup, OrderLookup::Unreadable(_))) {
        let fix = "set orders.id to a column that is unique for each order, or select one store with orders.filter";
        findings.add(Level::Problem, SUBJECT, format!("several orders have the id {id}, and would be parked"), fix);
    }
    super::filter::check_shared_ids(findings, conn, mapping, &ids).await?;
    for restore in &mapping.restores {
        check_counters(findings, conn, restore, &ids).await?;
    }
    Ok(())
}

async fn check_counters(
    findings: &mut Findings,
    conn: &mut Conn<'_>,
    restore: &Restore,
    ids: &[&OrderId],
) -> Result<()> {
    let lines = read_lines(conn, &restore.lines, ids).await?;
    let keys: Vec<Key> = lines.iter().filter_map(|line| line.to_counter_key(restore)).collect();
    let found = stock::find_primary_keys(conn, &restore.table, &restore.key, &Vec::from_iter(&keys)).await?;
    let (name, lines, found) = (&restore.name, lines.len(), found.iter().flatten().count());
    let summary =
        format!("restore.{name}: unpaid orders tried {}, their lines {lines}, with a counter {found}", ids.len());
    // Every order has stock lines, but other sections, such as points, often have none.
    if lines == 0 && name == "stock" {
        let fix = "check that order_id in restore.stock.lines holds the same values as orders.id";
        findings.add(Level::Note, SUBJECT, format!("{summary}. They would restore no stock"), fix);
    } else if found < lines {
        let fix = format!("unless those rows were deleted, check that restore.{name}.lines selects their key");
        findings.add(Level::Note, SUBJECT, format!("{summary}. The others would restore nothing"), fix);
    } else {
        findings.add_ok(SUBJECT, summary);
    }
    Ok(())
}
