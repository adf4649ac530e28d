//! The server session of a pooled connection: its settings, its packet limit, and statement cancellation.

use crate::db::Dialect;

#[derive(Default)]
pub struct Session {
    /// `None` if the server's version has the driver's default dialect.
    pub dialect: Option<&'static dyn Dialect>,
    /// MySQL's `max_allowed_packet`. The server closes the connection on a larger statement.
    pub max_statement_bytes: Option<usize>,
    /// `None` on PostgreSQL, which cancels the statement when it detects the closed connection.
    canceller: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl Session {
    /// Cancels the running statement, on a best-effort basis.
    pub fn cancel_statement(&mut self) {
        if let Some(cancel) = self.canceller.take() {
            cancel();
        }
    }

    #[cfg(feature = "mysql")]
    pub(super) async fn start_mysql(
        options: sqlx::mysql::MySqlConnectOptions,
        connection: &mut sqlx::MySqlConnection,
    ) -> sqlx::Result<Self> {
        use sqlx::Row;

        use super::{CONNECT_TIMEOUT, Driver};
        use crate::db::dialect::mysql::{MySql, SESSION_SETTINGS, V57_SESSION_SETTINGS};

        // After a restart or a failover an id can belong to another session, but not with the same client port.
        const IDENTITY: &str = "SELECT CONCAT(id, ' ', HEX(host)) FROM information_schema.processlist WHERE id =";
        let sql = format!(
            "{SESSION_SETTINGS}; SELECT @@max_allowed_packet, CONNECTION_ID(), ({IDENTITY} CONNECTION_ID()), VERSION()"
        );
        let rows = sqlx::Executor::fetch_all(&mut *connection, sqlx::raw_sql(sqlx::AssertSqlSafe(sql))).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        let (max_bytes, id): (u64, u64) = (row.try_get_unchecked(0)?, row.try_get_unchecked(1)?);
        let identity: Option<String> = row.try_get_unchecked(2)?;
        let dialect = MySql::Current.get_version_dialect(row.try_get_unchecked(3)?);
        if dialect.is_some() {
            Driver::from(connection).execute_script(V57_SESSION_SETTINGS.into()).await?;
        }
        let kill = move || async move {
            let mut other = sqlx::ConnectOptions::connect(&options).await?;
            let rows = Driver::from(&mut other).fetch_unprepared(format!("{IDENTITY} {id}")).await?;
            if rows.iter().any(|row| row.text(0).ok() == identity.as_deref()) {
                Driver::from(&mut other).execute_script(format!("KILL QUERY {id}")).await?;
            }
            Ok::<_, sqlx::Error>(())
        };
        let canceller = move || {
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(async move { tokio::time::timeout(CONNECT_TIMEOUT, kill()).await });
            }
        };
        Ok(Self { dialect, max_statement_bytes: Some(max_bytes as usize), canceller: Some(Box::new(canceller)) })
    }

    #[cfg(feature = "sqlite")]
    pub(super) async fn start_sqlite(connection: &mut sqlx::SqliteConnection) -> sqlx::Result<Self> {
        use std::sync::Arc;
        use std::sync::atomic::{AtomicBool, Ordering};

        const INSTRUCTIONS_PER_CHECK: i32 = 100_000;
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = is_cancelled.clone();
        connection
            .lock_handle()
            .await?
            .set_progress_handler(INSTRUCTIONS_PER_CHECK, move || !flag.load(Ordering::Relaxed));
        let canceller = move || is_cancelled.store(true, Ordering::Relaxed);
        Ok(Self { canceller: Some(Box::new(canceller)), ..Self::default() })
    }
}
