//! A common interface for sqlx's three drivers.

use sqlx::{AssertSqlSafe, Column, Executor, Row as _, SqlSafeStr, Statement, TypeInfo};

use super::Dialect;
use super::params::{Cells, Value};
use crate::domain::Time;
use crate::{Error, Fault, Result};

/// A borrowed sqlx connection or transaction, of any supported database.
pub enum Driver<'a> {
    /// PostgreSQL.
    #[cfg(feature = "postgres")]
    Postgres(&'a mut sqlx::PgConnection),
    /// MySQL or MariaDB.
    #[cfg(feature = "mysql")]
    MySql(&'a mut sqlx::MySqlConnection),
    /// SQLite.
    #[cfg(feature = "sqlite")]
    Sqlite(&'a mut sqlx::SqliteConnection),
}

pub enum Row {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
    #[cfg(feature = "mysql")]
    MySql(sqlx::mysql::MySqlRow),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteRow),
}

/// Expands `$body` for each driver, with `$inner` bound to that variant's content.
macro_rules! for_each_driver {
    ($value:expr, $enum:ident($inner:ident) => $body:expr) => {
        match $value {
            #[cfg(feature = "postgres")]
            $enum::Postgres($inner) => $body,
            #[cfg(feature = "mysql")]
            $enum::MySql($inner) => $body,
            #[cfg(feature = "sqlite")]
            $enum::Sqlite($inner) => $body,
        }
    };
}
pub(super) use for_each_driver;

/// Array binding, which only the PostgreSQL driver supports.
trait BindArray: sqlx::Database {
    fn bind_array(query: Query<Self>, _cells: Cells) -> Query<Self> {
        query
    }
}

type Query<DB> = sqlx::query::Query<'static, DB, <DB as sqlx::Database>::Arguments>;

macro_rules! impl_driver_from {
    ($feature:literal, $variant:ident, $connection:ty, $row:ty) => {
        #[cfg(feature = $feature)]
        const _: () = {
            impl<'a> From<&'a mut $connection> for Driver<'a> {
                fn from(connection: &'a mut $connection) -> Self {
                    Self::$variant(connection)
                }
            }
            impl<'a> From<&'a mut sqlx::Transaction<'_, sqlx::$variant>> for Driver<'a> {
                fn from(transaction: &'a mut sqlx::Transaction<'_, sqlx::$variant>) -> Self {
                    Self::$variant(transaction)
                }
            }
            impl<'a> From<&'a mut sqlx::pool::PoolConnection<sqlx::$variant>> for Driver<'a> {
                fn from(connection: &'a mut sqlx::pool::PoolConnection<sqlx::$variant>) -> Self {
                    Self::$variant(connection)
                }
            }
            impl From<$row> for Row {
                fn from(row: $row) -> Self {
                    Self::$variant(row)
                }
            }
        };
    };
}

impl_driver_from!("postgres", Postgres, sqlx::PgConnection, sqlx::postgres::PgRow);
impl_driver_from!("mysql", MySql, sqlx::MySqlConnection, sqlx::mysql::MySqlRow);
impl_driver_from!("sqlite", Sqlite, sqlx::SqliteConnection, sqlx::sqlite::SqliteRow);

#[cfg(feature = "postgres")]
impl BindArray for sqlx::Postgres {
    fn bind_array(query: Query<Self>, cells: Cells) -> Query<Self> {
        match cells {
            Cells::Keys(keys) => query.bind(keys),
            Cells::Text(texts) => query.bind(texts),
            Cells::Int(ints) => query.bind(ints),
        }
    }
}
#[cfg(feature = "mysql")]
impl BindArray for sqlx::MySql {}
#[cfg(feature = "sqlite")]
impl BindArray for sqlx::Sqlite {}

/// `sql` is trusted: it holds only the worker's SQL and the operator's mapping. Values are always bound.
fn build_query<DB: BindArray>(sql: String, values: Vec<Value>) -> Query<DB>
where
    for<'q> Option<i64>: sqlx::Encode<'q, DB> + sqlx::Type<DB>,
    for<'q> Option<String>: sqlx::Encode<'q, DB> + sqlx::Type<DB>,
    for<'q> Vec<u8>: sqlx::Encode<'q, DB> + sqlx::Type<DB>,
{
    values.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match value {
        Value::Int(int) => query.bind(int),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
        Value::Array(cells) => DB::bind_array(query, cells),
    })
}

impl Driver<'_> {
    pub(super) fn get_dialect(&self) -> &'static dyn Dialect {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => &super::dialect::postgres::Postgres,
            #[cfg(feature = "mysql")]
            Self::MySql(_) => &super::dialect::mysql::MySql::Current,
            #[cfg(feature = "sqlite")]
            Self::Sqlite(_) => &super::dialect::sqlite::Sqlite,
        }
    }

    pub(crate) fn shrink_buffers(self) {
        for_each_driver!(self, Self(connection) => sqlx::Connection::shrink_buffers(connection))
    }

    pub(super) fn reborrow(&mut self) -> Driver<'_> {
        for_each_driver!(self, Self(connection) => Driver::from(&mut **connection))
    }

    pub(super) async fn fetch(self, sql: String, values: Vec<Value>) -> sqlx::Result<Vec<Row>> {
        for_each_driver!(self, Self(connection) => {
            Ok(connection.fetch_all(build_query(sql, values)).await?.into_iter().map(Row::from).collect())
        })
    }

    pub(super) async fn execute(self, sql: String, values: Vec<Value>) -> sqlx::Result<u64> {
        for_each_driver!(self, Self(connection) => Ok(connection.execute(build_query(sql, values)).await?.rows_affected()))
    }

    pub(super) async fn execute_script(self, sql: String) -> sqlx::Result<()> {
        for_each_driver!(self, Self(connection) => connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).await.map(drop))
    }

    pub(super) async fn fetch_unprepared(self, sql: String) -> sqlx::Result<Vec<Row>> {
        for_each_driver!(self, Self(connection) => {
            Ok(connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?.into_iter().map(Row::from).collect())
        })
    }

    pub(super) async fn describe(self, sql: String) -> sqlx::Result<Vec<(String, String)>> {
        for_each_driver!(self, Self(connection) => {
            let statement = connection.prepare(AssertSqlSafe(sql).into_sql_str()).await?;
            let columns = statement.columns().iter();
            Ok(columns.map(|column| (column.name().into(), column.type_info().name().into())).collect())
        })
    }
}

/// Statements cast the values that they select, so these skip the drivers' type checks.
impl Row {
    pub fn get_optional_int(&self, column: usize) -> Result<Option<i64>> {
        for_each_driver!(self, Self(row) => row.try_get_unchecked(column)).map_err(to_decode_error)
    }

    pub fn get_optional_text(&self, column: usize) -> Result<Option<&str>> {
        for_each_driver!(self, Self(row) => row.try_get_unchecked(column)).map_err(to_decode_error)
    }

    pub fn get_type_name(&self, column: usize) -> &str {
        for_each_driver!(self, Self(row) => row.column(column).type_info().name())
    }

    pub fn get_optional_time(&self, column: usize) -> Result<Option<Time>> {
        Ok(self.get_optional_int(column)?.and_then(Time::from_timestamp_micros))
    }

    pub fn int(&self, column: usize) -> Result<i64> {
        self.get_optional_int(column).map(Option::unwrap_or_default)
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        self.get_optional_text(column).map(Option::unwrap_or_default)
    }

    /// The text of an integer or text column.
    pub(super) fn format_value(&self, column: usize) -> Result<String> {
        match self.get_type_name(column).contains("INT") {
            true => self.int(column).map(|int| int.to_string()),
            false => self.text(column).map(str::to_owned),
        }
    }

    pub fn time(&self, column: usize) -> Result<Time> {
        self.get_optional_time(column).map(Option::unwrap_or_default)
    }

    pub fn flag(&self, column: usize) -> Result<bool> {
        Ok(self.int(column)? != 0)
    }

    /// The index of the bound row that this row was joined to, from [`super::POSITION`] in the first column.
    pub fn get_bound_index(&self) -> Result<usize> {
        Ok(self.int(0)? as usize - 1)
    }
}

fn to_decode_error(error: sqlx::Error) -> Error {
    Error::Database { error, fault: Fault::Rows }
}

pub(super) fn classify_sqlx_error(dialect: &dyn Dialect, error: sqlx::Error) -> Error {
    let fault = match &error {
        sqlx::Error::Database(error) => dialect.classify_error(error.as_ref()),
        sqlx::Error::Io(error) => crate::error::classify_io_error(error),
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => Fault::Setup,
        _ => Fault::Outage,
    };
    Error::Database { error, fault }
}
