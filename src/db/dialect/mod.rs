//! The SQL that differs between the databases.

#[cfg(feature = "mysql")]
pub mod mysql;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "sqlite")]
pub mod sqlite;
mod types;

use std::time::Duration;

pub use types::TypeConversion;

use super::{Cells, Engine, Join, LockWait, Params, Row, SqlType};
use crate::domain::zone::Zone;
use crate::{Fault, Result};

/// Any earlier time is a sentinel for "unset": a zero date, a type's minimum, or the Unix epoch in any zone,
/// even with a payment window added to it.
const MIN_TIME: &str = "'1971-01-01'";

pub trait Dialect: TypeConversion + std::fmt::Debug + Sync {
    fn get_engine(&self) -> Engine;
    fn classify_error(&self, error: &dyn sqlx::error::DatabaseError) -> Fault;

    /// A query for the server's version.
    fn get_version_query(&self) -> &'static str;
    /// The minimum supported version, if `version` is below it.
    fn get_unmet_min_version(&self, version: &str) -> Option<&'static str>;
    /// The dialect of a server of `version`, if it is not this one.
    fn get_version_dialect(&self, _version: &str) -> Option<&'static dyn Dialect> {
        None
    }
    /// Rewrites what the server lacks in one of the engine's schema files.
    fn adapt_schema(&self, sql: &str) -> String {
        sql.into()
    }

    /// Begins a READ COMMITTED transaction in `zone`. The server ends it if the worker stalls.
    fn build_begin(&self, zone: Option<Zone>) -> String;
    /// The same for a transaction that only reads.
    fn build_begin_read(&self, zone: Option<Zone>) -> String {
        self.build_begin(zone)
    }
    fn build_end(&self, command: &str) -> String {
        command.into()
    }
    /// Begins a transaction around `Conn::describe`, if the server needs settings that only a transaction can scope.
    fn get_begin_describe_sql(&self) -> Option<&'static str> {
        None
    }
    /// A query for the session's zone.
    fn get_zone_query(&self) -> Option<&'static str>;
    fn format_zone(&self, zone: Zone) -> String {
        zone.get_name().into()
    }
    fn build_set_zone(&self, _zone: &str) -> String {
        String::new()
    }

    /// Two scripts, between which a caller's transaction gets an error wherever a policy would hide rows.
    fn get_row_security_guard(&self) -> Option<(&'static str, &'static str)> {
        None
    }

    fn format_placeholder(&self, position: usize) -> String {
        format!("${position}")
    }
    fn quote_identifier(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }
    /// Binds `columns` as a derived table named [`ROWS`](super::ROWS). The SQL has a few forms at most, for any
    /// row count. `first_index` is the index of the first row, which is zero if the dialect has `SKIP LOCKED`.
    fn bind_rows(&self, params: &mut Params, columns: Vec<Cells>, first_index: usize) -> String;

    /// A query with one row per index column of `table`, in order: index name, 1 for the primary key, column name.
    fn build_indexes_query(&self, params: &mut Params, schema: Option<&str>, table: &str) -> String;
    /// A query for the names of all of the database's tables.
    fn get_tables_query(&self) -> &'static str;
    /// The queries for a [`Catalog`](super::catalog::Catalog), separated by semicolons.
    /// If they have a `:schema` parameter, they run once per schema.
    fn get_catalog_queries(&self) -> &'static str;
    /// A query that returns the reason, if the worker cannot use `table`.
    fn build_incompatibility_query(&self, _params: &mut Params, _schema: Option<&str>, _table: &str) -> Option<String> {
        None
    }

    /// A query for one line of text per column, unique key, trigger, policy and view definition that `names` refer to.
    /// `names` may hold any words, of tables, schemas and columns alike.
    fn build_fingerprint_query(&self, params: &mut Params, names: &[String]) -> String;
    /// A select-list item that yields the current type of `expression` without evaluating it.
    fn build_type_probe(&self, _expression: &str) -> Option<String> {
        None
    }
    /// Decodes the [`Self::build_type_probe`] in `column`. Only the timestamp types are exact.
    fn read_type_probe(&self, row: &Row, column: usize) -> Result<SqlType> {
        Ok(self.resolve_type(row.get_type_name(column), "").kind)
    }

    /// An expression for the server's current time, in microseconds since the epoch.
    fn get_now_micros(&self) -> &'static str;
    /// Converts `time` to microseconds since the epoch. A `SqlType::Timestamp` is interpreted as UTC.
    fn to_micros(&self, time: &str, kind: SqlType) -> String;
    /// A condition that is true if `time` has a zone suffix although its type has no zone, as SQLite text can.
    fn has_zone_suffix(&self, _time: &str) -> String {
        "0".into()
    }
    /// A condition that is true if `time` is null or before `MIN_TIME`.
    fn is_time_unset(&self, time: &str) -> String {
        format!("({time} IS NULL OR {time} < {MIN_TIME})")
    }
    /// The negation of `is_time_unset`, in a form that can use an index on `time`.
    fn is_time_set(&self, time: &str) -> String {
        format!("{time} >= {MIN_TIME}")
    }
    /// The inverse of `to_micros`.
    fn to_timestamp(&self, micros: &str, kind: SqlType) -> String;
    /// A comparison of a time with `micros` that can use an index on the time.
    fn compare_time(&self, time: &str, operator: &str, micros: &str, kind: SqlType) -> String {
        format!("{time} {operator} {}", self.to_timestamp(micros, kind))
    }

    fn build_greatest(&self, left: &str, right: &str) -> String {
        format!("GREATEST({left}, {right})")
    }
    /// A LIMIT clause that makes the planner read the first `row_count` rows from an ordered index.
    fn build_limit(&self, row_count: usize) -> String {
        format!("LIMIT {row_count}")
    }
    /// Follows a table's name, if the planner must be made to read it by `index`.
    fn build_index_hint(&self, _index: &str) -> String {
        String::new()
    }
    fn build_join(&self, join: &Join) -> String {
        format!("{} JOIN {} ON {}", join.rows, join.table, join.on)
    }
    fn build_update(&self, join: &Join, set: &str) -> String {
        format!("UPDATE {} SET {set} FROM {} WHERE {}", join.table, join.rows, join.on)
    }
    fn build_delete(&self, join: &Join) -> String;
    fn has_skip_locked(&self) -> bool {
        true
    }
    /// Makes the server cancel `select` after `timeout`, if the engine has a timeout for one statement.
    fn add_timeout(&self, select: &str, _timeout: Duration) -> String {
        select.into()
    }
    /// Makes `select` a locking read of `table`. With `keeps_key`, foreign keys may still be checked against the rows.
    /// To skip locked rows on every server, use `Conn::fetch_locked` or `Conn::lock_first_rows`.
    fn build_locking_read(&self, select: &str, table: &str, wait: LockWait, keeps_key: bool) -> String;
    /// Whether `sql` is a locking read whose lock timeout is implemented as a statement timeout.
    fn has_lock_timeout(&self, _sql: &str) -> bool {
        false
    }
    /// A statement that sets the transaction's lock timeout. `None` if `build_locking_read` sets it instead.
    fn build_set_lock_timeout(&self, _timeout: Duration) -> Option<String> {
        None
    }
    /// A statement that sets the lock timeout to 10 seconds.
    fn get_long_lock_timeout_sql(&self) -> &'static str;
    /// The clause of an INSERT that updates an existing row. MySQL applies `set` from left to right.
    fn build_on_conflict(&self, key: &str, set: &str) -> String {
        format!("ON CONFLICT ({key}) DO UPDATE SET {set}")
    }
    /// In the `set` of `build_on_conflict`, the value that `column` would have had on insert.
    fn build_inserted_value(&self, column: &str) -> String {
        format!("excluded.{column}")
    }
    /// An INSERT that affects no row if the key exists.
    fn build_insert_ignore(&self, into: &str) -> String {
        format!("INSERT INTO {into} ON CONFLICT DO NOTHING")
    }
}

/// Binds `names` for an IN list.
fn bind_names(params: &mut Params, names: &[String]) -> String {
    names.iter().map(|name| params.text(&**name)).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_below_the_minimum_version_are_unsupported() {
        for (version, expected) in [
            ("5.6.51", Some("MySQL 5.7.20")),
            ("5.7.19", Some("MySQL 5.7.20")),
            ("5.7.44-log", None),
            ("8.0.36", None),
            ("8.4.3", None),
            ("10.5.23-MariaDB", Some("MariaDB 10.6.20")),
            ("10.6.19-MariaDB", Some("MariaDB 10.6.20")),
            ("10.6.20-MariaDB", None),
            ("10.9.8-MariaDB", Some("MariaDB 10.11.10")),
            ("10.11.6-MariaDB-0+deb12u1", Some("MariaDB 10.11.10")),
            ("10.11.10-MariaDB", None),
            ("11.4.3-MariaDB", Some("MariaDB 11.4.4")),
            ("11.4.4-MariaDB", None),
            ("11.5.2-MariaDB", Some("MariaDB 11.6.2")),
            ("12.0.2-MariaDB", None),
        ] {
            assert_eq!(mysql::MySql::Current.get_unmet_min_version(version), expected, "{version}");
        }
        assert_eq!(postgres::Postgres.get_unmet_min_version("11.22"), Some("PostgreSQL 12"));
        assert_eq!(postgres::Postgres.get_unmet_min_version("18.1 (Debian 18.1-1)"), None);
    }
}
