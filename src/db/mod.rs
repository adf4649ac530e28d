//! Database access for all engines. Other modules write each statement once,
//! and get the engine-specific parts from a [`Dialect`].

mod bound_rows;
pub mod catalog;
mod connection;
mod dialect;
mod driver;
mod namespace;
mod params;
mod pool;
pub mod template;
mod transaction;

use std::time::Duration;

use crate::domain::stock::Precision;
pub use connection::{Conn, STATEMENT_TIMEOUT};
pub use dialect::Dialect;
pub use driver::{Driver, Row};
pub use namespace::Namespace;
pub use params::{Cells, Params, format_cell};
pub use pool::{Database, Precondition, SharedPools};
pub use transaction::Transaction;

/// The alias of the derived table from [`Params::bind_rows`], and its column with the 1-based row number.
pub const ROWS: &str = "r_";
pub const POSITION: &str = "r_.n_";

/// The lock timeout of a transaction that already holds locks. It is short, because a checkout may be waiting for them.
pub const SUBSEQUENT_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    MySql,
    Sqlite,
}

/// The type of a shop's column. Values are bound as text and cast to it, so they compare exactly.
#[derive(Debug, Clone)]
pub struct ColumnType {
    pub kind: SqlType,
    /// The dialect's type name or cast pattern, for `as_type`.
    pub cast: String,
    pub precision: Precision,
}

impl ColumnType {
    /// Whether this is a SQLite column or expression whose type the driver does not know.
    /// Its kind is `Text`, and the text form of a blob in it is as for `Bytea`.
    pub fn is_dynamic(&self) -> bool {
        self.cast == "NULL"
    }

    pub fn is_binary(&self) -> bool {
        matches!(self.kind, SqlType::Binary | SqlType::VarBinary | SqlType::Bytea)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SqlType {
    Integer,
    Unsigned,
    /// A fixed-point or floating-point number.
    Decimal,
    Text,
    Uuid,
    /// MySQL's `BINARY` and SQLite's `BLOB`. The text form is a UUID for 16 bytes, and otherwise hexadecimal.
    Binary,
    /// MySQL's `VARBINARY` and `BLOB`. The text form is the value if it is printable UTF-8, and otherwise as for `Bytea`.
    VarBinary,
    /// PostgreSQL's `bytea`. The text form is `\x` and hexadecimal.
    Bytea,
    /// A timestamp that identifies an instant.
    TimestampTz,
    /// A local date and time without a zone.
    Timestamp,
}

/// How a locking read handles a row that another transaction has locked.
#[derive(Debug, Clone, Copy)]
pub enum LockWait {
    SkipLocked,
    Timeout(Duration),
    /// Waits for the session's configured lock timeout.
    SessionDefault,
}

/// Bound rows, joined to a table by its key.
#[derive(Clone)]
pub struct Join {
    pub rows: String,
    pub table: String,
    pub on: String,
    /// Whether `on` compares the primary key of `table`.
    pub is_primary_key: bool,
}

impl Join {
    /// Joins the first of `columns` to the primary key `key` of the namespace's `table`.
    pub fn from_worker_table(params: &mut Params, table: &str, key: &str, columns: Vec<Cells>) -> Self {
        let (table, id) = (params.namespace.qualify(table), params.dialect.as_stored_id(&format_cell(0)));
        Self { rows: params.bind_rows(columns), on: format!("{table}.{key} = {id}"), table, is_primary_key: true }
    }
}
