//! Holds evaluations back until the watch queue's backlog is stored. A message in it may give an order a later deadline.

use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::EvaluationRequest;
use crate::domain::trigger::Trigger;
use crate::{Error, Result};

/// How far the stored deadlines may lag behind the watch queue.
const MAX_LAG: Duration = Duration::from_secs(1);
/// Evaluations proceed if the broker has not responded within this timeout.
const BROKER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often [`IngestBarrier::reset_broker_timeout`] is called while ingest waits for the database.
pub const TIMEOUT_RESET_INTERVAL: Duration = Duration::from_secs(3);
/// A longer wait fails, so that it is retried and `/readyz` reports it.
const MAX_WAIT: Duration = Duration::from_secs(10);

pub struct IngestBarrier {
    /// `None` if there is no watch queue to wait for.
    progress: Option<watch::Sender<Progress>>,
    probe_request: Notify,
}

#[derive(Debug, Clone, Copy)]
struct Progress {
    /// Every message that was in the watch queue at this instant is stored.
    stored_through: Option<Instant>,
    timeout_reset_at: Instant,
    /// The watch queue is no longer consumed, because the worker is stopping.
    is_closed: bool,
}

impl IngestBarrier {
    pub fn new(has_watch_queue: bool) -> Self {
        let progress = Progress { stored_through: None, timeout_reset_at: Instant::now(), is_closed: false };
        Self { progress: has_watch_queue.then(|| watch::Sender::new(progress)), probe_request: Notify::new() }
    }

    /// Records that the broker has answered, or that the worker cannot receive an answer until the database does.
    pub fn reset_broker_timeout(&self) {
        self.update(|progress| progress.timeout_reset_at = Instant::now());
    }

    pub fn record_stored_through(&self, instant: Instant) {
        self.update(|progress| progress.stored_through = progress.stored_through.max(Some(instant)));
    }

    pub fn close(&self) {
        self.update(|progress| progress.is_closed = true);
    }

    /// Returns when an evaluation is waiting for a probe of the watch queue.
    pub async fn wait_for_probe_request(&self) {
        self.probe_request.notified().await;
    }

    /// Waits until the stored deadlines lag behind the watch queue by at most `MAX_LAG`.
    pub async fn wait_for_backlog(&self) -> Result<()> {
        self.wait_for_ingest(&[]).await
    }

    /// A direct message has no window in which a lagging announcement could arrive, so it allows no lag.
    pub(super) async fn wait_for_ingest(&self, requests: &[EvaluationRequest]) -> Result<()> {
        let Some(sender) = &self.progress else { return Ok(()) };
        let started_at = Instant::now();
        let direct = requests.iter().filter(|request| request.trigger == Trigger::Direct);
        let last_direct = direct.filter_map(|request| Some(request.signal?.received_at)).max();
        let target = last_direct.max(Instant::now().checked_sub(MAX_LAG));
        let mut receiver = sender.subscribe();
        if receiver.borrow().stored_through < target {
            self.probe_request.notify_one();
        }
        loop {
            let Progress { stored_through, timeout_reset_at, is_closed } = *receiver.borrow_and_update();
            if stored_through >= target || timeout_reset_at.elapsed() >= BROKER_TIMEOUT {
                return Ok(());
            }
            if is_closed || started_at.elapsed() > MAX_WAIT {
                return Err(Error::Unavailable(
                    "the watch queue has a backlog, whose deadlines must be stored first".into(),
                ));
            }
            let _ = tokio::time::timeout_at((timeout_reset_at + BROKER_TIMEOUT).into(), receiver.changed()).await;
        }
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        if let Some(sender) = &self.progress {
            sender.send_modify(change);
        }
    }
}
