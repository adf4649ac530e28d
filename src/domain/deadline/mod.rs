//! Facts about an order's deadline that come from messages and evaluations. Rescheduling a timer never erases them.

use std::cmp::{Ordering, Reverse, max_by_key};
use std::time::Duration;

use super::{DAY, DEFAULT_WINDOW, Time, get_duration_between};

/// Clock skew in the shop's servers, or column rounding, may make a creation time late by this much.
pub(super) const CREATION_TOLERANCE: Duration = Duration::from_secs(2);
/// A time in an order's row is implausible if it precedes [`DeadlineFacts::get_lower_bound`] by more than this.
pub const PLAUSIBILITY_MARGIN: Duration = Duration::from_mins(5);

/// Facts from any number of messages and evaluations. [`DeadlineFacts::merge`] is commutative and associative.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DeadlineFacts {
    pub deadline: Option<MessageDeadline>,
    /// The number of order-created messages received, redeliveries included.
    pub announcement_count: u32,
    /// The latest order-created message was published between `published_after` and `announced_at`.
    pub published_after: Option<Time>,
    pub announced_at: Option<Time>,
    pub expiry: Option<Expiry>,
    /// The last time at which the order was found not to exist.
    pub missing_at: Option<Time>,
    /// The first time after that at which it was found to exist.
    pub found_at: Option<Time>,
    /// A lower limit on the release time, from `extend` or the payment check.
    pub not_before: Option<Time>,
}

/// The interval that contains the deadline which messages give.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MessageDeadline {
    pub source: DeadlineSource,
    pub earliest: Time,
    pub latest: Time,
    /// The longest window of those messages.
    pub window: Option<Duration>,
}

/// In ascending order of precedence. A dead letter only repeats an announcement, and may belong to an older one. The
/// numbers are stored in the `due_source` column.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::FromRepr)]
#[repr(i64)]
pub enum DeadlineSource {
    Direct = 0,
    DeadLetter = 1,
    Announcement = 2,
}

/// The earliest received of the delay queue's dead letters with the longest window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expiry {
    pub window: Duration,
    pub received_at: Time,
}

/// A deadline that is known to lie in an interval. No release precedes `latest`; `earliest` decides whether a grace
/// period applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    pub earliest: Time,
    pub latest: Time,
}

impl Deadline {
    pub fn at(time: Time) -> Self {
        Self { earliest: time, latest: time }
    }
}

impl MessageDeadline {
    fn merge(self, other: Self) -> Self {
        // A repeated direct message must not postpone the release that it asks for.
        let select = if self.source == DeadlineSource::Direct { Time::min } else { Time::max };
        match self.source.cmp(&other.source) {
            Ordering::Less => other,
            Ordering::Greater => self,
            Ordering::Equal => Self {
                source: self.source,
                earliest: select(self.earliest, other.earliest),
                latest: select(self.latest, other.latest),
                window: self.window.max(other.window),
            },
        }
    }
}

impl DeadlineFacts {
    /// Returns the facts for an order that has no timer and that the sweep finds with `row_deadline`. If the earlier
    /// sweep up to `swept_through` covered that deadline, the order was missing at that time.
    pub fn from_sweep(row_deadline: Time, swept_through: Option<Time>, now: Time) -> Self {
        let missing_at =
            swept_through.map(|time| time.min(now)).filter(|time| row_deadline + PLAUSIBILITY_MARGIN < *time);
        Self { missing_at, found_at: missing_at.and(Some(now)), ..Self::default() }
    }

    pub fn merge(self, other: Self) -> Self {
        let get_rank = |expiry: &Option<Expiry>| expiry.map(|expiry| (expiry.window, Reverse(expiry.received_at)));
        Self {
            deadline: self.deadline.into_iter().chain(other.deadline).reduce(MessageDeadline::merge),
            announcement_count: self.announcement_count.saturating_add(other.announcement_count),
            published_after: self.published_after.max(other.published_after),
            announced_at: self.announced_at.max(other.announced_at),
            expiry: max_by_key(self.expiry, other.expiry, get_rank),
            missing_at: self.missing_at.max(other.missing_at),
            found_at: self.found_at.max(other.found_at),
            not_before: self.not_before.max(other.not_before),
        }
    }

    /// The deadline that messages give to an order with this creation time.
    ///
    /// `was_released` means that this id was released before, and the dead letter of that order may still arrive.
    pub fn get_message_deadline(&self, created: Option<Time>, was_released: bool, now: Time) -> Option<Deadline> {
        let MessageDeadline { earliest, latest, window, .. } = self.deadline?;
        let Some(window) = window else {
            let later = self.estimate_last_expiry(created).max(self.restart_unknown_window(created, was_released, now));
            return Some(Deadline { earliest, latest: later.unwrap_or(latest).max(latest) });
        };
        let confirmed = created.filter(|_| !was_released).and_then(|created| self.confirm_expiry(created + window));
        // An order that is newer than its message has committed late, or reuses the id. It gets a whole window.
        let restarted = self.get_start(created, now).map(|start| start + window);
        let restarted = restarted.filter(|end| *end > latest + window.min(CREATION_TOLERANCE));
        Some(Deadline { earliest, latest: restarted.unwrap_or(confirmed.unwrap_or(latest).min(latest)) })
    }

    /// Whether no copy of an order-created message has arrived.
    pub fn is_unannounced(&self) -> bool {
        self.announcement_count == 0 && self.expiry.is_none()
    }

    /// A time at which the order is known not to have existed, or its last message not to have been published.
    pub fn get_lower_bound(&self) -> Option<Time> {
        self.published_after.max(self.missing_at)
    }

    /// Returns the exact deadline of a message that was received late, if the dead letter certainly belongs to it.
    ///
    /// That requires a single announcement, received by `window_end` (the creation time plus the window), and a dead
    /// letter with the same TTL, received no earlier than `deadline.earliest`.
    fn confirm_expiry(&self, window_end: Time) -> Option<Time> {
        let (deadline, expiry) = (self.deadline?, self.expiry?);
        let is_own = self.announcement_count == 1
            && self.announced_at? <= window_end
            && deadline.window == Some(expiry.window)
            && deadline.earliest <= expiry.received_at;
        is_own.then_some(expiry.received_at.max(window_end))
    }

    /// When the last of several messages without a TTL leaves the shop's delay queue, at the latest.
    /// The first dead letter shows that the queue's TTL is at most the order's age at that time.
    fn estimate_last_expiry(&self, created: Option<Time>) -> Option<Time> {
        let first_expiry = self.expiry.filter(|_| self.announcement_count > 1)?.received_at;
        Some(
            self.announced_at?
                + created.map_or(DEFAULT_WINDOW, |created| get_duration_between(created, first_expiry).min(DAY)),
        )
    }

    /// The end of a default window, if the only messages are dead letters without a TTL and the order may be newer
    /// than they are: its id was released before or found missing, or it was created after they were received.
    fn restart_unknown_window(&self, created: Option<Time>, was_released: bool, now: Time) -> Option<Time> {
        let deadline = self.deadline.filter(|deadline| deadline.source == DeadlineSource::DeadLetter)?;
        let may_be_newer = was_released || self.missing_at.is_some() || created > Some(deadline.latest);
        let start = self.get_start(created, now).or(was_released.then_some(deadline.latest))?;
        (may_be_newer && self.announced_at.is_none()).then_some(start + DEFAULT_WINDOW)
    }

    /// Returns an upper bound on the order's creation time.
    fn get_start(&self, created: Option<Time>, now: Time) -> Option<Time> {
        match self.missing_at.filter(|missing_at| Some(*missing_at) >= self.announced_at) {
            Some(missing_at) => {
                created.filter(|created| *created + PLAUSIBILITY_MARGIN >= missing_at).or(self.found_at)
            }
            // A creation time in the future comes from a wrong clock or zone.
            None => created.filter(|created| *created <= now),
        }
    }
}

#[cfg(test)]
mod tests;
