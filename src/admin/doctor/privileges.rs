//! Checks the database account's privileges. EXPLAIN verifies them without running the statement.

use crate::admin::findings::{Findings, Level};
use crate::admin::probe::{build_statement, list_worker_tables};
use crate::db::{Conn, Engine};
use crate::mapping::Mapping;
use crate::storage::timers;
use crate::{Fault, Result};

pub async fn may_create_tables(conn: &mut Conn<'_>) -> Result<bool> {
    if conn.dialect.get_engine() == Engine::Postgres {
        let sql = "SELECT has_schema_privilege(current_schema(), 'CREATE')::int::int8";
        return conn.fetch_one(sql.into(), conn.params()).await?.flag(0);
    }
    let table = conn.namespace.qualify(timers::TABLE);
    match conn.describe(&format!("CREATE TABLE IF NOT EXISTS {table} (order_id bigint)")).await {
        Err(error) if error.fault() == Fault::Forbidden => Ok(false),
        prepared => prepared.map(|_| true),
    }
}

/// Checks the write privileges on the shop's tables, and all privileges on the worker's tables. Validating the mapping
/// has already shown that the shop's tables are readable.
pub async fn check_write_privileges(
    findings: &mut Findings,
    conn: &mut Conn<'_>,
    mapping: &Mapping,
    is_installed: bool,
) -> Result<()> {
    let finding_count = findings.findings.len();
    for (key, sql, params) in mapping.list_write_statements(conn, None).into_iter().filter(|_| !mapping.is_shadow) {
        match conn.fetch(format!("EXPLAIN {sql}"), params).await {
            Ok(_) => {}
            Err(error) if error.may_pass() => return Err(error),
            Err(error) if error.fault() == Fault::Forbidden => findings.add(
                Level::Problem,
                "privileges",
                format!("this account may not run {key} ({error})"),
                "grant it the privilege to write that table (docs/permissions.md)",
            ),
            Err(error) => findings.add(
                Level::Note,
                "privileges",
                format!("{key} cannot be checked without running it ({error})"),
                "release one test order with `order-release order cancel ID`",
            ),
        }
    }
    for (table, column, privileges) in list_worker_tables(mapping).into_iter().filter(|_| is_installed) {
        let table = &conn.namespace.qualify(table);
        let mut denied = Vec::new();
        for privilege in privileges {
            match conn.fetch(format!("EXPLAIN {}", build_statement(privilege, table, column)), conn.params()).await {
                Err(error) if error.fault() == Fault::Forbidden => denied.push(*privilege),
                explained => drop(explained?),
            }
        }
        if !denied.is_empty() {
            let denied = denied.join(", ");
            let fix = format!("GRANT {denied} ON {table} TO <this account>");
            findings.add(Level::Problem, "privileges", format!("this account lacks {denied} on {table}"), fix);
        }
    }
    if findings.findings.len() == finding_count {
        let message = match mapping.is_shadow {
            true => "this account has what shadow mode needs. `doctor --live` checks what going live needs",
            false => "this account may make every change that the mapping describes",
        };
        findings.add_ok("privileges", message);
    }
    Ok(())
}
