//! One release transaction.

use std::time::{Duration, Instant};

use tokio::sync::MutexGuard;

use super::flow_control::{LockStrategy, Observation, TransactionPlan};
use super::{EvaluatedOrder, OrderProcessor, OrderRequests};
use crate::db::{Conn, LockWait, SUBSEQUENT_LOCK_TIMEOUT};
use crate::domain::contention::BlockedOrder;
use crate::domain::event::Cause;
use crate::domain::policy::Decision;
use crate::mapping::orders::{self, OrderLookup};
use crate::mapping::stock;
use crate::mapping::table::Key;
use crate::release::{DueOrder, Release, StockRow};
use crate::storage::clock::ClockReading;
use crate::storage::{log, state, timers};
use crate::{Fault, Result};

/// What a committed transaction did with one order.
#[expect(clippy::large_enum_variant, reason = "nearly every outcome is the large one")]
pub enum Outcome<'a> {
    Evaluated(EvaluatedOrder<'a>),
    /// Its row was locked, or does not exist.
    Busy,
    Blocked(BlockedOrder<StockRow>),
}

/// How a transaction must end. All but `Commit` are rolled back and retried.
enum Completion {
    /// With the orders that were left out, by index.
    Commit(Vec<(usize, BlockedOrder<StockRow>)>),
    StockLockTimedOut,
    StockConflict,
    Paused,
}

/// The locks by which release transactions serialize their stock updates. They would otherwise skip each other's rows.
/// The row locks alone guarantee correctness, so a worker that holds the state row too long is bypassed.
struct StockLock<'a> {
    /// False if the transaction holds a hot row, and so must not wait for one that may be retrying that row.
    may_wait: bool,
    /// Held until the transaction has ended.
    guard: Option<MutexGuard<'a, ()>>,
}

impl OrderProcessor {
    /// Releases each of `orders`, given with its primary key, that is due and not locked.
    /// It first waits for `prelock_rows`, the first of them for `row_timeout`.
    pub(super) async fn run_transaction<'a>(
        &self,
        orders: &[(OrderRequests<'a>, &Key)],
        prelock_rows: &[StockRow],
        row_timeout: Duration,
    ) -> Result<Vec<Outcome<'a>>> {
        let order_count = orders.len();
        let mut plan = self.lock_flow_controller().plan_transaction(order_count, Instant::now());
        if !prelock_rows.is_empty() {
            plan = TransactionPlan { strategy: LockStrategy::Pessimistic, stock_lock_timeout: None };
        }
        loop {
            let mut stock_lock = StockLock { may_wait: prelock_rows.is_empty(), guard: None };
            let mut transaction = self.store.db.begin().await?;
            let started_at = Instant::now();
            let work = async {
                self.prelock_stock(&mut transaction, prelock_rows, row_timeout).await?;
                let outcomes = self.lock_and_evaluate(&mut transaction, orders).await?;
                let completion = self.release_locked(&mut transaction, &outcomes, plan, &mut stock_lock).await?;
                Ok::<_, crate::Error>((completion, outcomes))
            };
            let (mut outcomes, blocked) = match work.await {
                Ok((Completion::Commit(blocked), outcomes)) => {
                    transaction.commit().await.map(|()| (outcomes, blocked))?
                }
                Ok((completion, _)) => {
                    transaction.roll_back().await?;
                    match completion {
                        Completion::StockLockTimedOut => {
                            self.record_observation(Observation::StockLockTimedOut);
                            plan.stock_lock_timeout = None;
                        }
                        Completion::StockConflict => {
                            self.record_observation(Observation::StockConflict);
                            plan.strategy = LockStrategy::Pessimistic;
                        }
                        Completion::Commit(_) | Completion::Paused => {}
                    }
                    continue;
                }
                Err(error) => {
                    drop(stock_lock);
                    if error.is_statement_timeout() {
                        self.record_observation(Observation::StatementTimedOut {
                            order_count,
                            elapsed: started_at.elapsed(),
                        });
                    }
                    return Err(transaction.abort(error).await);
                }
            };
            drop(stock_lock);
            self.record_observation(Observation::Committed { order_count, elapsed: started_at.elapsed() });
            for (index, blocked) in blocked {
                outcomes[index] = Outcome::Blocked(blocked);
            }
            let evaluated = outcomes
                .iter()
                .filter_map(|outcome| if let Outcome::Evaluated(order) = outcome { Some(order) } else { None });
            self.report_decisions(evaluated.filter(|order| order.is_due()));
            return Ok(outcomes);
        }
    }

    /// Only the first row gets the full `timeout`, while the transaction holds no lock.
    async fn prelock_stock(&self, conn: &mut Conn<'_>, rows: &[StockRow], mut timeout: Duration) -> Result<()> {
        for (counter, key) in rows {
            stock::lock_rows(
                conn,
                &self.store.mapping.restores[*counter].table,
                &[key],
                None,
                LockWait::Timeout(timeout),
            )
            .await?;
            timeout = SUBSEQUENT_LOCK_TIMEOUT;
        }
        if !rows.is_empty() {
            conn.set_lock_timeout(SUBSEQUENT_LOCK_TIMEOUT).await?;
        }
        Ok(())
    }

    /// Locks the orders and their timers, and evaluates each as it now is.
    async fn lock_and_evaluate<'a>(
        &self,
        conn: &mut Conn<'_>,
        orders: &[(OrderRequests<'a>, &Key)],
    ) -> Result<Vec<Outcome<'a>>> {
        let keys: Vec<_> = orders.iter().map(|(requests, key)| (&requests[0].id, *key)).collect();
        let locked = orders::lock_orders(conn, &self.store.mapping, &keys, LockWait::SkipLocked).await?;
        let ids: Vec<_> = locked.iter().flatten().map(|row| &row.id).collect();
        let stored = timers::read(conn, &ids, Some(LockWait::SessionDefault)).await?;
        let mut history = stored.into_iter().zip(log::find_histories(conn, &ids).await?);
        let reading = ClockReading::read(conn).await?;
        self.record_observation(Observation::RoundTrip(reading.round_trip));
        let evaluate = |((requests, _), row): (&(OrderRequests<'a>, _), Option<_>)| {
            let Some(row) = row else { return Outcome::Busy };
            let (stored, previous) = history.next().expect("each locked order has an entry");
            Outcome::Evaluated(EvaluatedOrder::evaluate(
                &self.policy,
                requests,
                OrderLookup::Row(row),
                stored,
                previous,
                reading,
            ))
        };
        Ok(orders.iter().zip(locked).map(evaluate).collect())
    }

    async fn release_locked<'a>(
        &'a self,
        conn: &mut Conn<'_>,
        outcomes: &[Outcome<'_>],
        plan: TransactionPlan,
        stock_lock: &mut StockLock<'a>,
    ) -> Result<Completion> {
        let (mut timer_ids, mut due_orders, mut now) = (Vec::new(), Vec::new(), None);
        for (index, outcome) in outcomes.iter().enumerate() {
            if let Outcome::Evaluated(
                order @ EvaluatedOrder { decision: Decision::Release(due_at), lookup: OrderLookup::Row(row), .. },
            ) = outcome
            {
                let (trigger, timer) = (order.get_trigger().as_str(), Some(&order.timer));
                due_orders.push(DueOrder { row, cause: Cause::Expired, trigger, due_at: Some(*due_at), timer });
                timer_ids.push((index, order.stored.as_ref().map(|_| order.get_id())));
                now = Some(order.reading.clock.now);
            }
        }
        let Some(now) = now else { return Ok(Completion::Commit(Vec::new())) };
        let release = Release::read(conn, &self.store.mapping, &due_orders).await?;
        let mut blocked_orders = Vec::new();
        match plan.strategy {
            LockStrategy::Optimistic { use_conditional_update } => {
                let release = release.cancel_optimistically(conn, now).await?;
                timers::remove(conn, &timer_ids.iter().filter_map(|(_, id)| *id).collect::<Vec<_>>()).await?;
                if let Some(retry) = self.acquire_stock_lock(conn, stock_lock, plan).await? {
                    return Ok(retry);
                }
                let restock = release.restock(conn, use_conditional_update).await?;
                self.record_contention(restock.is_lock_contended);
                if !restock.is_complete {
                    return Ok(Completion::StockConflict);
                }
            }
            LockStrategy::Pessimistic => {
                if let Some(retry) = self.acquire_stock_lock(conn, stock_lock, plan).await? {
                    return Ok(retry);
                }
                let release = release.lock_stock(conn, LockWait::SkipLocked).await?;
                self.record_contention(release.is_lock_contended());
                let mut released_ids = Vec::new();
                for ((index, id), blocked) in timer_ids.into_iter().zip(release.list_blocked_orders()) {
                    match blocked {
                        Some(blocked) => blocked_orders.push((index, blocked)),
                        None => released_ids.extend(id),
                    }
                }
                release.apply(conn, now, false).await?;
                timers::remove(conn, &released_ids).await?;
            }
        }
        // Without the state row's lock, a pause may have begun at any time.
        if plan.stock_lock_timeout.is_none() && state::read_clock(conn).await?.is_paused() {
            return Ok(Completion::Paused);
        }
        Ok(Completion::Commit(blocked_orders))
    }

    /// Returns why the transaction must be retried, if it must.
    async fn acquire_stock_lock<'a>(
        &'a self,
        conn: &mut Conn<'_>,
        stock_lock: &mut StockLock<'a>,
        plan: TransactionPlan,
    ) -> Result<Option<Completion>> {
        if stock_lock.may_wait {
            stock_lock.guard = Some(self.stock_lock.lock().await);
        }
        let Some(timeout) = plan.stock_lock_timeout else { return state::try_lock(conn).await.map(|()| None) };
        match state::lock(conn, timeout).await {
            Err(error) if error.fault() == Fault::Contention => return Ok(Some(Completion::StockLockTimedOut)),
            locked => locked?,
        }
        // `pause` takes the same lock, so it returns only after this transaction has ended or seen the pause.
        Ok(state::read_clock(conn).await?.is_paused().then_some(Completion::Paused))
    }

    fn record_contention(&self, is_lock_contended: bool) {
        if is_lock_contended {
            self.record_observation(Observation::StockContended);
        }
    }
}
