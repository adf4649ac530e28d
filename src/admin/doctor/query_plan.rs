//! Reads from each engine's EXPLAIN which tables a statement scans.
//!
//! A planner also scans a table because it is still small. Such a scan is not reported if an index could replace it.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::db::{Conn, Engine, Params, ROWS};
use crate::{Error, Result};

/// The planner then reads a table through an index condition wherever it can.
const POSTGRES_SETTINGS: &str = "SET LOCAL enable_seqscan = off; SET LOCAL enable_indexscan = off; \
    SET LOCAL enable_indexonlyscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; \
    SET LOCAL enable_material = off";
/// Despite those settings, the planner joins a table that is known to have one row by scanning it.
const POSTGRES_SINGLE_ROW_TABLES: &str = "SELECT relname::text FROM pg_class WHERE reltuples = 1";
/// MySQL may prefer a scan to a usable index below this row count.
const MAX_SMALL_TABLE_ROWS: u64 = 1000;

/// Returns the name or the alias of each table. `conn` must be in a transaction, which changes nothing.
pub async fn find_scanned_tables(conn: &mut Conn<'_>, sql: &str, params: Params) -> Result<BTreeSet<String>> {
    let (explain, get_scanned_table): (_, fn(&Value) -> Option<&str>) = match conn.dialect.get_engine() {
        Engine::Postgres => {
            conn.execute_script(POSTGRES_SETTINGS.into()).await?;
            ("EXPLAIN (FORMAT JSON)", get_postgres_scanned_table)
        }
        Engine::MySql => ("EXPLAIN FORMAT=JSON", get_mysql_scanned_table),
        Engine::Sqlite => {
            let rows = conn.fetch(format!("EXPLAIN QUERY PLAN {sql}"), params).await?;
            return Ok(list_sqlite_scanned_tables(&rows.iter().map(|row| row.text(3)).collect::<Result<Vec<_>>>()?));
        }
    };
    let row = conn.fetch_one(format!("{explain} {sql}"), params).await?;
    let plan: Value = serde_json::from_str(row.text(0)?).map_err(|error| Error::Data(error.to_string()))?;
    let (mut nodes, mut tables) = (vec![&plan], BTreeSet::new());
    while let Some(node) = nodes.pop() {
        tables.extend(get_scanned_table(node).map(str::to_owned));
        nodes.extend(node.as_array().into_iter().flatten());
        nodes.extend(node.as_object().into_iter().flat_map(|object| object.values()));
    }
    if conn.dialect.get_engine() == Engine::Postgres && !tables.is_empty() {
        for row in conn.fetch(POSTGRES_SINGLE_ROW_TABLES.into(), conn.params()).await? {
            tables.remove(row.text(0)?);
        }
    }
    Ok(tables)
}

fn get_postgres_scanned_table(node: &Value) -> Option<&str> {
    let is_scan = match node["Node Type"].as_str()? {
        "Seq Scan" => true,
        "Index Scan" | "Index Only Scan" => node["Index Cond"].is_null(),
        "Bitmap Heap Scan" => node["Recheck Cond"].is_null(),
        _ => false,
    };
    node["Relation Name"].as_str().filter(|_| is_scan)
}

fn get_mysql_scanned_table(node: &Value) -> Option<&str> {
    // The tables that a derived table reads have nodes of their own.
    let is_exempt = ["insert", "table_function", "materialized", "materialized_from_subquery"]
        .iter()
        .any(|key| node.get(key).is_some());
    let row_count = node["rows_examined_per_scan"].as_u64().or(node["rows"].as_u64()).unwrap_or_default();
    let is_scan = matches!(node["access_type"].as_str()?, "ALL" | "index")
        && (node["possible_keys"].is_null() || row_count > MAX_SMALL_TABLE_ROWS);
    node["table_name"].as_str().filter(|name| is_scan && !is_exempt && *name != ROWS && !name.starts_with('<'))
}

fn list_sqlite_scanned_tables(steps: &[&str]) -> BTreeSet<String> {
    let is_subquery = |name: &str| {
        let mut names =
            steps.iter().filter_map(|step| step.strip_prefix("MATERIALIZE ").or(step.strip_prefix("CO-ROUTINE ")));
        names.any(|other| other == name)
    };
    let get_scanned_table = |step: &&str| {
        let (verb, target) = step.split_once(' ')?;
        let name = target.split(" USING ").next()?.trim_end_matches(" LEFT-JOIN");
        let is_scan = verb == "SCAN" || verb == "SEARCH" && target.contains(" USING AUTOMATIC ");
        let is_table = !name.contains("VIRTUAL TABLE") && !name.contains("CONSTANT ROW") && !is_subquery(name);
        (is_scan && is_table).then(|| name.to_owned())
    };
    steps.iter().filter_map(get_scanned_table).collect()
}
