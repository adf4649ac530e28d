//! One attempt: claims rows, keeps the claim during their delivery, and records the outcomes.

use std::iter::repeat;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::outcome::{self, UndeliveredEntries};
use super::{Outcome, Sink};
use crate::Result;
use crate::db::{Conn, Database};
use crate::domain::Time;
use crate::storage::outbox::{self, Failure, OutboxRow};
use crate::storage::state;

/// How long a claim outlives a worker that was killed.
const CLAIM_DURATION: Duration = Duration::from_secs(4);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Attempt<S: Sink> {
    pub rows: Vec<OutboxRow<S::Entry>>,
    claimed_at: Time,
}

impl<S: Sink> Attempt<S> {
    /// Claims up to about `max_entries` entries. Rows that were claimed before need `includes_retries`.
    pub async fn claim(db: &Database, sink: &S, max_entries: usize, includes_retries: bool) -> Result<Self> {
        db.write(async |conn| {
            let now = state::read_clock(conn).await?.now;
            let due_at = if includes_retries { now } else { outbox::NEVER_CLAIMED };
            let mut rows = outbox::claim_rows(conn, S::DESTINATION, due_at, now + CLAIM_DURATION, max_entries).await?;
            for row in &mut rows {
                if sink.update_claimed_entries(&mut row.entries, now) {
                    outbox::update_entries(conn, S::DESTINATION, row.id, &row.entries).await?;
                }
            }
            Ok(Self { rows, claimed_at: now })
        })
        .await
    }

    /// Passes on an error of `sink`. Otherwise returns the error or reason of an undelivered entry, if there is one.
    pub async fn run(self, db: &Database, sink: &S) -> Result<Option<String>> {
        let (ids, delivery_finished) = (self.rows.iter().map(|row| row.id).collect(), CancellationToken::new());
        let delivery = async {
            let _guard = delivery_finished.drop_guard_ref();
            sink.deliver_rows(&self.rows, self.claimed_at).await
        };
        let renewal = renew_claim::<S>(db, ids, self.claimed_at + CLAIM_DURATION, &delivery_finished);
        let (result, claimed_until) = tokio::join!(delivery, renewal);

        let (outcomes, fallback, max_backoff) = match &result {
            Ok(outcomes) => (&outcomes[..], None, sink.get_limits().max_retry_backoff),
            Err(error) => (&[][..], Some(Outcome::Retry(error.to_string())), sink.get_limits().max_error_backoff),
        };
        let undelivered_rows: Vec<_> = {
            let mut outcomes = outcomes.iter().cloned().chain(repeat(fallback).map_while(|outcome| outcome));
            self.rows.into_iter().map(|row| outcome::apply_outcomes(row, &mut outcomes)).collect()
        };
        db.write(async |conn| record_undelivered_rows::<S>(conn, &undelivered_rows, claimed_until, max_backoff).await)
            .await?;
        result.map(|outcomes| {
            outcomes.into_iter().find_map(|outcome| match outcome {
                Outcome::Delivered | Outcome::Unattempted => None,
                Outcome::Retry(text) | Outcome::Park(text) => Some(text),
            })
        })
    }
}

/// Extends the claim on `ids` until `delivery_finished` is cancelled, and returns its last `claimed_until`.
async fn renew_claim<S: Sink>(
    db: &Database,
    ids: Vec<i64>,
    mut claimed_until: Time,
    delivery_finished: &CancellationToken,
) -> Time {
    while delivery_finished.run_until_cancelled(tokio::time::sleep(RENEWAL_INTERVAL)).await.is_some() {
        let renewal = db.write(async |conn| {
            let claimed_ids = outbox::lock_claimed_rows(conn, S::DESTINATION, &ids, claimed_until).await?;
            let renewed_until = state::read_clock(conn).await?.now + CLAIM_DURATION;
            outbox::set_claimed_until(conn, S::DESTINATION, &claimed_ids, renewed_until).await.map(|()| renewed_until)
        });
        match renewal.await {
            Ok(renewed_until) => claimed_until = renewed_until,
            // An expired claim causes at worst a second delivery.
            Err(error) => tracing::debug!(error = error.to_string(), "renewing a claim on outbox rows failed"),
        }
    }
    claimed_until
}

/// A row that another worker has claimed since is left to that worker, unless all of it has been delivered.
async fn record_undelivered_rows<S: Sink>(
    conn: &mut Conn<'_>,
    undelivered_rows: &[UndeliveredEntries<S::Entry>],
    claimed_until: Time,
    max_backoff: Duration,
) -> Result<()> {
    let (mut finished_rows, mut unfinished_ids) = (Vec::new(), Vec::new());
    for undelivered in undelivered_rows {
        match undelivered.is_empty() {
            true => finished_rows.push((undelivered.id, undelivered.created_at)),
            false => unfinished_ids.push(undelivered.id),
        }
    }
    if !unfinished_ids.is_empty() {
        let claimed_ids = outbox::lock_claimed_rows(conn, S::DESTINATION, &unfinished_ids, claimed_until).await?;
        let (now, mut failures) = (state::read_clock(conn).await?.now, Vec::new());
        for undelivered in undelivered_rows {
            let &UndeliveredEntries { id, created_at, attempt_count, .. } = undelivered;
            if !claimed_ids.contains(&id) {
                continue;
            }
            outbox::insert_row(conn, S::DESTINATION, created_at, &undelivered.unattempted_entries).await?;
            for (reason, entries) in &undelivered.parked_entries {
                outbox::insert_parked_row(conn, S::DESTINATION, created_at, entries, reason).await?;
            }
            let Some(error) = undelivered.error.clone() else {
                finished_rows.push((id, created_at));
                continue;
            };
            if undelivered.has_removed_entries {
                outbox::update_entries(conn, S::DESTINATION, id, &undelivered.retried_entries).await?;
            }
            let retry_at = now + outcome::compute_retry_delay(attempt_count, max_backoff);
            failures.push(Failure { id, attempt_count, retry_at, error });
        }
        outbox::record_failures(conn, S::DESTINATION, &failures).await?;
    }
    outbox::delete_rows(conn, S::DESTINATION, &finished_rows).await
}
