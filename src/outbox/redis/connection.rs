//! Connects to a standalone server, to the primary that the Sentinels name, or to a Cluster.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError, RedisResult, TlsCertificates, TlsMode};
use secrecy::ExposeSecret;

use super::address::{Address, Topology};
use crate::config::RedisConfig;
use crate::error::with_timeout;
use crate::{Error, Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This many probe keys spread over the nodes of a Cluster.
const CLUSTER_PROBE_COUNT: usize = 8;

pub type LatestConnection = Mutex<Option<Connection>>;

pub struct Connector {
    /// Connectors of the same server may share it.
    pub latest_connection: Arc<LatestConnection>,
    address: Address,
    certificates: Option<TlsCertificates>,
}

/// Concurrent requests on its clones are pipelined.
#[derive(Clone)]
pub enum Connection {
    Node(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connector {
    /// Validates the settings, and connects to nothing.
    pub fn new(config: &RedisConfig) -> Result<Self> {
        let missing_url = "redis.url: [redis.actions] needs it. Set it or REDIS_URL, as in redis://127.0.0.1:6379/0";
        let address = Address::parse(config.url.as_ref().ok_or(Error::Config(missing_url.into()))?.expose_secret())?;
        let connector = Self { latest_connection: Arc::default(), address, certificates: None };
        let Some(path) = &config.ca_file else { return Ok(connector) };
        let make_error = |reason: &str| Error::Config(format!("redis.ca_file: {}: {reason}", path.display()));
        if !connector.address.uses_tls {
            return Err(make_error("redis.url does not use TLS. Start it with rediss, or remove this key"));
        }
        let pem = std::fs::read_to_string(path).map_err(|error| make_error(&error.to_string()))?;
        if !pem.contains("BEGIN CERTIFICATE") {
            return Err(make_error("expected a certificate in PEM format"));
        }
        Ok(Self { certificates: Some(TlsCertificates { client_tls: None, root_cert: Some(pem.into()) }), ..connector })
    }

    pub async fn connect(&self) -> Result<Connection> {
        with_timeout(CONNECT_TIMEOUT, "Redis server", async { self.open_connection().await.map_err(convert_error) })
            .await
    }

    pub async fn connect_writable(&self) -> Result<Connection> {
        let connection = self.connect().await?;
        connection.check_writable().await.map(|()| connection)
    }

    /// Returns the latest connection if it accepts a write now, and otherwise replaces it.
    pub async fn get_writable_connection(&self) -> Result<Connection> {
        let lock_latest = || self.latest_connection.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = lock_latest().clone();
        match latest {
            Some(connection) if connection.check_writable().await.is_ok() => Ok(connection),
            _ => {
                let connection = self.connect_writable().await;
                *lock_latest() = connection.as_ref().ok().cloned();
                connection
            }
        }
    }

    async fn open_connection(&self) -> RedisResult<Connection> {
        let (Address { topology, nodes, .. }, certificates) = (&self.address, self.certificates.clone());
        let client = match topology {
            Topology::Standalone => match certificates {
                Some(certificates) => Client::build_with_tls(nodes[0].clone(), certificates)?,
                None => Client::open(nodes[0].clone())?,
            },
            Topology::Sentinel { primary_name, username, password } => {
                self.find_primary(primary_name, username.as_deref(), password.as_deref()).await?
            }
            Topology::Cluster => {
                // These retries follow redirections. The outbox retries everything else.
                let builder = ClusterClient::builder(nodes.clone()).retries(3).min_retry_wait(10).max_retry_wait(100);
                let builder =
                    certificates.into_iter().fold(builder, |builder, certificates| builder.certs(certificates));
                let builder = builder.connection_timeout(REQUEST_TIMEOUT).response_timeout(REQUEST_TIMEOUT);
                return builder.build()?.get_async_connection().await.map(Connection::Cluster);
            }
        };
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&config).await.map(Connection::Node)
    }

    /// `username` and `password` are those of the Sentinels.
    async fn find_primary(&self, name: &str, username: Option<&str>, password: Option<&str>) -> RedisResult<Client> {
        let Address { nodes, uses_tls, .. } = &self.address;
        let (sentinels, settings) = (nodes.iter().map(|node| node.addr().clone()), nodes[0].redis_settings());
        let mut builder = SentinelClientBuilder::new(sentinels, name, SentinelServerType::Master)?
            .set_client_to_redis_db(settings.db());
        builder = settings.username().into_iter().fold(builder, SentinelClientBuilder::set_client_to_redis_username);
        builder = settings.password().into_iter().fold(builder, SentinelClientBuilder::set_client_to_redis_password);
        builder = username.into_iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_username);
        builder = password.into_iter().fold(builder, SentinelClientBuilder::set_client_to_sentinel_password);
        if *uses_tls {
            builder = builder.set_client_to_redis_tls_mode(TlsMode::Secure);
        }
        if let Some(certificates) = &self.certificates {
            builder = builder.set_client_to_redis_certificates(certificates.clone());
            builder = builder.set_client_to_sentinel_certificates(certificates.clone());
        }
        builder.build()?.async_get_client().await
    }
}

impl Connection {
    /// Fails on a demoted primary or a full server too. In a Cluster, one writable node is enough.
    pub async fn check_writable(&self) -> Result<()> {
        let key_count = if matches!(self, Self::Cluster(_)) { CLUSTER_PROBE_COUNT } else { 1 };
        let write_key = |index| async move {
            self.query::<()>(redis::cmd("SET").arg(format!("order-release:probe:{index}")).arg(1).arg("PX").arg(1000))
                .await
        };
        select_ok((0..key_count).map(|index| Box::pin(write_key(index)))).await.map(drop).map_err(convert_error)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        let reply = async {
            match self.clone() {
                Self::Node(mut connection) => command.query_async(&mut connection).await,
                Self::Cluster(mut connection) => command.query_async(&mut connection).await,
            }
        };
        tokio::time::timeout(REQUEST_TIMEOUT, reply).await.unwrap_or_else(|_| {
            let message = format!("no reply within {}", humantime::format_duration(REQUEST_TIMEOUT));
            Err(std::io::Error::new(std::io::ErrorKind::TimedOut, message).into())
        })
    }
}

/// Returns [`Error::Config`] if only a change of settings can help. It matches text, because the Cluster client keeps
/// no more of a failed connection attempt.
pub fn convert_error(error: RedisError) -> Error {
    let text =
        error.code().zip(error.detail()).map_or_else(|| error.to_string(), |(code, detail)| format!("{code} {detail}"));
    let contains_any = |patterns: &[&str]| patterns.iter().any(|pattern| text.contains(pattern));
    let fix = if contains_any(&["WRONGPASS", "NOAUTH", "invalid password", "without any password configured"]) {
        "Correct the user name and password in redis.url (REDIS_URL)"
    } else if contains_any(&["NOPERM", "NoPerm", "ACL failure"]) {
        "Give the user of redis.url the ACL in docs/redis.md"
    } else if contains_any(&["invalid peer certificate"]) {
        "Check redis.ca_file, and the host name in redis.url"
    } else if contains_any(&["refused to switch database"]) {
        "Correct the database number in redis.url"
    } else if contains_any(&["MOVED", "CROSSSLOT"]) {
        "If this server is a Cluster node, start redis.url with redis+cluster://"
    } else {
        return Error::Unavailable(format!("redis: {text}"));
    };
    Error::Config(format!("redis: {}. {fix}", text.trim_end_matches('.')))
}
