//! Accepts HTTP connections, with a header timeout and a connection limit.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::Error;
use crate::retry::Retry;

/// Leaves file descriptors for the database and the broker, even under a limit of 256.
const MAX_CONNECTIONS: usize = 128;
/// It also ends an idle keep-alive connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// The address of the TCP peer, as an extension of every request.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

/// At the limit it closes the oldest connection. Refusing the newest would let idle clients block the probes.
pub async fn accept_connections(listener: TcpListener, router: Router) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accept = || async { listener.accept().await.map_err(|error| Error::Unavailable(error.to_string())) };
        let (stream, address) = Retry::new("accepting an HTTP connection").run_until_success(accept).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            // Its descriptor is closed before the next one is accepted.
            let _ = oldest.await;
        }
        connections.push_back(tokio::spawn(serve_connection(stream, Peer(address.ip()), router.clone())));
    }
}

async fn serve_connection(stream: TcpStream, peer: Peer, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(peer);
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_BUFFER_BYTES);
    if let Err(error) = builder.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!(%error, peer = %peer.0, "an HTTP connection failed");
    }
}
