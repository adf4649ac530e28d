//! Checks whether a release could succeed now, without changing a row.

use crate::db::{Conn, Engine};
use crate::domain::OrderId;
use crate::mapping::Mapping;
use crate::mapping::orders::{self, OrderLookup};
use crate::storage::{Store, outbox, reminders, state};
use crate::{Error, Fault, Result};

const SAMPLE_SIZE: usize = 10;
const ALL_PRIVILEGES: &[&str] = &["SELECT", "INSERT", "UPDATE", "DELETE"];
/// The worker's tables other than the outbox, each with one of its columns and the privileges that the worker needs.
const WORKER_TABLES: [(&str, &str, &[&str]); 5] = [
    ("timers", "tries", ALL_PRIVILEGES),
    ("log", "kind", &["SELECT", "INSERT", "DELETE"]),
    ("unreadable", "size", ALL_PRIVILEGES),
    ("tallies", "released", ALL_PRIVILEGES),
    ("state", "paused_at", &["SELECT", "UPDATE"]),
];

/// What prevents a release.
#[derive(Debug, thiserror::Error)]
#[error("{subject}: {error}")]
pub struct ProbeFailure {
    /// The config key or the table.
    subject: String,
    pub error: Error,
}

/// The tables that a worker with `mapping` accesses, in the form of [`WORKER_TABLES`].
pub(super) fn list_worker_tables(mapping: &Mapping) -> Vec<(&'static str, &'static str, &'static [&'static str])> {
    let outbox_tables =
        mapping.destinations.iter().map(|destination| (outbox::get_table(*destination), "size", ALL_PRIVILEGES));
    let reminders_table =
        mapping.has_reminders().then_some((reminders::TABLE, "at", &["SELECT", "INSERT", "DELETE"][..]));
    WORKER_TABLES.into_iter().chain(outbox_tables).chain(reminders_table).collect()
}

/// Detects a read-only database, a missing table or privilege, a locked table, hidden rows and a changed time type.
pub async fn probe_release(store: &Store) -> Result<(), ProbeFailure> {
    let mut subject = "database.url".to_owned();
    let outcome = async {
        let mut transaction = store.db.begin().await?;
        match run_probes(&mut transaction, &store.mapping, &mut subject).await {
            Ok(()) => transaction.roll_back().await,
            Err(error) => Err(transaction.abort(error).await),
        }
    };
    match outcome.await {
        // A row that cannot be read is parked, and stops no other order.
        Err(error) if error.fault() != Fault::Rows => Err(ProbeFailure { subject, error }),
        _ => Ok(()),
    }
}

/// Sets `subject` before each probe. EXPLAIN checks a statement's privileges and takes its table locks.
async fn run_probes(conn: &mut Conn<'_>, mapping: &Mapping, subject: &mut String) -> Result<()> {
    *subject = conn.namespace.qualify(state::TABLE);
    conn.execute(build_statement("UPDATE", subject, "paused_at"), conn.params()).await?;
    for (table, column, privileges) in list_worker_tables(mapping) {
        *subject = conn.namespace.qualify(table);
        let explain = |privilege: &&str| format!("EXPLAIN {}", build_statement(privilege, subject, column));
        conn.execute_script(privileges.iter().map(explain).collect::<Vec<_>>().join("; ")).await?;
    }

    for query in mapping.list_lines_queries() {
        subject.clone_from(&query.config_key);
        conn.execute_script(format!("SELECT 1 FROM {} LIMIT 0", query.sql)).await?;
    }
    // SQLite has neither privileges nor table locks, and EXPLAIN does not take every statement, such as CALL.
    for (key, sql, params) in mapping.list_write_statements(conn, None).into_iter().filter(|_| !mapping.is_shadow) {
        let verb = crate::db::template::list_words(conn.dialect.get_engine(), &sql)
            .next()
            .unwrap_or_default()
            .to_ascii_uppercase();
        if conn.dialect.get_engine() != Engine::Sqlite && ["INSERT", "UPDATE", "DELETE"].contains(&&*verb) {
            *subject = key;
            conn.fetch(format!("EXPLAIN {sql}"), params).await?;
        }
    }
    *subject = format!("orders.table ({})", mapping.table.sql);
    read_sample_orders(conn, mapping).await.map(drop)
}

/// Evaluates the mapping's expressions, because a function's privileges are checked only when it is called.
/// The orders with the highest keys are usually the newest, and so the likeliest to be unpaid.
pub(super) async fn read_sample_orders(conn: &mut Conn<'_>, mapping: &Mapping) -> Result<Vec<OrderLookup>> {
    let Mapping { table, id, .. } = mapping;
    let text = conn.dialect.as_text(&id.sql, &id.ty);
    let order = if table.has_primary_key { format!("ORDER BY {} DESC", table.key[0].sql) } else { String::new() };
    let sql = format!("SELECT {text} AS id_ FROM {} {order} LIMIT {SAMPLE_SIZE}", table.sql);
    let rows = conn.fetch(sql, conn.params()).await?;
    let ids = rows.iter().map(|row| row.text(0).map(OrderId::from_stored)).collect::<Result<Vec<_>>>()?;
    orders::find_orders(conn, mapping, &Vec::from_iter(&ids)).await
}

/// A statement that needs this privilege and no other.
pub(super) fn build_statement(privilege: &str, table: &str, column: &str) -> String {
    match privilege {
        "SELECT" => format!("SELECT * FROM {table}"),
        "INSERT" => format!("INSERT INTO {table} ({column}) VALUES ('0')"),
        "UPDATE" => format!("UPDATE {table} SET {column} = '0' WHERE 1 = 0"),
        _ => format!("DELETE FROM {table} WHERE 1 = 0"),
    }
}
