//! The loop that starts attempts whenever rows of one destination are due.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Sink;
use super::attempt::Attempt;
use crate::Result;
use crate::pipeline::Pipeline;
use crate::pipeline::schedule::PolledSchedule;
use crate::retry::Retry;
use crate::storage::outbox;

/// The minimum interval between two warnings about rejected entries.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

struct Relay<S> {
    pipeline: Arc<Pipeline>,
    sink: Arc<S>,
    attempts: JoinSet<Result<Option<String>>>,
    /// Each running attempt that repeats a failed row holds a clone.
    retry_token: Arc<()>,
    retry: Retry,
    last_warning_at: Option<Instant>,
}

/// Once `releasing_stopped` is cancelled, it delivers the remaining rows that are due and returns.
pub async fn run<S: Sink>(pipeline: Arc<Pipeline>, sink: S, releasing_stopped: CancellationToken) -> Result<()> {
    let mut schedules = pipeline.poller.subscribe();
    let mut relay = Relay {
        pipeline: pipeline.clone(),
        sink: Arc::new(sink),
        attempts: JoinSet::new(),
        retry_token: Arc::default(),
        retry: Retry::new(S::OPERATION),
        last_warning_at: None,
    };
    loop {
        let has_capacity = relay.has_capacity();
        let is_ready = |_: &PolledSchedule| relay.sink.is_ready(&pipeline);
        let result = tokio::select! {
            biased;
            () = releasing_stopped.cancelled() => break,
            Some(ended) = relay.attempts.join_next() => relay.report_attempts(ended),
            schedule = schedules.wait_for_snapshot(is_ready), if has_capacity => match relay.has_due_rows(schedule).await {
                Ok(true) => relay.claim_due_rows().await,
                Ok(false) => continue,
                Err(error) => Err(error),
            },
        };
        if let Err(error) = result {
            relay.retry.back_off(&error).await;
        }
        pipeline.poller.request_poll();
    }
    if let Err(error) = relay.flush_rows().await {
        let (destination, error) = (S::DESTINATION.get_name(), error.to_string());
        tracing::warn!(destination, error, "stopping with events unsent. The next worker will send them");
    }
    relay.attempts.join_all().await;
    if let Some(sink) = Arc::into_inner(relay.sink) {
        sink.close().await;
    }
    Ok(())
}

impl<S: Sink> Relay<S> {
    fn has_capacity(&self) -> bool {
        self.attempts.len() < self.sink.get_limits().max_concurrent_claims
    }

    /// The other half is reserved, so that slow retries do not delay new rows.
    fn has_capacity_for_retries(&self) -> bool {
        (Arc::strong_count(&self.retry_token) - 1) * 2 < self.sink.get_limits().max_concurrent_claims
    }

    /// The snapshot omits the reminders' outboxes, so their relays read them separately.
    async fn has_due_rows(&mut self, schedule: PolledSchedule) -> Result<bool> {
        let next_claim = match S::DESTINATION.receives_reminders() {
            true => outbox::read_next_claim(&mut self.pipeline.store.db.connect().await?, S::DESTINATION).await?,
            false => schedule.snapshot.next_claims[S::DESTINATION as usize],
        };
        let due_at = if self.has_capacity_for_retries() { schedule.estimate_now() } else { outbox::NEVER_CLAIMED };
        Ok(next_claim.is_some_and(|next_claim| next_claim <= due_at))
    }

    /// Starts attempts until few or no rows are due. The last attempts are still running when it returns.
    async fn claim_due_rows(&mut self) -> Result<()> {
        let (due_since, max_entries) = (Instant::now(), self.sink.get_limits().entries_per_claim);
        loop {
            if !self.has_capacity() {
                self.wait_for_attempt().await?;
            }
            self.sink.prepare_claim(&self.pipeline, due_since).await?;
            let attempt =
                Attempt::claim(&self.pipeline.store.db, &*self.sink, max_entries, self.has_capacity_for_retries())
                    .await?;
            let entry_count: usize = attempt.rows.iter().map(|row| row.entries.len()).sum();
            let is_last_claim = entry_count * 2 < max_entries && attempt.rows.len() < outbox::MAX_CLAIMED_ROWS;
            if !attempt.rows.is_empty() {
                let (store, sink) = (self.pipeline.store.clone(), self.sink.clone());
                let retry_token =
                    attempt.rows.iter().any(|row| row.attempt_count > 0).then(|| self.retry_token.clone());
                let run_attempt = async move {
                    let _retry_token = retry_token;
                    attempt.run(&store.db, &sink).await
                };
                self.attempts.spawn(run_attempt.in_current_span());
            }
            if is_last_claim {
                return Ok(());
            }
        }
    }

    async fn flush_rows(&mut self) -> Result<()> {
        if outbox::count_entries(&mut self.pipeline.store.db.connect().await?, S::DESTINATION).await? > 0 {
            self.claim_due_rows().await?;
        }
        while !self.attempts.is_empty() {
            self.wait_for_attempt().await?;
        }
        Ok(())
    }

    async fn wait_for_attempt(&mut self) -> Result<()> {
        self.attempts.join_next().await.map_or(Ok(()), |ended| self.report_attempts(ended))
    }

    /// Logs `first` and the other attempts that have ended. Returns one error for all, so that the relay backs off once.
    fn report_attempts(&mut self, first: Result<Result<Option<String>>, JoinError>) -> Result<()> {
        let mut result = Ok(());
        for ended in [first].into_iter().chain(std::iter::from_fn(|| self.attempts.try_join_next())) {
            match ended.expect("an attempt does not panic") {
                Ok(Some(error)) if self.last_warning_at.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) => {
                    let destination = S::DESTINATION.get_name();
                    tracing::warn!(destination, error, "the destination rejected entries, which stay in the outbox");
                    self.last_warning_at = Some(Instant::now());
                }
                Ok(_) => {}
                Err(error) => result = Err(error),
            }
        }
        result.inspect(|()| self.retry.record_success())
    }
}
