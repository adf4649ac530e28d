//! The RabbitMQ client: connections, topology, consumers and confirmed publishing.

mod budget;
pub mod capabilities;
pub mod connection;
pub mod consumer;
mod frame_filter;
pub mod inspect;
pub mod ownership;
pub mod pool;
pub mod publisher;
pub mod shadow;
pub mod topology;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::try_join_all;
use secrecy::ExposeSecret;

use crate::config::Scalar;
use crate::error::with_timeout;
use crate::{Config, Error, Result};
use connection::{Address, ConsumerConnection};
pub use frame_filter::body_limiter::Body;

/// The timeout of one request to the broker.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);

/// The latest connection that was opened for events. It stays open while a sink has a channel on it.
pub type EventConnection = tokio::sync::Mutex<Weak<lapin::Connection>>;

/// The addresses of one broker or cluster.
pub struct Broker {
    pub addresses: Vec<Address>,
    pub event_connection: Arc<EventConnection>,
    next_index: AtomicUsize,
}

impl Broker {
    pub fn new(config: &Config) -> Result<Self> {
        let broker = &config.broker;
        if !broker.enabled {
            return Err(Error::Config("broker.enabled is false, but this operation needs a broker".into()));
        }
        let read_ca_file = |path: &std::path::PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|error| Error::Config(format!("broker.ca_file: {}: {error}", path.display())))
        };
        let ca_certificate = broker.ca_file.as_ref().map(read_ca_file).transpose()?;
        // A password may contain a comma, so only a comma before a URL scheme separates addresses.
        let urls = broker.url.expose_secret().replace(", ", ",").replace(",amqp", "\namqp");
        let addresses = urls.split('\n').map(|url| Address::parse(url, ca_certificate.clone()));
        Ok(Self {
            addresses: addresses.collect::<Result<_>>()?,
            event_connection: Arc::default(),
            next_index: AtomicUsize::new(0),
        })
    }

    /// Whether both have an address of the same virtual host on the same node.
    pub fn shares_vhost_with(&self, other: &Self) -> bool {
        self.addresses.iter().any(|own| other.addresses.iter().any(|other| own.get_location() == other.get_location()))
    }

    pub async fn connect(&self, purpose: &str) -> Result<lapin::Connection> {
        self.try_addresses(|address| address.connect(purpose, None)).await
    }

    /// Returns the shared connection for events. If it is closed, or is `failed`, a new one replaces it.
    pub async fn connect_for_events(&self, failed: &Weak<lapin::Connection>) -> Result<Arc<lapin::Connection>> {
        let mut latest = self.event_connection.lock().await;
        if let Some(connection) =
            latest.upgrade().filter(|shared| shared.status().connected() && !latest.ptr_eq(failed))
        {
            return Ok(connection);
        }
        let connection = Arc::new(self.connect("events").await?);
        *latest = Arc::downgrade(&connection);
        Ok(connection)
    }

    /// Opens `count` connections to one node. A subscription needs its own, because a backlog that exceeds the byte
    /// budget delays every reply on its connection.
    pub async fn connect_consumers(&self, count: usize) -> Result<Vec<ConsumerConnection>> {
        self.try_addresses(|address| try_join_all((0..count).map(move |_| address.connect_consumer()))).await
    }

    /// Connects to the first address that responds. Each call starts at the next address, because a node that is
    /// partitioned from its cluster can still accept connections.
    async fn try_addresses<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        connect: impl Fn(&'a Address) -> F,
    ) -> Result<T> {
        let mut remaining_attempts = self.addresses.len();
        loop {
            let address = &self.addresses[self.next_index.fetch_add(1, Ordering::Relaxed) % self.addresses.len()];
            remaining_attempts -= 1;
            match with_timeout(CONNECT_TIMEOUT, "broker", connect(address)).await {
                Err(error) if remaining_attempts > 0 => tracing::debug!(%error, "trying the broker's next address"),
                result => return result,
            }
        }
    }
}

pub async fn close_connection(connection: &lapin::Connection) {
    let closed = tokio::time::timeout(Duration::from_secs(2), connection.close(200, "done".into())).await;
    tracing::debug!(?closed, "closed a connection to the broker");
}

pub fn build_field_table<'a>(entries: impl IntoIterator<Item = (&'a str, &'a Scalar)>) -> lapin::types::FieldTable {
    use lapin::types::AMQPValue;
    let value = |value: &Scalar| match value {
        Scalar::Boolean(flag) => AMQPValue::Boolean(*flag),
        Scalar::Integer(number) => AMQPValue::LongLongInt(*number),
        Scalar::String(text) => AMQPValue::LongString(text.as_str().into()),
    };
    let entries = entries.into_iter().map(|(name, scalar)| (name.into(), value(scalar)));
    entries.collect::<std::collections::BTreeMap<_, _>>().into()
}
