//! A TCP proxy that injects network faults between a client and a server.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::with_timeout;

/// The number of bytes at the start of a connection that [`Proxy::block_requests_of_client`] searches.
const PREAMBLE_LENGTH: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToServer,
    ToClient,
}

#[derive(Default)]
struct Faults {
    refusing: bool,
    blocked: Vec<Direction>,
    blocked_client_marker: Option<Vec<u8>>,
    latency: Duration,
    trigger_requests: Vec<Vec<u8>>,
}

/// Traffic counters since the proxy started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub accepted: u64,
    pub refused: u64,
    pub delayed_bytes: usize,
}

#[derive(Default)]
struct State {
    faults: Faults,
    /// Incremented by `disconnect`. Connections close when it changes, even if the faults are cleared first.
    disconnect_count: u64,
    traffic: Traffic,
}

type SharedState = Arc<watch::Sender<State>>;

pub struct Proxy {
    /// The server's URL with the proxy's port.
    pub url: String,
    state: SharedState,
    accept_task: JoinHandle<()>,
}

impl Proxy {
    pub async fn start(server_url: &str) -> Self {
        let mut url = Url::parse(server_url).unwrap();
        let server = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        url.set_port(Some(port)).unwrap();
        let state = SharedState::default();
        Self {
            url: url.into(),
            accept_task: tokio::spawn(accept_connections(listener, server, Arc::clone(&state))),
            state,
        }
    }

    /// Closes every connection, discards buffered data, and refuses new connections.
    pub fn disconnect(&self) {
        self.state.send_modify(|state| {
            state.disconnect_count += 1;
            state.faults.refusing = true;
        });
    }

    /// Refuses new connections, and keeps the open ones.
    pub fn refuse_new_connections(&self) {
        self.update_faults(|faults| faults.refusing = true);
    }

    /// Buffers all data in `direction`. [`Self::clear_faults`] delivers it, and [`Self::disconnect`] discards it.
    pub fn block(&self, direction: Direction) {
        self.update_faults(|faults| faults.blocked.push(direction));
    }

    /// Like [`Self::block`] towards the server, but only for connections whose first requests contain `marker`.
    pub fn block_requests_of_client(&self, marker: &[u8]) {
        self.update_faults(|faults| faults.blocked_client_marker = Some(marker.to_vec()));
    }

    /// Blocks both directions without closing any connection, as in a network partition.
    pub fn blackhole(&self) {
        self.block(Direction::ToServer);
        self.block(Direction::ToClient);
    }

    /// Adds latency to each direction, without limiting throughput.
    pub fn add_latency(&self, latency: Duration) {
        self.update_faults(|faults| faults.latency = latency);
    }

    /// Blocks all responses once a client sends the bytes of `request`, such as `COMMIT`. The connection must not be
    /// encrypted.
    pub fn block_responses_after(&self, request: &[u8]) {
        self.block_responses_after_sequence(&[request]);
    }

    /// Blocks all responses once one connection has sent `requests` in order, such as a statement and its `COMMIT`.
    pub fn block_responses_after_sequence(&self, requests: &[&[u8]]) {
        self.update_faults(|faults| {
            faults.trigger_requests = requests.iter().map(|request| request.to_vec()).collect()
        });
    }

    pub fn get_traffic(&self) -> Traffic {
        self.state.borrow().traffic
    }

    pub fn clear_faults(&self) {
        self.update_faults(|faults| *faults = Faults::default());
    }

    /// Waits until a client has sent the request given to [`Self::block_responses_after`].
    pub async fn wait_until_triggered(&self) {
        self.wait_for("the request", |state| state.faults.trigger_requests.is_empty()).await;
    }

    /// Waits until `count` more connections have been refused.
    pub async fn wait_for_refusals(&self, count: u64) {
        let total = self.get_traffic().refused + count;
        self.wait_for("attempts to connect", |state| state.traffic.refused >= total).await;
    }

    fn update_faults(&self, change: impl FnOnce(&mut Faults)) {
        self.state.send_modify(|state| change(&mut state.faults));
    }

    async fn wait_for(&self, description: &str, condition: impl FnMut(&State) -> bool) {
        with_timeout(description, wait_for_state(&self.state, condition)).await;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.accept_task.abort();
    }
}

async fn wait_for_state(state: &SharedState, condition: impl FnMut(&State) -> bool) {
    let _ = state.subscribe().wait_for(condition).await;
}

async fn accept_connections(listener: TcpListener, server: String, state: SharedState) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        if state.borrow().faults.refusing {
            state.send_modify(|state| state.traffic.refused += 1);
        } else {
            state.send_modify(|state| state.traffic.accepted += 1);
            let disconnect_count = state.borrow().disconnect_count;
            connections.spawn(proxy_connection(client, server.clone(), Arc::clone(&state), disconnect_count));
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn proxy_connection(
    mut client: TcpStream,
    server: String,
    state: SharedState,
    disconnect_count: u64,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    tokio::select! {
        biased;
        () = wait_for_state(&state, |state| state.disconnect_count != disconnect_count) => Ok(()),
        result = forward_data(from_client, to_server, Direction::ToServer, &state, disconnect_count) => result,
        result = forward_data(from_server, to_client, Direction::ToClient, &state, disconnect_count) => result,
    }
}

async fn forward_data(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    direction: Direction,
    state: &SharedState,
    disconnect_count: u64,
) -> io::Result<()> {
    let is_unblocked = |state: &State, preamble: &[u8]| {
        let Faults { blocked, blocked_client_marker, .. } = &state.faults;
        let is_client_blocked = blocked_client_marker.as_ref().is_some_and(|marker| contains_bytes(preamble, marker));
        state.disconnect_count == disconnect_count && !blocked.contains(&direction) && !is_client_blocked
    };
    let (sender, mut in_flight) = mpsc::channel::<(Option<Instant>, Vec<u8>)>(256);
    let reading = async move {
        let (mut buffer, mut sent) = (vec![0; 1 << 16], 0);
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let chunk = buffer[..length].to_vec();
            if direction == Direction::ToServer {
                state.send_if_modified(|state| match_trigger(&mut state.faults, &mut sent, &chunk));
            }
            let latency = state.borrow().faults.latency;
            let arrival = (!latency.is_zero()).then(|| Instant::now() + latency);
            if arrival.is_some() {
                state.send_modify(|state| state.traffic.delayed_bytes += length);
            }
            let _ = sender.send((arrival, chunk)).await;
        }
        Ok(())
    };
    let writing = async {
        let mut preamble = Vec::new();
        while let Some((arrival, chunk)) = in_flight.recv().await {
            if let Some(arrival) = arrival {
                sleep_until(arrival).await;
            }
            wait_for_state(state, |state| is_unblocked(state, &preamble)).await;
            to.write_all(&chunk).await?;
            if direction == Direction::ToServer {
                preamble.extend(chunk.iter().take(PREAMBLE_LENGTH - preamble.len()));
            }
        }
        // A blocked direction does not propagate the close either.
        wait_for_state(state, |state| is_unblocked(state, &preamble)).await;
        Ok(())
    };
    tokio::try_join!(reading, writing).map(|_| ())
}

/// Blocks responses and returns true if `chunk` completes `faults.trigger_requests`. `sent` counts the requests that
/// this connection has matched so far.
fn match_trigger(faults: &mut Faults, sent: &mut usize, chunk: &[u8]) -> bool {
    match faults.trigger_requests.get(*sent) {
        Some(request) if contains_bytes(chunk, request) => *sent += 1,
        Some(_) => {}
        None => *sent = 0,
    }
    let is_triggered = *sent > 0 && *sent == faults.trigger_requests.len();
    if is_triggered {
        *sent = 0;
        faults.trigger_requests.clear();
        faults.blocked.push(Direction::ToClient);
    }
    is_triggered
}

fn contains_bytes(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|bytes| bytes == needle)
}
