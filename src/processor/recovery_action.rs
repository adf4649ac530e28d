//! What to try after a release transaction has failed.

use crate::Fault;
use crate::domain::policy::ReleaseFailure;

#[derive(Debug)]
pub struct Failure<'a, Row> {
    pub fault: Fault,
    pub message: String,
    /// How many orders the transaction had, and the stock rows that it waited for.
    pub order_count: usize,
    pub prelock_rows: &'a [Row],
    /// Whether there is time to find out which of the orders blocks on a lock.
    pub may_isolate: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RecoveryAction {
    /// The checkouts may lock these rows in the reverse order.
    ReversePrelock,
    /// Some of the orders may be blocked by another row, which is free at times.
    SkipPrelock,
    Bisect,
    Defer(ReleaseFailure),
    /// The failure is not caused by these orders, so the whole batch fails.
    Abort,
}

impl<Row: Ord> Failure<'_, Row> {
    pub fn choose_action(self) -> RecoveryAction {
        let is_single = self.order_count == 1;
        match self.fault {
            Fault::Contention if self.prelock_rows.len() > 1 && self.prelock_rows.is_sorted() => {
                RecoveryAction::ReversePrelock
            }
            Fault::Contention if is_single || !self.may_isolate => RecoveryAction::Defer(ReleaseFailure::Contended),
            Fault::Contention if !self.prelock_rows.is_empty() => RecoveryAction::SkipPrelock,
            Fault::Outage | Fault::Setup => RecoveryAction::Abort,
            Fault::Forbidden if is_single => RecoveryAction::Defer(ReleaseFailure::Forbidden(self.message)),
            _ if is_single => RecoveryAction::Defer(ReleaseFailure::Failed(self.message)),
            _ => RecoveryAction::Bisect,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_order_that_fails_alone_is_deferred_as_failed() {
        for (fault, order_count, prelock_rows, may_isolate, expected) in [
            (Fault::Contention, 1, "ab", false, RecoveryAction::ReversePrelock),
            (Fault::Contention, 1, "ba", true, RecoveryAction::Defer(ReleaseFailure::Contended)),
            (Fault::Contention, 9, "a", false, RecoveryAction::Defer(ReleaseFailure::Contended)),
            (Fault::Contention, 9, "a", true, RecoveryAction::SkipPrelock),
            (Fault::Contention, 9, "", true, RecoveryAction::Bisect),
            (Fault::Outage, 1, "", true, RecoveryAction::Abort),
            (Fault::Setup, 9, "", true, RecoveryAction::Abort),
            (Fault::Forbidden, 9, "", false, RecoveryAction::Bisect),
            (Fault::Forbidden, 1, "", false, RecoveryAction::Defer(ReleaseFailure::Forbidden("cause".into()))),
            (Fault::Rows, 9, "a", false, RecoveryAction::Bisect),
            (Fault::Rows, 1, "", false, RecoveryAction::Defer(ReleaseFailure::Failed("cause".into()))),
        ] {
            let failure = Failure {
                fault,
                message: "cause".into(),
                order_count,
                prelock_rows: prelock_rows.as_bytes(),
                may_isolate,
            };
            assert_eq!(failure.choose_action(), expected, "{fault:?} {order_count} {prelock_rows:?} {may_isolate}");
        }
    }
}
