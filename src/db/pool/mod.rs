//! The connection pool. sqlx's own pool costs a round trip per checkout, and can hang on an unresponsive connection.

mod session;
mod shared;
mod tls;

use std::str::FromStr;
use std::time::Duration;

use deadpool::managed::{self, Metrics, QueueMode, RecycleError, RecycleResult};
use secrecy::ExposeSecret;
use sqlx::ConnectOptions;

use super::driver::{classify_sqlx_error, for_each_driver};
use super::{Conn, Dialect, Driver, Namespace};
use crate::config::DatabaseConfig;
use crate::domain::zone::Zone;
use crate::error::with_timeout;
use crate::{Error, Result};

use session::Session;
pub use shared::{Permits, SharedPools};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Firewalls drop idle connections without notifying either end.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub type Pool = managed::Pool<ConnectionManager>;
pub type Pooled = managed::Object<ConnectionManager>;

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    /// The connections that probe for row locks on MySQL 5.7. Transactions wait for them, so they cannot share `pool`.
    probe_pool: Pool,
    /// The engine's default dialect. Only a [`Conn`] has that of the server's version.
    pub dialect: &'static dyn Dialect,
    pub namespace: Namespace,
    pub(super) precondition: Option<std::sync::Arc<Precondition>>,
    pub(super) zone: Option<Zone>,
    /// `None` unless `pool` is shared with other pipelines.
    quota: Option<std::sync::Arc<shared::Quota>>,
}

/// A condition that each transaction from [`Database::begin`] checks first.
pub struct Precondition {
    /// Builds a query that returns a row if the condition is violated.
    pub build_query: Box<dyn Fn(&mut super::Params) -> String + Send + Sync>,
    pub error_message: String,
}

#[derive(Clone)]
pub enum ConnectionManager {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgConnectOptions),
    #[cfg(feature = "mysql")]
    MySql(sqlx::mysql::MySqlConnectOptions),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteConnectOptions),
}

pub struct Connection {
    inner: DriverConnection,
    pub(super) session: Session,
}

enum DriverConnection {
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgConnection),
    #[cfg(feature = "mysql")]
    MySql(sqlx::MySqlConnection),
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::SqliteConnection),
}

impl Database {
    /// Opens no connection yet. With `create`, the first connection creates a missing SQLite file.
    pub fn new(config: &DatabaseConfig, namespace: Namespace, zone: Option<Zone>, create: bool) -> Result<Self> {
        let to_config_error = |problem: String| Error::Config(format!("database.url (DATABASE_URL) {problem}"));
        let url = config
            .url
            .as_ref()
            .ok_or_else(|| {
                to_config_error("is not set. Set it to a URL such as postgres://user:password@host/shop".into())
            })?
            .expose_secret();
        let manager = ConnectionManager::parse(url, create).map_err(to_config_error)?;
        let dialect = manager.get_dialect();
        // SQLite has one writer at a time, and a queue in the pool is fairer than its busy loop.
        let size = if dialect.get_engine() == super::Engine::Sqlite { 1 } else { config.connections.get() };
        let [pool, probe_pool] = [manager.clone(), manager].map(|manager| {
            Pool::builder(manager)
                .max_size(size.into())
                .queue_mode(QueueMode::Lifo)
                .build()
                .expect("no timeouts are set")
        });
        Ok(Self { pool, probe_pool, dialect, namespace, precondition: None, zone, quota: None })
    }

    pub fn with_precondition(self, precondition: Option<Precondition>) -> Self {
        Self { precondition: precondition.map(Into::into), ..self }
    }

    /// Whether the URL names a SQLite file that does not exist, in a directory that does.
    pub fn is_file_missing(&self) -> bool {
        #[cfg(feature = "sqlite")]
        #[allow(irrefutable_let_patterns, reason = "SQLite may be the only feature")]
        if let ConnectionManager::Sqlite(options) = self.pool.manager() {
            let file = options.get_filename();
            return !file.exists() && file.with_file_name(".").exists();
        }
        false
    }

    /// Whether the URL or the environment makes the driver verify the server's certificate, and its host name.
    pub fn get_tls_verification(&self) -> (bool, bool) {
        tls::get_verification(self.pool.manager())
    }

    /// A connection for single statements on the worker's own tables.
    pub async fn connect(&self) -> Result<Conn<'static>> {
        let mut conn = match &self.quota {
            Some(quota) => quota.take_connection(self).await?,
            None => Conn::take_from_pool(&self.pool, self.namespace.clone()).await?,
        };
        conn.probe_pool = (!conn.dialect.has_skip_locked()).then(|| self.probe_pool.clone());
        Ok(conn)
    }
}

impl ConnectionManager {
    fn parse(url: &str, create: bool) -> Result<Self, String> {
        let describe_malformed = |_| "is malformed. Percent-encode any of @ : / ? # % in the password".to_owned();
        tls::check_parameters(url)?;
        match url.split(':').next().unwrap_or_default() {
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                let options = sqlx::postgres::PgConnectOptions::from_str(url).map_err(describe_malformed)?;
                // PgBouncer refuses the start-up parameter for float digits.
                let options = options.application_name("order-release").extra_float_digits(None);
                Ok(Self::Postgres(options.disable_statement_logging()))
            }
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => {
                let options = sqlx::mysql::MySqlConnectOptions::from_str(url).map_err(describe_malformed)?;
                if options.get_database().is_none() {
                    return Err("names no database, as in mysql://user:password@host/shop".into());
                }
                Ok(Self::MySql(options.pipes_as_concat(false).disable_statement_logging()))
            }
            #[cfg(feature = "sqlite")]
            "sqlite" if url.contains(":memory:") || url.contains("mode=memory") => {
                Err("names an in-memory database. It must name a file, as in sqlite://shop.db".into())
            }
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                let options = sqlx::sqlite::SqliteConnectOptions::from_str(url).map_err(describe_malformed)?;
                // The journal mode is stored in the file, so a read-only command must not set it.
                let options = match create {
                    true => options.create_if_missing(true).journal_mode(sqlx::sqlite::SqliteJournalMode::Wal),
                    false => options,
                };
                Ok(Self::Sqlite(options.disable_statement_logging()))
            }
            _ => Err("must start with postgres://, mysql:// or sqlite://".into()),
        }
    }

    fn get_dialect(&self) -> &'static dyn Dialect {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => &super::dialect::postgres::Postgres,
            #[cfg(feature = "mysql")]
            Self::MySql(_) => &super::dialect::mysql::MySql::Current,
            #[cfg(feature = "sqlite")]
            Self::Sqlite(_) => &super::dialect::sqlite::Sqlite,
        }
    }

    async fn open(&self) -> sqlx::Result<Connection> {
        let (session, inner) = match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(options) => (Session::default(), DriverConnection::Postgres(options.connect().await?)),
            #[cfg(feature = "mysql")]
            Self::MySql(options) => {
                let mut connection = options.connect().await?;
                (Session::start_mysql(options.clone(), &mut connection).await?, DriverConnection::MySql(connection))
            }
            #[cfg(feature = "sqlite")]
            Self::Sqlite(options) => {
                let mut connection = options.connect().await?;
                (Session::start_sqlite(&mut connection).await?, DriverConnection::Sqlite(connection))
            }
        };
        Ok(Connection { inner, session })
    }
}

impl managed::Manager for ConnectionManager {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection> {
        let open = async { self.open().await.map_err(|error| classify_sqlx_error(self.get_dialect(), error)) };
        with_timeout(CONNECT_TIMEOUT, "database", open).await
    }

    async fn recycle(&self, _: &mut Connection, metrics: &Metrics) -> RecycleResult<Error> {
        if metrics.last_used() < IDLE_TIMEOUT { Ok(()) } else { Err(RecycleError::message("idle")) }
    }
}

impl Connection {
    pub fn as_driver(&mut self) -> Driver<'_> {
        for_each_driver!(&mut self.inner, DriverConnection(connection) => connection.into())
    }
}
