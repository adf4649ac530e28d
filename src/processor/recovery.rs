//! The second half of a batch: as many release transactions as hot rows and failing orders make necessary.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::recovery_action::{Failure, RecoveryAction};
use super::transaction::Outcome;
use super::{EvaluatedOrder, OrderProcessor};
use crate::domain::contention;
use crate::domain::policy::{Decision, ReleaseFailure};
use crate::domain::timer::State;
use crate::release::StockRow;
use crate::storage::clock::ClockReading;
use crate::{Fault, Result};

/// How long `LockTimeoutPolicy::Long` bisects to find the order for which a statement or a trigger blocks on a lock.
const ISOLATION_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a batch waits for stock rows that checkouts hold.
#[derive(Debug, Clone, Copy)]
pub enum LockTimeoutPolicy {
    /// Other orders are waiting behind this batch.
    Short,
    Long,
}

/// Orders for one transaction, sorted by id.
struct Attempt<'a> {
    orders: Vec<EvaluatedOrder<'a>>,
    /// The stock rows to wait for before any other lock is taken.
    prelock_rows: Vec<StockRow>,
}

impl<'a> Attempt<'a> {
    fn new(orders: Vec<EvaluatedOrder<'a>>) -> Self {
        Self { orders, prelock_rows: Vec::new() }
    }
}

impl OrderProcessor {
    pub(super) async fn release_orders<'a>(
        &self,
        candidates: Vec<EvaluatedOrder<'a>>,
        lock_timeout: LockTimeoutPolicy,
    ) -> Result<Vec<EvaluatedOrder<'a>>> {
        let (row_timeout, contention_timeout, isolate_until) = match lock_timeout {
            LockTimeoutPolicy::Short => (Duration::from_millis(200), Duration::from_millis(200), None),
            LockTimeoutPolicy::Long => {
                (Duration::from_millis(1500), Duration::from_secs(5), Some(Instant::now() + ISOLATION_TIMEOUT))
            }
        };
        let (mut released, mut others, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        let (mut tried_rows, mut contention_deadline) = (BTreeSet::new(), None);
        let mut attempts = vec![Attempt::new(candidates)];
        while let Some(Attempt { mut orders, mut prelock_rows }) = attempts.pop() {
            if orders.is_empty() {
                continue;
            }
            let size = self.lock_flow_controller().get_transaction_size();
            if orders.len() > size {
                attempts.push(Attempt::new(orders.split_off(size)));
            }
            let mut defer = |orders: Vec<EvaluatedOrder<'a>>, failure: ReleaseFailure| {
                failed.extend(orders.into_iter().map(|order| (order, failure.clone())))
            };
            if !prelock_rows.is_empty()
                && *contention_deadline.get_or_insert_with(|| Instant::now() + contention_timeout) < Instant::now()
            {
                defer(orders, ReleaseFailure::Contended);
                continue;
            }
            let keys = orders.iter().map(|order| &order.lookup.as_row().expect("only a found order is due").key);
            let keyed: Vec<_> = orders.iter().map(|order| order.requests).zip(keys).collect();
            match self.run_transaction(&keyed, &prelock_rows, row_timeout).await {
                Ok(outcomes) => {
                    let (mut remaining, mut blocked_rows, count_before) = (Vec::new(), Vec::new(), released.len());
                    for (order, outcome) in orders.into_iter().zip(outcomes) {
                        match outcome {
                            Outcome::Evaluated(order) if order.is_due() => released.push(order),
                            Outcome::Evaluated(order) => others.push(order),
                            Outcome::Busy => defer(vec![order], ReleaseFailure::OrderLocked),
                            Outcome::Blocked(blocked) => {
                                remaining.push(order);
                                blocked_rows.push(blocked);
                            }
                        }
                    }
                    let successful_rows = if released.len() > count_before { &prelock_rows[..] } else { &[] };
                    let prelock_rows = contention::choose_prelock_rows(&blocked_rows, successful_rows, &mut tried_rows);
                    attempts.push(Attempt { orders: remaining, prelock_rows });
                }
                Err(error) => {
                    // If the connection is down rather than the statement slow, the next transaction cannot begin.
                    let fault = if error.is_statement_timeout() { Fault::Rows } else { error.fault() };
                    let may_isolate = isolate_until.is_some_and(|until| Instant::now() <= until);
                    let (message, order_count) = (error.to_string(), orders.len());
                    match (Failure { fault, message, order_count, prelock_rows: &prelock_rows, may_isolate })
                        .choose_action()
                    {
                        RecoveryAction::ReversePrelock => {
                            prelock_rows.reverse();
                            attempts.push(Attempt { orders, prelock_rows });
                        }
                        RecoveryAction::SkipPrelock => attempts.push(Attempt::new(orders)),
                        RecoveryAction::Bisect => {
                            let second_half = orders.split_off(orders.len() / 2);
                            attempts.extend([second_half, orders].map(Attempt::new));
                        }
                        RecoveryAction::Defer(failure) => defer(orders, failure),
                        RecoveryAction::Abort => return Err(error),
                    }
                }
            }
        }
        others.extend(self.evaluate_failures(failed).await?);
        self.store_decisions(&mut others).await?;
        released.extend(others);
        Ok(released)
    }

    async fn evaluate_failures<'a>(
        &self,
        failed: Vec<(EvaluatedOrder<'a>, ReleaseFailure)>,
    ) -> Result<Vec<EvaluatedOrder<'a>>> {
        if failed.is_empty() {
            return Ok(Vec::new());
        }
        let reading = ClockReading::read(&mut self.store.db.connect().await?).await?;
        let evaluate = |(mut order, failure): (EvaluatedOrder<'a>, _)| {
            if let Decision::Release(due) = order.decision {
                order.decision = self.policy.evaluate_failure(&failure, &order.timer, due, reading.clock.now);
            }
            if let ReleaseFailure::Failed(error) | ReleaseFailure::Forbidden(error) = failure
                && order.timer.schedule.state != State::Failing
            {
                tracing::warn!(order_id = order.get_id().as_str(), error, "releasing failed, and will be tried again");
            }
            EvaluatedOrder { reading, ..order }
        };
        Ok(failed.into_iter().map(evaluate).collect())
    }
}
