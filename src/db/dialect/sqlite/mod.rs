//! SQLite. A write transaction locks the whole database, so there are no row locks.

mod types;

use super::{MIN_TIME, bind_names};
use crate::Fault;
use crate::db::{Cells, Dialect, Engine, Join, LockWait, Params, ROWS, SqlType};
use crate::domain::zone::Zone;

#[derive(Debug)]
pub struct Sqlite;

impl Dialect for Sqlite {
    fn get_engine(&self) -> Engine {
        Engine::Sqlite
    }

    fn classify_error(&self, error: &dyn sqlx::error::DatabaseError) -> Fault {
        let code: u32 = error.code().and_then(|code| code.parse().ok()).unwrap_or(0);
        match code & 0xff {
            5 | 6 => Fault::Contention,
            14 | 26 => Fault::Setup,
            7..=11 | 13 | 15 => Fault::Outage,
            1 if error.message().starts_with("no such table") => Fault::Absent,
            1 if error.message().starts_with("no such") => Fault::Schema,
            _ => Fault::Rows,
        }
    }

    fn get_version_query(&self) -> &'static str {
        "SELECT sqlite_version()"
    }

    /// The library is compiled in.
    fn get_unmet_min_version(&self, _: &str) -> Option<&'static str> {
        None
    }

    fn build_begin(&self, _: Option<Zone>) -> String {
        "BEGIN IMMEDIATE".into()
    }

    fn build_begin_read(&self, _: Option<Zone>) -> String {
        "BEGIN".into()
    }

    fn get_zone_query(&self) -> Option<&'static str> {
        None
    }

    fn bind_rows(&self, params: &mut Params, columns: Vec<Cells>, _: usize) -> String {
        let cells: String = (0..columns.len()).map(|n| format!(", value ->> {n} AS c{n}_")).collect();
        format!("(SELECT key + 1 AS n_{cells} FROM json_each({})) AS {ROWS}", params.bind_json(&columns))
    }

    fn build_indexes_query(&self, params: &mut Params, _: Option<&str>, table: &str) -> String {
        let table = params.text(table);
        format!(
            "SELECT '', 1, name, pk FROM pragma_table_info({table}) WHERE pk > 0 UNION ALL \
             SELECT i.name, 0, c.name, c.seqno FROM pragma_index_list({table}) i, pragma_index_info(i.name) c \
             ORDER BY 1, 4"
        )
    }

    fn get_catalog_queries(&self) -> &'static str {
        include_str!("catalog.sql")
    }

    fn get_tables_query(&self) -> &'static str {
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    }

    fn build_fingerprint_query(&self, params: &mut Params, names: &[String]) -> String {
        format!(
            "SELECT sql FROM sqlite_schema WHERE tbl_name COLLATE NOCASE IN ({}) AND sql NOT LIKE 'CREATE INDEX%'",
            bind_names(params, names)
        )
    }

    fn get_now_micros(&self) -> &'static str {
        "CAST(round(unixepoch('now', 'subsec') * 1000) AS INTEGER) * 1000"
    }

    fn to_micros(&self, time: &str, _: SqlType) -> String {
        format!("CAST(round(unixepoch({time}, 'subsec') * 1000) AS INTEGER) * 1000")
    }

    fn has_zone_suffix(&self, time: &str) -> String {
        format!("({time} GLOB '*[Zz]' OR {time} GLOB '*[+-][0-9][0-9]:[0-9][0-9]')")
    }

    fn is_time_unset(&self, time: &str) -> String {
        format!("COALESCE(julianday({time}), 0) < julianday({MIN_TIME})")
    }

    fn is_time_set(&self, time: &str) -> String {
        format!("julianday({time}) >= julianday({MIN_TIME})")
    }

    fn to_timestamp(&self, micros: &str, _: SqlType) -> String {
        format!("strftime('%Y-%m-%d %H:%M:%f', {micros} / 1e6, 'unixepoch')")
    }

    fn compare_time(&self, time: &str, operator: &str, micros: &str, _: SqlType) -> String {
        format!("julianday({time}) {operator} julianday({micros} / 1e6, 'unixepoch')")
    }

    fn build_greatest(&self, left: &str, right: &str) -> String {
        format!("max({left}, {right})")
    }

    fn build_join(&self, join: &Join) -> String {
        format!("{} CROSS JOIN {} ON {}", join.rows, join.table, join.on)
    }

    fn build_delete(&self, join: &Join) -> String {
        format!("DELETE FROM {0} WHERE rowid IN (SELECT {0}.rowid FROM {1})", join.table, self.build_join(join))
    }

    fn get_long_lock_timeout_sql(&self) -> &'static str {
        "PRAGMA busy_timeout = 10000"
    }

    fn build_locking_read(&self, select: &str, _: &str, _: LockWait, _: bool) -> String {
        select.into()
    }
}
