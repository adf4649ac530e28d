//! Decides what remains of the claimed rows after a delivery attempt, and when they are retried.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::domain::Time;
use crate::domain::timer::compute_backoff;
use crate::storage::outbox::OutboxRow;

/// The result of an attempt to deliver one entry. Its text is stored and shown, so it must contain no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    /// The entry is attempted again after a backoff. The text is the error.
    Retry(String),
    /// The entry is not attempted again until an operator replays it. The text is the reason.
    Park(String),
    /// The entry was not sent. It moves to a new row, which is due at once.
    Unattempted,
}

/// The entries of one row that an attempt has not delivered.
#[derive(Debug, PartialEq, Eq)]
pub struct UndeliveredEntries<E> {
    pub id: i64,
    pub created_at: Time,
    pub attempt_count: u32,
    pub retried_entries: Vec<E>,
    /// The error of the first of `retried_entries`, or `None` if that is empty.
    pub error: Option<String>,
    /// Whether `retried_entries` has fewer entries than are stored.
    pub has_removed_entries: bool,
    pub unattempted_entries: Vec<E>,
    /// By reason.
    pub parked_entries: BTreeMap<String, Vec<E>>,
}

impl<E> UndeliveredEntries<E> {
    pub fn is_empty(&self) -> bool {
        self.retried_entries.is_empty() && self.unattempted_entries.is_empty() && self.parked_entries.is_empty()
    }
}

/// Consumes one of `outcomes` for each entry of `row`.
pub fn apply_outcomes<E>(row: OutboxRow<E>, outcomes: &mut impl Iterator<Item = Outcome>) -> UndeliveredEntries<E> {
    let OutboxRow { id, created_at, attempt_count, entries } = row;
    let (entry_count, mut retried_entries, mut error) = (entries.len(), Vec::new(), None);
    let (mut unattempted_entries, mut parked_entries) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for entry in entries {
        match outcomes.next().expect("a sink returns an outcome for each entry") {
            Outcome::Delivered => {}
            Outcome::Retry(message) => {
                error.get_or_insert(message);
                retried_entries.push(entry);
            }
            Outcome::Unattempted => unattempted_entries.push(entry),
            Outcome::Park(reason) => parked_entries.entry(reason).or_default().push(entry),
        }
    }
    let has_removed_entries = retried_entries.len() < entry_count;
    // The backoff does not grow while the destination accepts some of the entries.
    let attempt_count = if has_removed_entries { attempt_count.max(1) } else { attempt_count.saturating_add(1) };
    UndeliveredEntries {
        id,
        created_at,
        attempt_count,
        retried_entries,
        error,
        has_removed_entries,
        unattempted_entries,
        parked_entries,
    }
}

/// Returns the delay after `attempt_count` failed attempts. The first is one second.
pub fn compute_retry_delay(attempt_count: u32, max_backoff: Duration) -> Duration {
    compute_backoff(attempt_count.saturating_add(1), max_backoff)
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Delivered, Park, Retry};
    use super::*;

    fn build_row(entries: &str) -> OutboxRow<char> {
        OutboxRow { id: 1, created_at: Time::UNIX_EPOCH, attempt_count: 3, entries: entries.chars().collect() }
    }

    #[test]
    fn backoff_doubles_up_to_the_maximum() {
        let seconds =
            [1, 2, 3, 9, 10, u32::MAX].map(|count| compute_retry_delay(count, Duration::from_mins(5)).as_secs());
        assert_eq!(seconds, [1, 2, 4, 256, 300, 300]);
    }

    #[test]
    fn each_entry_follows_its_own_outcome() {
        let outcomes = [Delivered, Retry("first".into()), Park("type".into()), Retry("second".into())];
        let mut outcomes = outcomes.into_iter().chain([Retry("third".into()), Delivered]);

        let [mixed, failed, delivered] = ["abcd", "e", "f"].map(|text| apply_outcomes(build_row(text), &mut outcomes));

        assert_eq!((mixed.retried_entries, mixed.error.as_deref()), (vec!['b', 'd'], Some("first")));
        assert_eq!(mixed.parked_entries, BTreeMap::from([("type".into(), vec!['c'])]));
        assert_eq!((mixed.has_removed_entries, mixed.attempt_count), (true, 3));
        assert_eq!((failed.has_removed_entries, failed.attempt_count), (false, 4));
        assert!(delivered.is_empty());
    }
}
