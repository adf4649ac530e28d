//! A pooled connection, or one borrowed from a library caller.

mod describe;
mod locking;

use std::time::Duration;

use deadpool::managed::PoolError;
use tokio::time::error::Elapsed;

use super::driver::classify_sqlx_error;
use super::params::Value;
use super::pool::{Permits, Pool, Pooled};
use super::{Dialect, Driver, Engine, Namespace, Params, Row};
use crate::error::is_cancelled_by_server;
use crate::{Error, Fault, Result};

/// The default statement timeout. It is the only way to detect an unresponsive connection.
pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(20);

/// An upper bound on what the protocol adds to each bound value, its share of the packet header included.
const VALUE_OVERHEAD_BYTES: usize = 32;

pub struct Conn<'a> {
    handle: Handle<'a>,
    /// Declared after `handle`, so that the connection is back in a shared pool before these are released.
    pub(super) permits: Option<Permits>,
    pub dialect: &'static dyn Dialect,
    pub namespace: Namespace,
    /// The client-side timeout of each statement.
    pub statement_timeout: Duration,
    /// A statement was sent and its response has not been read.
    is_statement_running: bool,
    pub(super) is_broken: bool,
    pub(super) in_transaction: bool,
    /// The scripts to run before and after each statement on a caller's connection.
    row_security_guard: Option<(&'static str, &'static str)>,
    /// Both are used only by the replacement of `SKIP LOCKED`.
    pub(super) probe_pool: Option<Pool>,
    held_rows: locking::HeldRows,
}

enum Handle<'a> {
    Pooled(Option<Pooled>),
    Borrowed(Driver<'a>),
}

impl<'a> Conn<'a> {
    pub(super) async fn take_from_pool(pool: &Pool, namespace: Namespace) -> Result<Self> {
        let mut pooled = pool.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            other => Error::Unavailable(other.to_string()),
        })?;
        let dialect = pooled.session.dialect.unwrap_or_else(|| pooled.as_driver().get_dialect());
        Ok(Self::new(Handle::Pooled(Some(pooled)), dialect, namespace, STATEMENT_TIMEOUT))
    }

    /// Wraps a caller's connection. It has no client-side timeout, so only the caller's settings apply.
    /// Its `dialect` is the engine's default, until it is set to that of the server's version.
    pub fn from_driver(driver: Driver<'a>, namespace: Namespace) -> Self {
        let dialect = driver.get_dialect();
        Self::new(Handle::Borrowed(driver), dialect, namespace, Duration::MAX)
    }

    fn new(
        handle: Handle<'a>,
        dialect: &'static dyn Dialect,
        namespace: Namespace,
        statement_timeout: Duration,
    ) -> Self {
        Self {
            handle,
            permits: None,
            dialect,
            namespace,
            statement_timeout,
            is_statement_running: false,
            is_broken: false,
            in_transaction: false,
            row_security_guard: None,
            probe_pool: None,
            held_rows: Default::default(),
        }
    }

    /// Returns `None`, and closes the connection, if it was opened before `min_opened_at`.
    pub(super) fn close_if_older(mut self, min_opened_at: Option<std::time::Instant>) -> Option<Self> {
        let is_older = |pooled: &Pooled| Some(Pooled::metrics(pooled).created) < min_opened_at;
        self.is_broken = matches!(&self.handle, Handle::Pooled(Some(pooled)) if is_older(pooled));
        (!self.is_broken).then_some(self)
    }

    pub fn params(&self) -> Params {
        Params { dialect: self.dialect, namespace: self.namespace.clone(), values: Vec::new(), bound_rows: None }
    }

    /// Makes each later statement fail if row-level security would hide rows, as in every [`super::Transaction`].
    /// On a caller's connection, the setting is restored after each statement, so the caller's policies still apply.
    pub fn reject_hidden_rows(&mut self) {
        if let Handle::Borrowed(_) = self.handle {
            self.row_security_guard = self.dialect.get_row_security_guard();
        }
    }

    /// The size of the largest statement that the server accepts, with its values.
    pub fn get_max_statement_bytes(&self) -> usize {
        match &self.handle {
            Handle::Pooled(Some(pooled)) => pooled.session.max_statement_bytes.unwrap_or(usize::MAX),
            _ => usize::MAX,
        }
    }

    pub async fn fetch(&mut self, sql: String, params: Params) -> Result<Vec<Row>> {
        let has_lock_timeout = self.dialect.has_lock_timeout(&sql);
        // Outside a transaction, as when a mapping is validated, only a table lock can block a read.
        let is_standalone = matches!(self.handle, Handle::Pooled(_)) && !self.in_transaction;
        let standalone_sql = (is_standalone && self.dialect.get_engine() != Engine::Sqlite).then(|| sql.clone());
        let rows = self.fetch_unclassified(sql, params).await;
        rows.map_err(|error| match classify_lock_timeout(error, has_lock_timeout) {
            error if let Some(sql) = &standalone_sql => add_statement_to_lock_error(error, sql),
            error => error,
        })
    }

    /// Leaves an elapsed [`Dialect::add_timeout`] a statement timeout, which differs from a deadlock.
    async fn fetch_unclassified(&mut self, sql: String, params: Params) -> Result<Vec<Row>> {
        self.enter_statement(&params).await?;
        let (timeout, driver) = self.start_request();
        let result = tokio::time::timeout(timeout, driver.fetch(sql, params.values)).await;
        let rows = self.finish_request(result)?;
        self.leave_statement().await.map(|()| rows)
    }

    /// For statements that cannot be prepared, such as `SHOW WARNINGS`. Read every column as text.
    pub async fn fetch_unprepared(&mut self, sql: &str) -> Result<Vec<Row>> {
        let (timeout, driver) = self.start_request();
        let result = tokio::time::timeout(timeout, driver.fetch_unprepared(sql.into())).await;
        self.finish_request(result)
    }

    /// The only row of a query that always has one.
    pub async fn fetch_one(&mut self, sql: String, params: Params) -> Result<Row> {
        let row = self.fetch(sql, params).await?.pop();
        row.ok_or(Error::Database { error: sqlx::Error::RowNotFound, fault: Fault::Absent })
    }

    /// Returns the number of rows that the statement matched.
    pub async fn execute(&mut self, sql: String, params: Params) -> Result<u64> {
        self.enter_statement(&params).await?;
        let (timeout, driver) = self.start_request();
        let result = tokio::time::timeout(timeout, driver.execute(sql, params.values)).await;
        let row_count = self.finish_request(result)?;
        self.leave_statement().await.map(|()| row_count)
    }

    /// Runs statements without values, in one round trip.
    pub async fn execute_script(&mut self, sql: String) -> Result<()> {
        let has_lock_timeout = self.dialect.has_lock_timeout(&sql);
        let (timeout, driver) = self.start_request();
        let result = tokio::time::timeout(timeout, driver.execute_script(sql)).await;
        self.finish_request(result).map_err(|error| classify_lock_timeout(error, has_lock_timeout))
    }

    /// Sets the lock timeout for the rest of the transaction. Returns false if the engine has no such setting.
    pub async fn set_lock_timeout(&mut self, timeout: Duration) -> Result<bool> {
        match self.dialect.build_set_lock_timeout(timeout) {
            Some(sql) => self.execute_script(sql).await.map(|()| true),
            None => Ok(false),
        }
    }

    pub fn as_driver(&mut self) -> Driver<'_> {
        match &mut self.handle {
            Handle::Pooled(pooled) => pooled.as_mut().expect("it is only taken on drop").as_driver(),
            Handle::Borrowed(driver) => driver.reborrow(),
        }
    }

    /// Checks the size of `params`, and runs the first script of `row_security_guard`.
    /// An oversized statement is a `Fault::Rows`, so that its batch is bisected instead of retried indefinitely.
    async fn enter_statement(&mut self, params: &Params) -> Result<()> {
        let get_size = |value: &Value| match value {
            Value::Text(Some(text)) => text.len(),
            Value::Bytes(bytes) => bytes.len(),
            _ => 0,
        };
        let size = params.values.iter().map(|value| get_size(value) + VALUE_OVERHEAD_BYTES).sum::<usize>();
        let max_size = self.get_max_statement_bytes();
        if size > max_size {
            return Err(Error::Data(format!(
                "a statement of {size} bytes exceeds the server's max_allowed_packet of {max_size}: raise that setting"
            )));
        }
        match self.row_security_guard {
            Some((before, _)) => self.execute_script(before.into()).await,
            None => Ok(()),
        }
    }

    /// Runs the second script of `row_security_guard`. After an error, the caller's rollback has that effect.
    async fn leave_statement(&mut self) -> Result<()> {
        match self.row_security_guard {
            Some((_, after)) => self.execute_script(after.into()).await,
            None => Ok(()),
        }
    }

    fn start_request(&mut self) -> (Duration, Driver<'_>) {
        (self.is_statement_running, self.is_broken) = (true, true);
        (self.statement_timeout, self.as_driver())
    }

    fn finish_request<T>(&mut self, result: Result<sqlx::Result<T>, Elapsed>) -> Result<T> {
        self.is_statement_running = result.is_err();
        let result = result.map_err(|_| Error::StatementTimeout(self.statement_timeout));
        let result = result.and_then(|result| result.map_err(|error| classify_sqlx_error(self.dialect, error)));
        self.is_broken = result.as_ref().is_err_and(|error| error.fault() == Fault::Outage);
        if let (true, Handle::Pooled(Some(pooled))) = (self.is_broken, &self.handle) {
            // Discard the idle connections: they go to the same server, which may have failed over.
            drop(Pooled::pool(pooled).map(|pool| pool.retain(|_, _| false)));
        }
        result
    }
}

/// MySQL implements a lock timeout as a statement timeout, so with `has_lock_timeout` that error is contention.
fn classify_lock_timeout(error: Error, has_lock_timeout: bool) -> Error {
    match error {
        Error::Database { error, .. } if has_lock_timeout && is_cancelled_by_server(&error) => {
            Error::Database { error, fault: Fault::Contention }
        }
        error => error,
    }
}

/// The servers' lock timeout errors name no table, so this adds the statement.
fn add_statement_to_lock_error(error: Error, sql: &str) -> Error {
    match error.fault() {
        Fault::Contention => Error::Unavailable(format!("a table of `{:.200}` is locked ({error})", sql.trim())),
        _ => error,
    }
}

impl Drop for Conn<'_> {
    /// Closes a broken connection or one with an open transaction, instead of returning it to the pool.
    fn drop(&mut self) {
        if let (true, Handle::Pooled(pooled)) = (self.is_broken || self.in_transaction, &mut self.handle) {
            let connection = pooled.take().map(Pooled::take);
            if let Some(mut connection) = connection.filter(|_| self.is_statement_running) {
                connection.session.cancel_statement();
            }
        }
    }
}
