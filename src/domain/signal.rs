//! Converts one message into facts about its order's deadline.

use std::time::Duration;

use super::deadline::{CREATION_TOLERANCE, DeadlineFacts, DeadlineSource, Expiry, MessageDeadline};
use super::{DAY, Time, get_duration_between};

/// How a message reached the worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SignalKind {
    /// An order-created message whose window is still running.
    Announcement,
    /// The watch queue's copy of an order-created message, which expired before a worker consumed it.
    WatchExpiry,
    /// The delay queue's copy, which expired. A queue TTL or a policy may have shortened its window.
    Expiry,
    /// The delay queue's copy, which is known to have left the queue before its window ended.
    Eviction,
    /// Published to the release key with no delay: the sender states that the order is due.
    Direct,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeadlineHint {
    pub kind: SignalKind,
    /// `None` if the window is the TTL of the shop's own delay queue.
    pub window: Option<Duration>,
    /// Whether the message has a TTL, so that the broker delivers it only within its window.
    pub has_ttl: bool,
    /// An absolute time that a header states.
    pub delivery_time: Option<Time>,
    /// The publication time that a message from a producer's own delay queue states, in whole seconds.
    pub published_at: Option<Time>,
}

/// A hint, with the interval in which its message entered the queue that the worker consumed.
#[derive(Debug, Clone, Copy)]
pub struct DeadlineSignal {
    pub hint: DeadlineHint,
    /// `None` if the worker has not seen that queue empty since it subscribed.
    pub enqueued_after: Option<Time>,
    pub received_at: Time,
}

impl DeadlineHint {
    pub fn new(kind: SignalKind, window: Option<Duration>) -> Self {
        Self { kind, window, has_ttl: true, delivery_time: None, published_at: None }
    }

    /// Merges `delivery_time` into the window, using whichever ends later.
    fn resolve_window(self, received_at: Time) -> (SignalKind, Option<Duration>) {
        let remaining = self.delivery_time.map(|time| get_duration_between(received_at, time));
        let is_delayed = remaining.is_some_and(|remaining| !remaining.is_zero());
        match self.kind {
            SignalKind::Announcement => (self.kind, self.window.max(remaining)),
            SignalKind::WatchExpiry | SignalKind::Direct if is_delayed => (SignalKind::Announcement, remaining),
            SignalKind::Expiry | SignalKind::Eviction if is_delayed => (SignalKind::Eviction, remaining),
            _ => (self.kind, self.window),
        }
    }

    /// The message's age, which is at least its queue's TTL, if the order was created after the message was published.
    fn infer_window(self, created: Option<Time>, received_at: Time) -> Option<Duration> {
        let published_at = self.published_at?;
        let is_newer = get_duration_between(published_at, created?) > CREATION_TOLERANCE;
        is_newer.then(|| get_duration_between(published_at, received_at).min(DAY))
    }
}

impl DeadlineSignal {
    /// `created` is the order's creation time, if its row has been read and has one.
    pub fn to_facts(self, created: Option<Time>) -> DeadlineFacts {
        use DeadlineSource::{Announcement, DeadLetter, Direct};
        let Self { hint, received_at, .. } = self;
        let enqueued_after = self.enqueued_after.unwrap_or(Time::UNIX_EPOCH);
        let (kind, window) = hint.resolve_window(received_at);
        let window = window.or_else(|| hint.infer_window(created, received_at));
        let length = window.unwrap_or_default();
        let make_deadline = |source, (earliest, latest)| Some(MessageDeadline { source, earliest, latest, window });
        let published_after = match window {
            Some(window) if hint.has_ttl => enqueued_after.max(received_at - window),
            _ => enqueued_after,
        };
        let running = (published_after + length, received_at + length);
        // A policy may have shortened the TTL, so the window has certainly ended only if `created + window` has passed.
        let expired = match (created, window) {
            (_, None) => (enqueued_after, received_at),
            (Some(created), Some(window)) if created + window <= received_at => (created + window, received_at),
            (Some(created), Some(window)) => (Time::UNIX_EPOCH, created + window),
            (None, Some(window)) => (Time::UNIX_EPOCH, received_at + window),
        };
        let empty = DeadlineFacts::default();
        let make_announcement =
            |time, deadline| DeadlineFacts { deadline, announced_at: Some(time), announcement_count: 1, ..empty };
        match (kind, window) {
            (SignalKind::Announcement, _) | (SignalKind::WatchExpiry, None) => DeadlineFacts {
                published_after: Some(published_after),
                ..make_announcement(received_at, window.and(make_deadline(Announcement, running)))
            },
            (SignalKind::WatchExpiry, Some(window)) => {
                make_announcement(received_at - window, make_deadline(Announcement, expired))
            }
            (SignalKind::Expiry, _) => {
                let expiry = Some(Expiry { window: length, received_at });
                DeadlineFacts { deadline: make_deadline(DeadLetter, expired), expiry, ..empty }
            }
            (SignalKind::Eviction, None) => empty,
            (SignalKind::Eviction, Some(_)) => DeadlineFacts { deadline: make_deadline(DeadLetter, running), ..empty },
            (SignalKind::Direct, _) => {
                DeadlineFacts { deadline: make_deadline(Direct, (enqueued_after, received_at)), ..empty }
            }
        }
    }
}
