//! Logs and throttles requests with a wrong token. A request with the right one is never delayed.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::server::Peer;

const WINDOW: Duration = Duration::from_mins(1);
/// How many failures in one window are answered without delay and logged individually.
const MAX_FAILURES: u64 = 10;
const THROTTLE_DELAY: Duration = Duration::from_secs(1);

/// Marks the response to a request with a wrong token, or with a cookie that the token did not sign.
#[derive(Clone, Copy)]
pub struct WrongToken;

/// The failures of all clients together, since behind a proxy they share an address.
#[derive(Default)]
pub struct FailureCounter {
    window_start: Option<Instant>,
    failure_count: u64,
}

impl FailureCounter {
    /// Returns the number of failures in the current window, including this one.
    fn record_failure(&mut self, now: Instant) -> u64 {
        if self.window_start.is_none_or(|start| now >= start + WINDOW) {
            *self = Self { window_start: Some(now), failure_count: 0 };
        }
        self.failure_count += 1;
        self.failure_count
    }
}

pub async fn throttle_failures(
    State(counter): State<Arc<Mutex<FailureCounter>>>,
    Extension(Peer(peer)): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    let mut response = next.run(request).await;
    if response.extensions().get::<WrongToken>().is_none() {
        return response;
    }
    let failure_count = counter.lock().unwrap_or_else(PoisonError::into_inner).record_failure(Instant::now());
    let is_throttled = failure_count > MAX_FAILURES;
    if !is_throttled || failure_count.is_power_of_two() {
        tracing::warn!(%peer, path = uri.path(), failure_count, is_throttled, "a request has a wrong http.token");
    }
    if is_throttled {
        tokio::time::sleep(THROTTLE_DELAY).await;
        // A browser with an outdated cookie must still be redirected to the login form.
        if !response.status().is_redirection() {
            *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        }
        response.headers_mut().insert(header::RETRY_AFTER, THROTTLE_DELAY.as_secs().into());
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_count_restarts_in_each_window() {
        let (mut counter, start) = (FailureCounter::default(), Instant::now());
        assert_eq!(
            [0, 59, 60, 61].map(|seconds| counter.record_failure(start + Duration::from_secs(seconds))),
            [1, 2, 1, 2]
        );
    }
}
