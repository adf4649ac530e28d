//! The last stage: delivers what release transactions have stored, with one relay per destination.

pub mod amqp;
mod attempt;
mod outcome;
pub mod redis;
pub mod relay;
pub mod reminder;
pub mod webhook;

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::domain::Time;
use crate::domain::destination::Destination;
use crate::pipeline::Pipeline;
use crate::storage::outbox::OutboxRow;
pub use outcome::Outcome;

/// The client of one destination.
pub trait Sink: Send + Sync + 'static {
    type Entry: Serialize + DeserializeOwned + Send + Sync;

    const DESTINATION: Destination;
    /// What the log calls a delivery, as in "sending events failed".
    const OPERATION: &'static str;

    fn get_limits(&self) -> RelayLimits;

    /// While this is false, the relay starts no claims.
    fn is_ready(&self, _pipeline: &Pipeline) -> bool {
        true
    }

    /// Runs before each claim, and may delay it. The rows have been due since `due_since`.
    /// An error is logged, but not stored in any row.
    fn prepare_claim(&self, _pipeline: &Pipeline, _due_since: Instant) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs in the claim's transaction. If it returns true, `entries` are stored again before any is delivered.
    fn update_claimed_entries(&self, _entries: &mut [Self::Entry], _now: Time) -> bool {
        false
    }

    /// Returns an outcome for each entry of `rows`, in order. `now` is the database's time at the claim.
    /// An error means that the destination is unavailable: every entry is retried, and the relay backs off.
    fn deliver_rows(
        &self,
        rows: &[OutboxRow<Self::Entry>],
        now: Time,
    ) -> impl Future<Output = Result<Vec<Outcome>>> + Send;

    /// Runs once, after the last delivery.
    fn close(self) -> impl Future<Output = ()> + Send
    where
        Self: Sized,
    {
        async {}
    }
}

#[derive(Debug, Clone, Copy)]
pub struct RelayLimits {
    /// A claim takes whole rows until it has this many entries.
    pub entries_per_claim: usize,
    /// How many calls of [`Sink::deliver_rows`] may run at once. At most half of them repeat failed rows.
    pub max_concurrent_claims: usize,
    /// The maximum backoff of a row after [`Outcome::Retry`].
    pub max_retry_backoff: Duration,
    /// The maximum backoff of a row after an error of [`Sink::deliver_rows`].
    pub max_error_backoff: Duration,
}
