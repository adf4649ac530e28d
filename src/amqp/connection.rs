//! Opens connections. TLS is terminated here instead of in lapin, so that the frame filter reads plaintext.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use deadpool_lapin::{Manager, Pool};
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Stream};
use lapin::protocol::connection::AMQPMethod;
use lapin::protocol::{AMQPClass, parse_class};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::AMQPValue;
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use url::Url;

use super::budget::ByteBudget;
use super::frame_filter::FilteredStream;
use crate::{Error, Fault, Result};

/// A dead connection is detected after two heartbeat intervals.
const HEARTBEAT_SECONDS: &str = "10";

/// The address of one node. It has no `Debug`, because the URL contains the password.
pub struct Address {
    url: Url,
    pub vhost: String,
    tls: Option<(String, OwnedTLSConfig)>,
}

#[derive(Debug, Clone)]
struct Connector {
    tokio: Tokio,
    tls: Option<(String, OwnedTLSConfig)>,
    budget: Option<Arc<ByteBudget>>,
}

/// A connection for at most one subscription. While `budget` is exceeded the socket is not read, so replies wait too.
pub struct ConsumerConnection {
    pub connection: Connection,
    pub budget: Arc<ByteBudget>,
}

impl ConsumerConnection {
    pub async fn close(&self) {
        self.budget.close();
        super::close_connection(&self.connection).await;
    }
}

impl Address {
    /// `ca_certificate` is an additional trusted certificate, in PEM format.
    pub fn parse(text: &str, ca_certificate: Option<String>) -> Result<Self> {
        let malformed = || {
            Error::Config(
                "broker.url (AMQP_URL) must look like amqp://user:password@host:5672/vhost. \
                 Percent-encode any of @ : / ? # % in the password"
                    .into(),
            )
        };
        let mut url = Url::parse(text.trim()).map_err(|_| malformed())?;
        let host = url.host_str().ok_or_else(malformed)?.trim_matches(['[', ']']).to_owned();
        let tls =
            (url.scheme() == "amqps").then_some((host, OwnedTLSConfig { identity: None, cert_chain: ca_certificate }));
        if tls.is_some() {
            url.set_port(url.port().or(Some(5671))).and_then(|()| url.set_scheme("amqp")).map_err(|()| malformed())?;
        }
        // In the AMQP URI specification a path of "/" means the empty virtual host. Users mean the default one, "/".
        if url.path() == "/" {
            url.set_path("/%2f");
        }
        if !url.query_pairs().any(|(name, _)| name == "heartbeat") {
            url.query_pairs_mut().append_pair("heartbeat", HEARTBEAT_SECONDS);
        }
        let vhost = url.as_str().parse::<lapin::uri::AMQPUri>().map_err(|_| malformed())?.vhost;
        Ok(Self { url, vhost: vhost.to_string(), tls })
    }

    /// The host, port and virtual host.
    pub(super) fn get_location(&self) -> (String, u16, &str) {
        let host = self.url.host_str().unwrap_or_default().to_lowercase();
        let host = if matches!(&*host, "127.0.0.1" | "[::1]") { "localhost".into() } else { host };
        (host, self.url.port().unwrap_or(5672), &self.vhost)
    }

    /// Creates a pool of up to `max_size` connections to this node, which are opened on demand.
    pub fn create_pool(&self, purpose: &'static str, max_size: usize) -> Pool {
        let manager = Manager::new(self.url.as_str(), move || build_properties(purpose), self.create_runtime(None));
        Pool::builder(manager).max_size(max_size).build().expect("no timeouts are set")
    }

    fn create_runtime(&self, budget: Option<Arc<ByteBudget>>) -> Runtime<RuntimeParts<Tokio, Connector>> {
        Runtime::new(RuntimeParts::new(Tokio::current(), self.create_connector(budget)))
    }

    fn create_connector(&self, budget: Option<Arc<ByteBudget>>) -> Connector {
        Connector { tokio: Tokio::current(), tls: self.tls.clone(), budget }
    }

    pub async fn connect(&self, purpose: &str, budget: Option<Arc<ByteBudget>>) -> Result<Connection> {
        let runtime = self.create_runtime(budget);
        let connection = Connection::connect_with_runtime(self.url.as_str(), build_properties(purpose), runtime).await;
        connection.map_err(|error| explain_connect_error(error.into()))
    }

    pub async fn connect_consumer(&self) -> Result<ConsumerConnection> {
        let budget = Arc::<ByteBudget>::default();
        Ok(ConsumerConnection { connection: self.connect("consumer", Some(budget.clone())).await?, budget })
    }

    /// Reads the server's version from `connection.start` on a new socket, because lapin discards it.
    pub async fn fetch_version(&self) -> io::Result<Option<String>> {
        let (host, port) = (self.url.host_str().unwrap_or_default(), self.url.port().unwrap_or(5672));
        let connector = self.create_connector(None);
        let mut stream = Err(io::ErrorKind::NotFound.into());
        for address in tokio::net::lookup_host(format!("{host}:{port}")).await? {
            if stream.is_err() {
                stream = connector.tcp_connect_addr(address).await;
            }
        }
        let mut stream = stream?;
        stream.write_all(b"AMQP\0\0\x09\x01").await?;
        stream.flush().await?;
        let mut header = [0; 7];
        stream.read_exact(&mut header).await?;
        let [.., a, b, c, d] = header;
        let mut method = Vec::new();
        stream.take(u32::from_be_bytes([a, b, c, d]).into()).read_to_end(&mut method).await?;
        let Ok((_, AMQPClass::Connection(AMQPMethod::Start(start)))) = parse_class(method.as_slice()) else {
            return Ok(None);
        };
        Ok(start.server_properties.inner().get("version").and_then(AMQPValue::as_long_string).map(ToString::to_string))
    }
}

fn build_properties(purpose: &str) -> ConnectionProperties {
    ConnectionProperties::default().with_connection_name(format!("order-release {purpose}").into())
}

/// Converts an authentication or TLS error to a configuration error that names `broker.url`.
pub fn explain_connect_error(error: Error) -> Error {
    match error.fault() {
        _ if matches!(error, Error::Config(_)) => error,
        Fault::Setup | Fault::Forbidden => Error::Config(format!("broker.url (AMQP_URL): {error}")),
        _ => error,
    }
}

impl Reactor for Connector {
    /// Boxed, like the future that connects it. lapin copies both many times on the stack of each connection's thread.
    type TcpStream = Box<FilteredStream<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        let (connect, tls, budget) = (self.tokio.tcp_connect_addr(address), self.tls.clone(), self.budget.clone());
        Box::pin(async move {
            let plain = AsyncTcpStream::Plain(connect.await?);
            let stream = match tls {
                Some((host, config)) => plain.into_tls(&host, config.as_ref()).await?,
                None => plain,
            };
            Ok(Box::new(FilteredStream::new(stream).with_budget(budget)))
        })
    }

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.tokio.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.tokio.sleep(duration)
    }

    fn interval(&self, duration: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.tokio.interval(duration)
    }
}
