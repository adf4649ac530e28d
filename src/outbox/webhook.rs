//! Posts each event to `event.url`.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use reqwest::header::HeaderValue;
use tokio::sync::Semaphore;

use super::{Outcome, RelayLimits, Sink};
use crate::config::EventRoute;
use crate::domain::destination::Destination;
use crate::domain::event::OutboxEvent;
use crate::domain::{Time, trace};
use crate::storage::outbox::OutboxRow;
use crate::webhook_client::{WebhookClient, format_error};
use crate::{Config, Error, Result};

const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// These bound the memory and the database load at any `event.concurrency`.
const MAX_ENTRIES_PER_CLAIM: usize = 500;
const MAX_CONCURRENT_CLAIMS: usize = 16;
/// A response is read so that its connection can be reused, but no further than this.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub struct WebhookSink {
    pub client: WebhookClient,
    routing_key: HeaderValue,
    concurrency: usize,
    request_timeout: Duration,
    request_permits: Semaphore,
    /// Half as many as `request_permits`, so that events that always time out cannot hold them all.
    retry_permits: Semaphore,
}

struct RequestFailure {
    message: String,
    /// Whether no connection was established, so that the event itself is not the cause.
    is_unreachable: bool,
}

impl Sink for WebhookSink {
    type Entry = OutboxEvent;

    const DESTINATION: Destination = Destination::Webhook;
    const OPERATION: &'static str = "posting events";

    fn get_limits(&self) -> RelayLimits {
        RelayLimits {
            entries_per_claim: (4 * self.concurrency).min(MAX_ENTRIES_PER_CLAIM),
            max_concurrent_claims: self.concurrency.min(MAX_CONCURRENT_CLAIMS),
            max_retry_backoff: MAX_BACKOFF,
            max_error_backoff: MAX_BACKOFF,
        }
    }

    async fn deliver_rows(&self, rows: &[OutboxRow<OutboxEvent>], now: Time) -> Result<Vec<Outcome>> {
        let (start_time, mut requests) = (Instant::now(), Vec::new());
        for row in rows {
            for event in &row.entries {
                let index = requests.len();
                requests.push(async move {
                    let _retry_permit =
                        if row.attempt_count > 0 { self.retry_permits.acquire().await.ok() } else { None };
                    let _permit = self.request_permits.acquire().await;
                    // Outcomes are stored when the whole claim ends, so slow requests must not prolong it.
                    if row.attempt_count == 0 && start_time.elapsed() > self.request_timeout {
                        return (index, Outcome::Unattempted, false);
                    }
                    match self.post_event(event, now + start_time.elapsed()).await {
                        Ok(()) => (index, Outcome::Delivered, false),
                        Err(failure) => (index, Outcome::Retry(failure.message), failure.is_unreachable),
                    }
                });
            }
        }
        // Unordered, so that a slow request does not keep later ones from starting.
        let mut results: Vec<_> = stream::iter(requests).buffer_unordered(self.concurrency).collect().await;
        results.sort_unstable_by_key(|(index, ..)| *index);
        if results.iter().all(|(.., is_unreachable)| *is_unreachable)
            && let Some((_, Outcome::Retry(message), _)) = results.pop()
        {
            return Err(Error::Unavailable(message));
        }
        Ok(results.into_iter().map(|(_, outcome, _)| outcome).collect())
    }
}

impl WebhookSink {
    /// Returns `None` if `event.url` is not set.
    pub fn new(config: &Config, route: &EventRoute) -> Result<Option<Self>> {
        let (event, routing_key) = (&config.event, &route.routing_key);
        let Some(url) = &event.url else { return Ok(None) };
        let concurrency = usize::from(event.concurrency.get());
        Ok(Some(Self {
            client: WebhookClient::new("event", url, event.secret.as_ref(), event.timeout.0)?,
            routing_key: HeaderValue::from_str(routing_key).map_err(|_| {
                Error::Config(format!(
                    "{}: {:?} is sent to event.url in an HTTP header. Remove its control characters",
                    route.config_key, &**routing_key
                ))
            })?,
            concurrency,
            request_timeout: event.timeout.0,
            request_permits: Semaphore::new(concurrency),
            retry_permits: Semaphore::new(concurrency.div_ceil(2)),
        }))
    }

    async fn post_event(&self, event: &OutboxEvent, now: Time) -> Result<(), RequestFailure> {
        let mut request = (self.client.build_request(&event.id, now, event.get_content_type(), event.get_payload()))
            .header("order-release-event", &self.routing_key);
        for (name, value) in event.trace.iter().flat_map(|traced| trace::to_headers(&traced.context)) {
            // An invalid trace header would fail every attempt.
            if let Ok(value) = HeaderValue::from_str(value) {
                request = request.header(name, value);
            }
        }
        let mut response = request.send().await.map_err(|error| RequestFailure {
            is_unreachable: error.is_connect(),
            message: format!("event.url: {}", format_error(error)),
        })?;
        let (status, mut byte_count) = (response.status(), 0);
        while byte_count <= MAX_RESPONSE_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            byte_count += chunk.len();
        }
        if status.is_success() {
            return Ok(());
        }
        let message = format!("event.url: the response status for event {} is {status}, expected 2xx", event.id);
        Err(RequestFailure { message, is_unreachable: false })
    }
}
