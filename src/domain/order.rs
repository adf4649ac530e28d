//! An order's mapped columns, and the rules that select its effective deadline.

use std::time::Duration;

use super::deadline::{Deadline, DeadlineFacts, DeadlineSource, PLAUSIBILITY_MARGIN};
use super::{Time, get_duration_between};

/// A row's window and a message's count as the same if they differ by no more than this.
const WINDOW_TOLERANCE: Duration = Duration::from_mins(1);

/// The values of the mapping's `orders.*` expressions for one row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Order {
    pub unpaid: bool,
    pub hold: bool,
    pub created: Option<Time>,
    pub deadline: Option<Time>,
}

/// An order's previous release and extensions, read from the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct OrderHistory {
    pub previous_release: Option<PreviousRelease>,
    /// The end of the longest extension since the last release.
    pub extended_until: Option<Time>,
}

/// An earlier release of the same id, with no later `replayed` or `revived` log entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PreviousRelease {
    pub released_at: Time,
    /// The row's deadline at that time, if it had not passed.
    pub row_deadline: Option<Time>,
    /// No order-created message had arrived by then, so the original one may still be in the watch queue.
    pub was_unannounced: bool,
}

/// The settings that select the effective deadline.
#[derive(Debug, Clone, Copy)]
pub struct DeadlineRules {
    /// The window of an order whose row deadline is implausible, if its row and messages give no window.
    pub default_window: Duration,
    pub unannounced_after: Option<Duration>,
    /// Whether `orders.deadline` is an expression. If so, a deadline at or before the creation time is a mapping error.
    pub is_deadline_computed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Resolution {
    pub deadline: Option<Deadline>,
    /// The row's deadline or creation time was ignored as implausible.
    pub is_implausible: bool,
    /// The order has no deadline other than the one that its previous release consumed.
    pub is_consumed: bool,
}

impl DeadlineRules {
    /// Selects the row deadline, else the message deadline, else `created + unannounced_after`. Skips a deadline that
    /// is implausible, or that `previous` has consumed.
    pub fn resolve_deadline(
        &self,
        order: Order,
        facts: &DeadlineFacts,
        previous: Option<PreviousRelease>,
        now: Time,
    ) -> Resolution {
        let message = facts.get_message_deadline(order.created, previous.is_some(), now);
        let age = order.created.zip(self.unannounced_after).map(|(created, age)| created + age);
        let has_candidate = order.deadline.is_some() || message.is_some() || age.is_some();
        // A row that was created after the release is another order.
        let previous = previous.filter(|previous| order.created.is_none_or(|created| created <= previous.released_at));
        let has_new_message = previous.is_none_or(|previous| previous.is_older_than_message(facts));
        let row = order.deadline.filter(|deadline| previous.is_none_or(|previous| !previous.has_consumed(*deadline)));
        let (message, age) = (message.filter(|_| has_new_message), age.filter(|_| previous.is_none()));

        let stated = if message.is_some() { row } else { row.or(age) };
        let is_implausible = stated.is_some_and(|stated| self.is_implausible(stated, order, facts));
        let deadline = match stated {
            Some(stated) if is_implausible => message.or_else(|| self.restart_window(stated, order, facts)),
            _ => stated.map(Deadline::at).or(message),
        };
        let is_consumed = has_candidate && !has_new_message && stated.is_none();
        Resolution { deadline, is_implausible, is_consumed }
    }

    /// Whether `stated`, a deadline from the row, indicates a wrong time zone or a wrong expression.
    fn is_implausible(&self, stated: Time, order: Order, facts: &DeadlineFacts) -> bool {
        let precedes_order =
            |time: Time| facts.get_lower_bound().is_some_and(|bound| time + PLAUSIBILITY_MARGIN < bound);
        // The row and the message state the same window, but the row's starts long before the message's.
        let is_shifted =
            order.created.zip(facts.deadline.and_then(|deadline| deadline.window)).is_some_and(|(created, window)| {
                precedes_order(created) && get_duration_between(created, stated).abs_diff(window) <= WINDOW_TOLERANCE
            });
        precedes_order(stated) || is_shifted || self.has_empty_window(order)
    }

    fn has_empty_window(&self, order: Order) -> bool {
        self.is_deadline_computed && order.deadline.is_some() && order.deadline <= order.created
    }

    /// The row's window, counted from when the order was first found.
    fn restart_window(&self, stated: Time, order: Order, facts: &DeadlineFacts) -> Option<Deadline> {
        let window =
            order.created.map(|created| get_duration_between(created, stated)).filter(|window| !window.is_zero());
        let start = facts.found_at.filter(|_| !self.has_empty_window(order))?;
        Some(Deadline::at(start + window.unwrap_or(self.default_window)))
    }
}

impl PreviousRelease {
    /// Whether an order-created message was published after this release.
    pub fn is_older_than_announcement(&self, facts: &DeadlineFacts) -> bool {
        let released_at = Some(self.released_at);
        let may_be_original =
            self.was_unannounced && facts.announcement_count < 2 && facts.published_after <= released_at;
        facts.announced_at > released_at && !may_be_original
    }

    /// Whether an order-created or direct message is newer than this release. A dead letter does not count, since it
    /// may belong to the released order.
    fn is_older_than_message(&self, facts: &DeadlineFacts) -> bool {
        let direct = facts.deadline.filter(|deadline| deadline.source == DeadlineSource::Direct);
        self.is_older_than_announcement(facts) || direct.is_some_and(|deadline| deadline.latest > self.released_at)
    }

    fn has_consumed(&self, row_deadline: Time) -> bool {
        row_deadline <= self.released_at || Some(row_deadline) == self.row_deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::at;
    use crate::domain::signal::{DeadlineHint, DeadlineSignal, SignalKind};

    const NOW: i64 = 100_000;
    const WINDOW: i64 = 1800;
    const RULES: DeadlineRules = DeadlineRules {
        default_window: Duration::from_secs(600),
        unannounced_after: None,
        is_deadline_computed: false,
    };

    fn receive(kind: SignalKind) -> DeadlineFacts {
        let hint = DeadlineHint::new(kind, Some(Duration::from_secs(WINDOW as u64)));
        DeadlineSignal { hint, enqueued_after: Some(at(NOW)), received_at: at(NOW) }.to_facts(None)
    }

    /// Times are relative to `NOW`.
    fn make_order(created: Option<i64>, deadline: Option<i64>) -> Order {
        let to_time = |offset| at(NOW + offset);
        Order { unpaid: true, hold: false, created: created.map(to_time), deadline: deadline.map(to_time) }
    }

    fn get_offset(resolution: Resolution) -> Option<i64> {
        resolution.deadline.map(|deadline| deadline.latest.timestamp() - NOW)
    }

    #[test]
    fn the_row_deadline_applies_unless_it_is_implausible() {
        let announced = receive(SignalKind::Announcement);
        let appeared = DeadlineFacts { missing_at: Some(at(NOW)), found_at: Some(at(NOW)), ..DeadlineFacts::default() };
        let computed = DeadlineRules { is_deadline_computed: true, ..RULES };
        let by_age = DeadlineRules { unannounced_after: Some(Duration::from_secs(900)), ..RULES };
        for (case, rules, facts, (created, deadline), expected) in [
            ("moved earlier", RULES, announced, (Some(0), Some(-60)), (Some(-60), false)),
            ("moved later", RULES, announced, (Some(0), Some(9000)), (Some(9000), false)),
            ("8 hours early", RULES, announced, (None, Some(WINDOW - 28_800)), (Some(WINDOW), true)),
            ("shifted", RULES, announced, (Some(-900), Some(WINDOW - 900)), (Some(WINDOW), true)),
            ("appears overdue", RULES, appeared, (Some(-28_800), Some(-28_000)), (Some(800), true)),
            ("appears overdue, no creation time", RULES, appeared, (None, Some(-28_000)), (Some(600), true)),
            ("appears aged", by_age, appeared, (Some(-28_800), None), (Some(900), true)),
            ("empty window", computed, announced, (Some(0), Some(0)), (Some(WINDOW), true)),
            ("empty window, no message", computed, appeared, (Some(0), Some(0)), (None, true)),
        ] {
            let resolution = rules.resolve_deadline(make_order(created, deadline), &facts, None, at(NOW));
            assert_eq!((get_offset(resolution), resolution.is_implausible), expected, "{case}");
        }
    }

    #[test]
    fn a_released_order_needs_a_new_deadline_or_message() {
        let previous =
            Some(PreviousRelease { released_at: at(NOW - 10), row_deadline: Some(at(NOW + 5)), was_unannounced: true });
        let received_late = DeadlineFacts { published_after: Some(at(NOW - 50)), ..receive(SignalKind::Announcement) };
        let none = DeadlineFacts::default();
        for (case, facts, (created, deadline), expected) in [
            ("the old deadline", none, (Some(-99), Some(-20)), None),
            ("the deadline at an early cancel", none, (Some(-99), Some(5)), None),
            ("the old dead letter", receive(SignalKind::Expiry), (Some(-99), None), None),
            ("its own message, received late", received_late, (Some(-99), None), None),
            ("a new deadline", none, (Some(-99), Some(60)), Some(60)),
            ("a new message", receive(SignalKind::Announcement), (Some(-99), Some(-20)), Some(WINDOW)),
            ("a new row", none, (Some(-5), Some(5)), Some(5)),
        ] {
            let resolution = RULES.resolve_deadline(make_order(created, deadline), &facts, previous, at(NOW));
            assert_eq!((get_offset(resolution), resolution.is_consumed), (expected, expected.is_none()), "{case}");
        }
    }
}
