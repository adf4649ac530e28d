//! PostgreSQL.

mod types;

use std::time::Duration;

use super::bind_names;
use crate::db::params::Value;
use crate::db::{Cells, Dialect, Engine, Join, LockWait, Params, ROWS, Row, SqlType};
use crate::domain::zone::Zone;
use crate::text::parse_version;
use crate::{Fault, Result};

const DATE_OID: i64 = 1082;
const TIMESTAMP_OID: i64 = 1114;
const TIMESTAMPTZ_OID: i64 = 1184;

#[derive(Debug)]
pub struct Postgres;

impl Dialect for Postgres {
    fn get_engine(&self) -> Engine {
        Engine::Postgres
    }

    fn classify_error(&self, error: &dyn sqlx::error::DatabaseError) -> Fault {
        let code = error.code().unwrap_or_default();
        match (&*code, code.get(..2).unwrap_or_default()) {
            ("40001" | "40P01" | "55P03", _) => Fault::Contention,
            ("57014", _) => Fault::Rows,
            ("42501", _) => Fault::Forbidden,
            ("42P01", _) => Fault::Absent,
            (_, "28" | "3D") => Fault::Setup,
            (_, "42") => Fault::Schema,
            (_, "08" | "25" | "26" | "53" | "57" | "58") => Fault::Outage,
            _ => Fault::Rows,
        }
    }

    fn get_version_query(&self) -> &'static str {
        "SELECT current_setting('server_version')"
    }

    fn get_unmet_min_version(&self, version: &str) -> Option<&'static str> {
        (parse_version(version) < (12, 0)).then_some("PostgreSQL 12")
    }

    /// The settings are transaction-local, for PgBouncer. `lock_timeout` is well below `deadlock_timeout`, so a
    /// deadlock aborts this transaction instead of a checkout. Plans are not cached, because the size of the timers
    /// table varies widely.
    ///
    /// With `row_security` off, a policy raises an error instead of hiding rows. `client_connection_check_interval`
    /// makes the server cancel a statement whose connection was closed. It needs PostgreSQL 14, and fails on Windows.
    fn build_begin(&self, zone: Option<Zone>) -> String {
        let zone = zone.map(|zone| format!("; SET LOCAL TimeZone = '{}'", zone.get_name())).unwrap_or_default();
        format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 200; \
             SET LOCAL idle_in_transaction_session_timeout = 4000; SET LOCAL jit = off; \
             SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL random_page_cost = 1.1; \
             SET LOCAL row_security = off; SELECT set_config('client_connection_check_interval', '1000', true) \
             WHERE current_setting('client_connection_check_interval', true) = '0' AND version() LIKE '%linux%'{zone}"
        )
    }

    /// PostgreSQL applies row-level security and takes table locks when it parses a statement.
    fn get_begin_describe_sql(&self) -> Option<&'static str> {
        Some("BEGIN; SET LOCAL row_security = off; SET LOCAL lock_timeout = 2000")
    }

    fn get_zone_query(&self) -> Option<&'static str> {
        Some("SELECT current_setting('TimeZone')")
    }

    fn build_set_zone(&self, zone: &str) -> String {
        format!("SELECT set_config('TimeZone', {zone}, true)")
    }

    fn get_row_security_guard(&self) -> Option<(&'static str, &'static str)> {
        Some((
            "SELECT set_config('order_release.row_security', current_setting('row_security'), true); \
             SELECT set_config('row_security', 'off', true)",
            "SELECT set_config('row_security', saved, true) \
             FROM current_setting('order_release.row_security', true) AS saved WHERE saved <> ''",
        ))
    }

    fn quote_identifier(&self, name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }

    /// The subqueries hide the arrays' length from the planner, which would choose a table scan for a large batch.
    fn bind_rows(&self, params: &mut Params, columns: Vec<Cells>, _: usize) -> String {
        let names: String = (0..columns.len()).map(|n| format!("c{n}_, ")).collect();
        let array = |cells| {
            let ty = if matches!(cells, Cells::Int(_)) { "int8" } else { "text" };
            format!("(SELECT {}::{ty}[])", params.bind(Value::Array(cells)))
        };
        let arrays: Vec<_> = columns.into_iter().map(array).collect();
        format!("unnest({}) WITH ORDINALITY AS {ROWS}({names}n_)", arrays.join(", "))
    }

    fn build_indexes_query(&self, params: &mut Params, schema: Option<&str>, table: &str) -> String {
        let name: Vec<_> = schema.into_iter().chain([table]).map(|part| self.quote_identifier(part)).collect();
        format!(
            "SELECT i.indexrelid::regclass::text, i.indisprimary::int, COALESCE(a.attname::text, '') \
             FROM pg_index i CROSS JOIN unnest(i.indkey) WITH ORDINALITY AS k(number, ordinal) \
             LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = k.number \
             WHERE i.indrelid = to_regclass({}) AND k.ordinal <= i.indnkeyatts ORDER BY 1, k.ordinal",
            params.text(&*name.join("."))
        )
    }

    /// In another encoding, one message whose id cannot be stored would block all others.
    fn build_incompatibility_query(&self, _: &mut Params, _: Option<&str>, _: &str) -> Option<String> {
        let query = "SELECT 'its database has the encoding ' || name || ', and UTF8 is needed' \
                     FROM current_setting('server_encoding') AS name WHERE name NOT IN ('UTF8', 'SQL_ASCII')";
        Some(query.into())
    }

    fn get_catalog_queries(&self) -> &'static str {
        include_str!("catalog.sql")
    }

    fn get_tables_query(&self) -> &'static str {
        "SELECT tablename::text FROM pg_tables WHERE schemaname NOT IN ('pg_catalog', 'information_schema')"
    }

    /// It follows views to their tables, and takes no lock on any of them.
    fn build_fingerprint_query(&self, params: &mut Params, names: &[String]) -> String {
        let names = format!("ANY (ARRAY[{}]::name[])", bind_names(params, names));
        format!(
            "WITH RECURSIVE used(id) AS ( \
                 SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
                 WHERE relname = {names} AND (nspname = {names} OR pg_table_is_visible(c.oid)) \
                 UNION SELECT refobjid FROM used JOIN pg_rewrite r ON ev_class = id JOIN pg_depend \
                 ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass) \
             SELECT concat_ws(' ', id, relname, relrowsecurity, relforcerowsecurity, \
                 ARRAY(SELECT (attname, atttypid, atttypmod, attcollation, attnotnull) FROM pg_attribute \
                     WHERE attrelid = id AND (attname = {names} OR EXISTS (SELECT FROM pg_index \
                         WHERE indrelid = id AND indisprimary AND attnum = ANY (indkey))) ORDER BY attnum), \
                 ARRAY(SELECT (indkey, indisprimary) FROM pg_index \
                     WHERE indrelid = id AND indisunique AND indisvalid ORDER BY indkey::text, indisprimary), \
                 ARRAY(SELECT (oid, tgfoid, (SELECT md5(prosrc) FROM pg_proc p WHERE p.oid = tgfoid), tgenabled) \
                     FROM pg_trigger WHERE tgrelid = id ORDER BY oid), \
                 ARRAY(SELECT oid FROM pg_policy WHERE polrelid = id ORDER BY oid), \
                 ARRAY(SELECT xmin FROM pg_rewrite WHERE ev_class = id ORDER BY oid)) \
             FROM used JOIN pg_class ON oid = id"
        )
    }

    /// The type is a value, because a cached statement whose result type changes fails on every execution.
    fn build_type_probe(&self, expression: &str) -> Option<String> {
        Some(format!("pg_typeof(CASE WHEN false THEN {expression} END)::oid::int8"))
    }

    fn read_type_probe(&self, row: &Row, column: usize) -> Result<SqlType> {
        Ok(match row.int(column)? {
            TIMESTAMPTZ_OID => SqlType::TimestampTz,
            DATE_OID | TIMESTAMP_OID => SqlType::Timestamp,
            _ => SqlType::Text,
        })
    }

    fn get_now_micros(&self) -> &'static str {
        "(date_part('epoch', clock_timestamp()) * 1e6)::int8"
    }

    /// The cases keep 'infinity' and '-infinity' in range.
    fn to_micros(&self, time: &str, _: SqlType) -> String {
        format!(
            "(CASE WHEN {time} > '9000-01-01' THEN 2e17 WHEN {time} < '1970-01-01' THEN 0 \
             ELSE date_part('epoch', {time}) * 1e6 END)::int8"
        )
    }

    fn to_timestamp(&self, micros: &str, kind: SqlType) -> String {
        let ty = if kind == SqlType::Timestamp { "timestamp" } else { "timestamptz" };
        format!("({ty} 'epoch' + {micros}::int8 * interval '1 microsecond')")
    }

    /// With stale statistics and a constant limit, the planner would read and sort every row.
    fn build_limit(&self, row_count: usize) -> String {
        format!("LIMIT (SELECT {row_count})")
    }

    fn build_delete(&self, join: &Join) -> String {
        format!("DELETE FROM {} USING {} WHERE {}", join.table, join.rows, join.on)
    }

    fn build_locking_read(&self, select: &str, _: &str, wait: LockWait, keeps_key: bool) -> String {
        let strength = if keeps_key { "NO KEY UPDATE" } else { "UPDATE" };
        let skip = if matches!(wait, LockWait::SkipLocked) { " SKIP LOCKED" } else { "" };
        format!("{select} FOR {strength}{skip}")
    }

    fn get_long_lock_timeout_sql(&self) -> &'static str {
        "SET LOCAL lock_timeout = 10000"
    }

    fn build_set_lock_timeout(&self, timeout: Duration) -> Option<String> {
        Some(format!("SET LOCAL lock_timeout = {}", timeout.as_millis()))
    }
}
