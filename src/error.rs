//! The crate's error type, and its classification into a [`Fault`], which decides whether to retry.

use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};

use crate::domain::order_id::InvalidId;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. An expected result, such as "out of stock", is an outcome and not an error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is invalid, or does not match the database or the broker. The message names the key.
    #[error("{0}")]
    Config(String),
    /// An argument is invalid.
    #[error("{0}")]
    Input(String),
    /// The shop's rows are inconsistent with the mapping, so nothing was changed.
    #[error("{0}")]
    Data(String),
    /// The database failed or refused a statement.
    #[error("database: {}", format_database_error(error))]
    Database {
        /// The driver's error.
        error: sqlx::Error,
        /// What kind of failure it is.
        fault: Fault,
    },
    /// The broker failed or refused a request.
    #[error("broker: {0}")]
    Broker(lapin::Error),
    /// A server timed out or rejected the request. The request may still have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// A statement exceeded this client-side timeout. It may still have been executed.
    #[error("the database did not answer within {}", humantime::format_duration(*.0))]
    StatementTimeout(std::time::Duration),
    /// The SQL type of the timestamp under this config key has changed since the mapping was validated. Nothing was
    /// changed.
    #[error(
        "{0}: its type has changed since the mapping was validated. A worker revalidates it; a library caller must call `Shop::open` again"
    )]
    SchemaChanged(String),
    /// No queue is bound to the exchange and routing key of a published message.
    #[error(
        "no queue takes messages sent to exchange {exchange:?} with key {key:?}: \
         start the worker, or run `order-release topology --apply`"
    )]
    Unroutable {
        /// Where the message was sent.
        exchange: String,
        /// Its routing key.
        key: String,
    },
}

/// The kind of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// A lock timeout, deadlock or serialization failure. Retry.
    Contention,
    /// The server is unreachable or temporarily unavailable. Retry later.
    Outage,
    /// The address, credentials or settings are wrong.
    Setup,
    /// The account lacks a privilege.
    Forbidden,
    /// A table, queue or exchange does not exist.
    Absent,
    /// The statement does not match the schema.
    Schema,
    /// The statement failed on the rows that it touched.
    Rows,
}

impl Error {
    /// The kind of this error.
    pub fn fault(&self) -> Fault {
        match self {
            Self::Config(_) | Self::Input(_) => Fault::Setup,
            Self::Data(_) => Fault::Rows,
            Self::Database { fault, .. } => *fault,
            Self::Broker(error) => classify_broker_error(error),
            Self::Unavailable(_) | Self::StatementTimeout(_) | Self::SchemaChanged(_) => Fault::Outage,
            Self::Unroutable { .. } => Fault::Absent,
        }
    }

    /// Whether the same request may succeed later with nothing changed.
    pub fn may_pass(&self) -> bool {
        let is_transient = matches!(self.fault(), Fault::Contention | Fault::Outage) || self.is_statement_timeout();
        is_transient && !matches!(self, Self::SchemaChanged(_))
    }

    /// Whether a row-level security policy applies to a table that the statement uses.
    pub(crate) fn is_row_security(&self) -> bool {
        matches!(self, Self::Database { error, .. } if is_row_security(error))
    }

    /// Whether one statement ran too long: the server cancelled it ([`Fault::Rows`]), or the client's timeout elapsed
    /// ([`Fault::Outage`], since the link may be down). A lock timeout is [`Fault::Contention`] instead.
    pub fn is_statement_timeout(&self) -> bool {
        match self {
            Self::StatementTimeout(_) => true,
            Self::Database { error, fault: Fault::Rows } => is_cancelled_by_server(error),
            _ => false,
        }
    }
}

impl From<InvalidId> for Error {
    fn from(error: InvalidId) -> Self {
        Self::Input(error.to_string())
    }
}

impl From<lapin::Error> for Error {
    fn from(error: lapin::Error) -> Self {
        Self::Broker(error)
    }
}

/// Whether `error` reports `statement_timeout`, `max_execution_time` or `max_statement_time`.
pub(crate) fn is_cancelled_by_server(error: &sqlx::Error) -> bool {
    let Some(error) = error.as_database_error() else { return false };
    #[cfg(feature = "mysql")]
    if let Some(error) = error.try_downcast_ref::<sqlx::mysql::MySqlDatabaseError>() {
        // MySQL 5.7 reports a timeout that elapses during a sort as 1028, "Sort aborted".
        return matches!(error.number(), 1028 | 1969 | 3024);
    }
    error.code().is_some_and(|code| code == "57014")
}

/// Omits the line number that the driver appends: it refers to PostgreSQL's source code, not to the user's SQL.
fn format_database_error(error: &sqlx::Error) -> String {
    let message = error.as_database_error().map_or_else(|| error.to_string(), |error| error.message().into());
    match is_row_security(error) {
        true => format!("{message}. Hidden rows could make a release wrong: give this account BYPASSRLS"),
        false => message,
    }
}

/// The SQLSTATE is that of any missing privilege and the message is localized, so the raising routine decides.
fn is_row_security(error: &sqlx::Error) -> bool {
    #[cfg(feature = "postgres")]
    if let Some(error) = error.as_database_error().and_then(|error| error.try_downcast_ref()) {
        return sqlx::postgres::PgDatabaseError::routine(error) == Some("check_enable_rls");
    }
    false
}

fn classify_broker_error(error: &lapin::Error) -> Fault {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(error) => match error.kind() {
            AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => Fault::Forbidden,
            AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND) => Fault::Absent,
            AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => Fault::Schema,
            AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => Fault::Setup,
            _ => Fault::Outage,
        },
        lapin::ErrorKind::IOError(error) => classify_io_error(error),
        _ => Fault::Outage,
    }
}

pub(crate) fn classify_io_error(error: &std::io::Error) -> Fault {
    match error.kind() {
        // This is how rustls reports a certificate that it refuses.
        std::io::ErrorKind::InvalidData => Fault::Setup,
        _ => Fault::Outage,
    }
}

/// Fails with [`Error::Unavailable`] if `future`, a request to `server`, is still pending after `timeout`.
pub(crate) async fn with_timeout<T>(
    timeout: std::time::Duration,
    server: &str,
    future: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(timeout, future).await.unwrap_or_else(|_| {
        let timeout = humantime::format_duration(timeout);
        Err(Error::Unavailable(format!("the {server} did not answer within {timeout}")))
    })
}
