//! The shop's webhook endpoint, which verifies signatures and can be made slow or failing.

use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use hmac::{Hmac, KeyInit, Mac};
use tokio::net::TcpListener;

use super::history::{Channel, Event};
use super::test_cluster::{TestCluster, sleep_ms};
use crate::harness::{MINUTE, Proxy, SECOND};

const SIGNING_KEY: &[u8] = b"the fault run's signing key";
const REQUEST_TIMEOUT: i64 = 2 * SECOND;
/// The maximum difference between `webhook-timestamp` and the time of receipt.
const TIMESTAMP_TOLERANCE: i64 = 5 * MINUTE;

#[derive(Clone, Copy, Debug)]
pub enum EndpointFault {
    /// Half of the responses take longer than `event.timeout`.
    Slow,
    Status500,
}

pub struct WebhookEndpoint {
    /// All workers connect through it.
    pub proxy: Proxy,
    state: Arc<Mutex<EndpointState>>,
}

#[derive(Default)]
struct EndpointState {
    fault: Option<EndpointFault>,
    faulted_request_count: u64,
    requests: Vec<Request>,
}

struct Request {
    headers: HeaderMap,
    body: Bytes,
    is_accepted: bool,
}

impl WebhookEndpoint {
    pub async fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::default());
        let proxy = Proxy::start(&format!("http://{}", listener.local_addr().unwrap())).await;
        let router = axum::Router::new().fallback(handle_request).with_state(Arc::clone(&state));
        tokio::spawn(async move { axum::serve(listener, router).await });
        Self { proxy, state }
    }

    /// Returns the `[event]` settings for this endpoint, as TOML.
    pub fn format_settings(&self) -> String {
        let (url, key) = (&self.proxy.url, BASE64_STANDARD.encode(SIGNING_KEY));
        format!("event = {{ url = '{url}', secret = 'whsec_{key}', timeout = '{REQUEST_TIMEOUT}ms' }}")
    }

    pub fn set_fault(&self, fault: Option<EndpointFault>) {
        self.state.lock().unwrap().fault = fault;
    }

    pub fn count_faulted_requests(&self) -> u64 {
        self.state.lock().unwrap().faulted_request_count
    }
}

/// Moves the requests received so far into the history.
pub fn record_events(cluster: &TestCluster) {
    let (requests, now) = (std::mem::take(&mut cluster.webhook.state.lock().unwrap().requests), cluster.now());
    cluster.history.borrow_mut().events.extend(requests.iter().map(|request| {
        let channel = Channel::Webhook { is_accepted: request.is_accepted, is_signed: request.is_signed(now) };
        Event::new(channel, request.get_header("webhook-id"), &request.body, now)
    }));
}

/// Calls [`record_events`] until the future is dropped.
pub async fn poll_events(cluster: &TestCluster) -> ! {
    loop {
        sleep_ms(100).await;
        record_events(cluster);
    }
}

/// If the client disconnects during a delay, this future is dropped and the request is never accepted.
async fn handle_request(State(state): State<Arc<Mutex<EndpointState>>>, headers: HeaderMap, body: Bytes) -> StatusCode {
    let fault = state.lock().unwrap().fault;
    if fault.is_some() {
        let mut state = state.lock().unwrap();
        state.faulted_request_count += 1;
        state.requests.push(Request { headers: headers.clone(), body: body.clone(), is_accepted: false });
    }
    match fault {
        Some(EndpointFault::Status500) => return StatusCode::INTERNAL_SERVER_ERROR,
        Some(EndpointFault::Slow) => sleep_ms(fastrand::i64(0..2 * REQUEST_TIMEOUT)).await,
        None => {}
    }
    state.lock().unwrap().requests.push(Request { headers, body, is_accepted: true });
    StatusCode::NO_CONTENT
}

impl Request {
    fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Verifies the signature and the timestamp according to Standard Webhooks.
    fn is_signed(&self, now: i64) -> bool {
        let timestamp = self.get_header("webhook-timestamp");
        let mac = (Hmac::<sha2::Sha256>::new_from_slice(SIGNING_KEY).unwrap())
            .chain_update(format!("{}.{timestamp}.", self.get_header("webhook-id")))
            .chain_update(&self.body);
        self.get_header("webhook-signature") == format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
            && timestamp.parse::<i64>().is_ok_and(|seconds| (seconds * SECOND - now).abs() < TIMESTAMP_TOLERANCE)
    }
}
