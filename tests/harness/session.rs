//! A plain SQL connection to any engine. All values are returned as text.

use std::str::FromStr;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ColumnIndex, Connection, Decode, MySqlConnection, PgConnection, Row, SqliteConnection};

use super::TIMEOUT;

/// Dropping a session rolls back its open transaction.
pub enum Session {
    Postgres(PgConnection),
    Mysql(MySqlConnection),
    Sqlite(SqliteConnection),
}

impl Session {
    pub async fn connect(url: &str) -> sqlx::Result<Self> {
        Ok(if url.starts_with("postgres") {
            // PgBouncer refuses this start-up parameter.
            let options = sqlx::postgres::PgConnectOptions::from_str(url)?.extra_float_digits(None);
            Self::Postgres(PgConnection::connect_with(&options).await?)
        } else if url.starts_with("mysql") {
            Self::Mysql(MySqlConnection::connect(url).await?)
        } else {
            let options = SqliteConnectOptions::from_str(url)?.create_if_missing(true).busy_timeout(TIMEOUT);
            Self::Sqlite(SqliteConnection::connect_with(&options).await?)
        })
    }

    /// Runs one or more statements. A null reads as `NULL`.
    pub async fn try_query_rows(&mut self, sql: &str) -> sqlx::Result<Vec<Vec<String>>> {
        let sql = sqlx::raw_sql(AssertSqlSafe(sql.to_owned()));
        match self {
            Self::Postgres(connection) => rows_to_text(&sql.fetch_all(connection).await?),
            Self::Mysql(connection) => rows_to_text(&sql.fetch_all(connection).await?),
            Self::Sqlite(connection) => rows_to_text(&sql.fetch_all(connection).await?),
        }
    }

    pub async fn query_rows(&mut self, sql: &str) -> Vec<Vec<String>> {
        let rows = self.try_query_rows(sql).await;
        rows.unwrap_or_else(|error| panic!("{error}\nin: {sql:.2000}"))
    }

    pub async fn execute(&mut self, sql: &str) {
        self.query_rows(sql).await;
    }

    pub async fn commit(mut self) {
        self.execute("COMMIT").await;
    }

    pub async fn rollback(mut self) {
        self.execute("ROLLBACK").await;
    }
}

fn rows_to_text<R: Row>(rows: &[R]) -> sqlx::Result<Vec<Vec<String>>>
where
    usize: ColumnIndex<R>,
    String: for<'r> Decode<'r, R::Database>,
{
    let cell = |row: &R, column: usize| {
        let text: Option<String> = row.try_get_unchecked(column)?;
        Ok(text.unwrap_or_else(|| "NULL".to_owned()))
    };
    rows.iter().map(|row| (0..row.len()).map(|column| cell(row, column)).collect()).collect()
}
