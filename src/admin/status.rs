//! Order counts and the pause state, across all workers.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::Result;
use crate::domain::destination::Destination;
use crate::domain::timer::State;
use crate::domain::{Time, get_duration_between};
use crate::storage::outbox::backlog::{Backlog, read_backlog};
use crate::storage::{Store, state, timers, unreadable};

/// An order counts as overdue once it has been due for this long.
pub const OVERDUE_THRESHOLD: Duration = Duration::from_secs(2);

#[derive(Debug, Default, Serialize)]
pub struct Status {
    pub now: Time,
    /// Orders that have a timer and are not parked. A paid one counts until its next evaluation.
    pub waiting: i64,
    pub overdue: i64,
    pub oldest_overdue_seconds: f64,
    /// Orders, ids that match none, unreadable messages and outbox entries.
    pub parked: i64,
    /// Events for the broker.
    pub unsent_events: i64,
    /// Why the broker did not accept events that are still unsent.
    pub event_error: Option<String>,
    /// Each configured destination.
    pub destinations: BTreeMap<Destination, Backlog>,
    /// Unpaid orders that are deferred because their row deadline is implausible.
    pub implausible_deadlines: i64,
    /// The end of a running grace after an outage or a pause.
    pub grace_until: Option<Time>,
    /// Set while the workers only record what they would release.
    pub shadow_since: Option<Time>,
    /// Orders that shadow mode would have released, and that are still unpaid. They are neither waiting nor overdue.
    pub shadowed: i64,
    pub paused: bool,
    pub paused_since: Option<Time>,
    pub resumes_at: Option<Time>,
    /// Why this account cannot release orders now. A pause is not such a reason.
    pub stopped_reason: Option<String>,
}

/// Reads the counts, and probes whether a release could succeed.
pub async fn read(store: &Store) -> Result<Status> {
    let status = read_counts(store).await?;
    let stopped_reason = super::probe::probe_release(store).await.err().map(|failure| failure.to_string());
    Ok(Status { stopped_reason, ..status })
}

/// Leaves `stopped_reason` unset.
pub async fn read_counts(store: &Store) -> Result<Status> {
    let conn = &mut store.db.connect().await?;
    let clock = state::read_clock(conn).await?;
    let pause = clock.pause.filter(|_| clock.is_paused());
    // Events that were stored before the broker was disabled count as unsent too.
    let amqp_backlog = read_backlog(conn, Destination::Amqp, clock.now).await?;
    let mut status = Status {
        now: clock.now,
        parked: unreadable::count(conn).await?,
        unsent_events: amqp_backlog.pending,
        event_error: amqp_backlog.last_error.clone(),
        grace_until: clock.get_grace_end(),
        shadow_since: clock.shadow_since,
        paused: clock.is_paused(),
        paused_since: pause.map(|pause| pause.since),
        resumes_at: pause.and_then(|pause| pause.until),
        ..Status::default()
    };
    for &destination in &store.mapping.destinations {
        let backlog = match destination {
            Destination::Amqp => amqp_backlog.clone(),
            _ => read_backlog(conn, destination, clock.now).await?,
        };
        status.parked += backlog.parked;
        status.destinations.insert(destination, backlog);
    }
    for counts in timers::count_by_state(conn, clock.now - OVERDUE_THRESHOLD).await? {
        status.implausible_deadlines += counts.implausible_count;
        match counts.state {
            State::Dropped => {}
            State::Shadowed => status.shadowed += counts.count,
            State::Parked | State::Orphaned => status.parked += counts.count,
            State::Missing => status.waiting += counts.count,
            _ => {
                status.waiting += counts.count;
                status.overdue += counts.overdue_count;
                let age =
                    counts.overdue_since.map_or(0.0, |since| get_duration_between(since, clock.now).as_secs_f64());
                status.oldest_overdue_seconds = status.oldest_overdue_seconds.max(age);
            }
        }
    }
    Ok(status)
}
