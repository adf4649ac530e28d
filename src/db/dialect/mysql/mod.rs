//! MySQL and MariaDB.

mod packed_rows;
mod types;

use std::time::Duration;

use super::bind_names;
use crate::Fault;
use crate::db::bound_rows::BoundRows;
use crate::db::{Cells, Dialect, Engine, Join, LockWait, Params, ROWS, SqlType};
use crate::domain::zone::Zone;
use crate::domain::{Time, zone};
use crate::text::parse_version;

/// Overrides each global default that would change what a statement does.
pub const SESSION_SETTINGS: &str = "SET SESSION autocommit = 1, completion_type = 'NO_CHAIN', sql_safe_updates = 0, \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, \
    innodb_lock_wait_timeout = 2, lock_wait_timeout = 2, net_write_timeout = 4, wait_timeout = 600; \
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";

/// With outdated statistics, 5.7 prefers comparing every bound row with every row of a table to using its index.
pub const V57_SESSION_SETTINGS: &str = "SET SESSION optimizer_switch = 'block_nested_loop=off', max_seeks_for_key = 1";

const LOCK_TIMEOUT_PREFIX: &str = "/*M! SET STATEMENT max_statement_time";

#[derive(Debug, PartialEq, Eq)]
pub enum MySql {
    /// MySQL from 8.0 on, and MariaDB. It is assumed until the server's version is known.
    Current,
    V57,
}

impl Dialect for MySql {
    fn get_engine(&self) -> Engine {
        Engine::MySql
    }

    fn classify_error(&self, error: &dyn sqlx::error::DatabaseError) -> Fault {
        let state = error.code().unwrap_or_default();
        match get_error_number(error) {
            1020 | 1205 | 1213 | 3572 => Fault::Contention,
            1044 | 1045 | 1049 | 1130 | 1665 | 1698 | 3159 => Fault::Setup,
            1142 | 1143 | 1227 | 1370 => Fault::Forbidden,
            1146 => Fault::Absent,
            // Full, read-only, offline, shutting down, or out of memory, threads or connections.
            1021 | 1030 | 1036 | 1040 | 1114 | 1180 | 1203 | 1226 | 1290 | 1317 | 1461 | 1598 | 1615 | 1792 | 1836
            | 1037 | 1041 | 1135 | 1927 | 3032 | 3169 | 3100 | 3101 | 4031 => Fault::Outage,
            _ if state.starts_with("08") => Fault::Outage,
            _ if state.starts_with("42") => Fault::Schema,
            _ => Fault::Rows,
        }
    }

    fn get_version_query(&self) -> &'static str {
        "SELECT VERSION()"
    }

    /// In earlier patch releases of MariaDB, `JSON_TABLE` does not unescape strings (MDEV-27412).
    fn get_unmet_min_version(&self, version: &str) -> Option<&'static str> {
        let series = parse_version(version);
        let patch = version.split(['.', '-']).nth(2).and_then(|patch| patch.parse().ok()).unwrap_or(0);
        let (minimum, name) = match series {
            _ if !version.contains("MariaDB") => (((5, 7), 20), "MySQL 5.7.20"),
            (..10, _) | (10, ..=6) => (((10, 6), 20), "MariaDB 10.6.20"),
            (10, _) => (((10, 11), 10), "MariaDB 10.11.10"),
            (11, ..=4) => (((11, 4), 4), "MariaDB 11.4.4"),
            _ => (((11, 6), 2), "MariaDB 11.6.2"),
        };
        ((series, patch) < minimum).then_some(name)
    }

    fn get_version_dialect(&self, version: &str) -> Option<&'static dyn Dialect> {
        (parse_version(version) == (5, 7)).then_some(&Self::V57)
    }

    /// The only default that 5.7 can compute is the session's current time. A TIMESTAMP stores it as an instant.
    fn adapt_schema(&self, sql: &str) -> String {
        match self {
            Self::Current => sql.into(),
            Self::V57 => sql.replace(
                "datetime(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6))",
                "timestamp(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) COMMENT 'order-release'",
            ),
        }
    }

    fn build_begin(&self, zone: Option<Zone>) -> String {
        let zone = self.format_zone(zone.unwrap_or(zone::get_utc()));
        format!("SET SESSION wait_timeout = 4, time_zone = '{zone}'; START TRANSACTION")
    }

    fn build_end(&self, command: &str) -> String {
        format!("{command}; SET SESSION wait_timeout = 600")
    }

    fn get_zone_query(&self) -> Option<&'static str> {
        Some("SELECT @@session.time_zone")
    }

    /// Few servers have the tables for named zones loaded.
    fn format_zone(&self, zone: Zone) -> String {
        zone::get_offset(zone, Time::from(std::time::SystemTime::now())).to_string()
    }

    fn build_set_zone(&self, zone: &str) -> String {
        format!("SET SESSION time_zone = {zone}")
    }

    fn format_placeholder(&self, _: usize) -> String {
        "?".into()
    }

    fn bind_rows(&self, params: &mut Params, columns: Vec<Cells>, first_index: usize) -> String {
        if *self == Self::V57 {
            let first_value = params.values.len();
            let sql = packed_rows::bind_packed_rows(params, &columns, first_index);
            params.bound_rows = Some(BoundRows { columns, value_indexes: first_value..params.values.len() }.into());
            return sql;
        }
        let column = |(index, cells): (usize, &Cells)| {
            let ty = match cells {
                Cells::Keys(_) => "VARCHAR(512) CHARACTER SET utf8mb4",
                Cells::Text(_) => "LONGTEXT CHARACTER SET utf8mb4",
                Cells::Int(_) => "BIGINT",
            };
            format!(", c{index}_ {ty} PATH '$[{index}]'")
        };
        let definitions: String = columns.iter().enumerate().map(column).collect();
        format!("JSON_TABLE({}, '$[*]' COLUMNS (n_ FOR ORDINALITY{definitions})) AS {ROWS}", params.bind_json(&columns))
    }

    fn build_indexes_query(&self, params: &mut Params, schema: Option<&str>, table: &str) -> String {
        format!(
            "SELECT index_name, index_name = 'PRIMARY', column_name FROM information_schema.statistics \
             WHERE {} ORDER BY index_name, seq_in_index",
            build_table_condition(params, schema, table)
        )
    }

    fn build_incompatibility_query(&self, params: &mut Params, schema: Option<&str>, table: &str) -> Option<String> {
        Some(format!(
            "SELECT CONCAT('its engine, ', engine, ', has no transactions. Convert it to InnoDB') \
             FROM information_schema.tables WHERE {} AND engine <> 'InnoDB'",
            build_table_condition(params, schema, table)
        ))
    }

    fn get_catalog_queries(&self) -> &'static str {
        include_str!("catalog.sql")
    }

    fn get_tables_query(&self) -> &'static str {
        "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()"
    }

    fn build_fingerprint_query(&self, params: &mut Params, names: &[String]) -> String {
        let mut select = |values: &str, view: &str, prefix: &str| {
            format!(
                "SELECT CAST(CONCAT_WS(' ', {values}) AS BINARY) FROM information_schema.{view} \
                 WHERE {prefix}_schema IN (DATABASE(), {}) AND {prefix}_{} IN ({})",
                bind_names(params, names),
                if prefix == "table" { "name" } else { "table" },
                bind_names(params, names),
            )
        };
        let tables = select("table_name, engine", "tables", "table");
        let views = select("table_name, view_definition", "views", "table");
        let triggers =
            select("trigger_name, action_timing, event_manipulation, action_statement", "triggers", "event_object");
        let keys = select("table_name, index_name, seq_in_index, column_name", "statistics", "table");
        let columns = select("table_name, column_name, column_type, collation_name, is_nullable", "columns", "table");
        format!(
            "{tables} UNION ALL {views} UNION ALL {triggers} UNION ALL {keys} AND non_unique = 0 \
             UNION ALL {columns} AND (column_key = 'PRI' OR column_name IN ({}))",
            bind_names(params, names)
        )
    }

    /// The server sends the current column types with every result.
    fn build_type_probe(&self, expression: &str) -> Option<String> {
        Some(format!("CASE WHEN 1 = 0 THEN {expression} END"))
    }

    fn get_now_micros(&self) -> &'static str {
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    }

    /// A computed instant may exceed the range of `UNIX_TIMESTAMP`. It is then converted to a time after the year 8000.
    fn to_micros(&self, time: &str, kind: SqlType) -> String {
        match kind {
            SqlType::TimestampTz => format!(
                "CAST(COALESCE(NULLIF(UNIX_TIMESTAMP({time}), 0), IF({time} > '2038-01-01', 200000000000, NULL)) \
                 * 1000000 AS SIGNED)"
            ),
            _ => format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {time})"),
        }
    }

    fn to_timestamp(&self, micros: &str, kind: SqlType) -> String {
        match kind {
            SqlType::TimestampTz => format!("FROM_UNIXTIME(CAST({micros} AS SIGNED) * 0.000001)"),
            _ => format!("(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL CAST({micros} AS SIGNED) MICROSECOND)"),
        }
    }

    fn build_index_hint(&self, index: &str) -> String {
        if *self == Self::V57 { format!(" FORCE INDEX ({index})") } else { String::new() }
    }

    /// InnoDB locks every row that it scans, so this forces the join order and the index.
    fn build_join(&self, join: &Join) -> String {
        let index = if join.is_primary_key { " FORCE INDEX (PRIMARY)" } else { "" };
        format!("{} STRAIGHT_JOIN {}{index} ON {}", join.rows, join.table, join.on)
    }

    fn build_update(&self, join: &Join, set: &str) -> String {
        format!("UPDATE {} SET {set}", self.build_join(join))
    }

    fn build_delete(&self, join: &Join) -> String {
        format!("DELETE {} FROM {}", join.table, self.build_join(join))
    }

    fn has_skip_locked(&self) -> bool {
        *self == Self::Current
    }

    /// MySQL and MariaDB each ignore the other's comment.
    fn add_timeout(&self, select: &str, timeout: Duration) -> String {
        format!(
            "{LOCK_TIMEOUT_PREFIX} = {} FOR */ SELECT /*+ MAX_EXECUTION_TIME({}) */{}",
            timeout.as_secs_f64(),
            timeout.as_millis(),
            select.trim_start_matches("SELECT")
        )
    }

    /// The minimum of `innodb_lock_wait_timeout` is one second, so `LockWait::Timeout` sets a statement timeout.
    fn build_locking_read(&self, select: &str, table: &str, wait: LockWait, _: bool) -> String {
        // With a JSON_TABLE in the query, MySQL requires OF, which MariaDB does not support.
        let select = format!("{select} FOR UPDATE /*!80001 OF {table} */");
        match wait {
            LockWait::SkipLocked => format!("{select} SKIP LOCKED"),
            LockWait::SessionDefault => select,
            LockWait::Timeout(timeout) => self.add_timeout(&select, timeout),
        }
    }

    fn has_lock_timeout(&self, sql: &str) -> bool {
        sql.starts_with(LOCK_TIMEOUT_PREFIX)
    }

    fn get_long_lock_timeout_sql(&self) -> &'static str {
        "SET SESSION innodb_lock_wait_timeout = 10"
    }

    fn build_on_conflict(&self, _: &str, set: &str) -> String {
        format!("ON DUPLICATE KEY UPDATE {set}")
    }

    fn build_inserted_value(&self, column: &str) -> String {
        format!("VALUES({column})")
    }

    fn build_insert_ignore(&self, into: &str) -> String {
        format!("INSERT IGNORE INTO {into}")
    }
}

fn build_table_condition(params: &mut Params, schema: Option<&str>, table: &str) -> String {
    format!("table_schema = COALESCE({}, DATABASE()) AND table_name = {}", params.text(schema), params.text(table))
}

fn get_error_number(error: &dyn sqlx::error::DatabaseError) -> u16 {
    error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>().map_or(0, |error| error.number())
}
