//! Decides batch size, concurrency and lock strategy from what recent batches observed. It does no I/O and reads no clock.
//!
//! Large batches, several at once, release fastest. They also keep checkouts waiting for stock rows and for the
//! database. So a backlog starts throttled, in small batches one at a time, and is throttled again on lock contention.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

/// The smallest batch that counts as part of a backlog of releases.
const LARGE_BATCH_SIZE: usize = 50;
/// How long a backlog is throttled at first, to detect contention with checkouts.
const WARMUP_PERIOD: Duration = Duration::from_millis(100);
/// How long lock contention, or a full batch, affects the limits.
const OBSERVATION_TTL: Duration = Duration::from_secs(3);
/// The longest round trip to a database that is local and not overloaded.
const BASELINE_ROUND_TRIP: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchLimits {
    /// The most orders in a batch.
    pub size: usize,
    /// How many batches of that size one source may have in flight.
    pub concurrency: usize,
}

/// The properties of a mapping that limit its batches.
#[derive(Debug, Clone, Copy)]
pub struct MappingProfile {
    pub is_batchable: bool,
    /// Whether `orders.also` runs statements for each order.
    pub has_order_statements: bool,
    pub has_counters: bool,
}

/// When a transaction locks its stock rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LockStrategy {
    /// After all else is written, so that checkouts wait only briefly. With `use_conditional_update`, the update
    /// takes the locks itself. That saves a read, but one locked row then fails the transaction.
    Optimistic { use_conditional_update: bool },
    /// Before anything is written, so that blocked orders can be left out and shortfalls recorded.
    Pessimistic,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TransactionPlan {
    pub strategy: LockStrategy,
    /// How long to wait for other workers' stock lock. `None` bypasses them.
    pub stock_lock_timeout: Option<Duration>,
}

/// Work that waits while a backlog is released, because it would slow that down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeferrableWork {
    /// While timers release a backlog, its dead letters would only repeat their evaluations.
    DeadLetters,
    Events,
}

#[derive(Debug, Clone, Copy)]
pub enum Observation {
    BatchStarted {
        order_count: usize,
    },
    BatchFinished {
        order_count: usize,
        released_count: usize,
    },
    /// More timers were due than one round of batches holds, and a batch released most of its orders.
    TimerBacklog,
    RoundTrip(Duration),
    Committed {
        order_count: usize,
        elapsed: Duration,
    },
    StatementTimedOut {
        order_count: usize,
        elapsed: Duration,
    },
    /// Another transaction held a stock row.
    StockContended,
    /// An optimistic transaction found stock locked or insufficient, and rolled back.
    StockConflict,
    StockLockTimedOut,
}

#[derive(Debug)]
pub struct FlowController {
    profile: MappingProfile,
    /// Holds while batches are full.
    backlog: Expiry,
    warmup: Expiry,
    contention: Expiry,
    conflict: Expiry,
    stock_lock_bypass: Expiry,
    /// Holds after a large batch in which most orders were due.
    mostly_due: Expiry,
    release_backlog: Expiry,
    timer_backlog: Expiry,
    /// The latest round trips to the database.
    round_trips: [Duration; 3],
    /// Half the size of the last transaction in which a statement timed out, and how long that transaction ran.
    size_limit: Option<(usize, Duration)>,
}

/// The instant until which a condition holds.
#[derive(Debug, Clone, Copy)]
struct Expiry(Instant);

impl Expiry {
    fn is_active(self, now: Instant) -> bool {
        now < self.0
    }
}

impl FlowController {
    pub fn new(profile: MappingProfile, now: Instant) -> Self {
        let expired = Expiry(now);
        Self {
            profile,
            backlog: expired,
            warmup: expired,
            contention: expired,
            conflict: expired,
            stock_lock_bypass: expired,
            mostly_due: expired,
            release_backlog: expired,
            timer_backlog: expired,
            round_trips: Default::default(),
            size_limit: None,
        }
    }

    pub fn record_observation(&mut self, observation: Observation, now: Instant) {
        let expire_in = |milliseconds| Expiry(now + Duration::from_millis(milliseconds));
        match observation {
            Observation::BatchStarted { order_count } if order_count >= self.get_throttled_size() => {
                if !self.backlog.is_active(now) {
                    self.warmup = Expiry(now + WARMUP_PERIOD);
                }
                self.backlog = Expiry(now + OBSERVATION_TTL);
            }
            Observation::BatchFinished { order_count, released_count } if order_count >= LARGE_BATCH_SIZE => {
                self.mostly_due = expire_in(if released_count * 4 >= order_count * 3 { 1000 } else { 0 });
                // Unknown ids and paid orders are no backlog.
                if released_count >= LARGE_BATCH_SIZE {
                    self.release_backlog = expire_in(250);
                }
            }
            Observation::TimerBacklog => self.timer_backlog = expire_in(150),
            Observation::RoundTrip(round_trip) => {
                self.round_trips.rotate_left(1);
                self.round_trips[0] = round_trip;
            }
            Observation::Committed { order_count, elapsed } => {
                // Twice as many orders would not time out either.
                if let Some((limit, timeout)) = &mut self.size_limit
                    && order_count >= *limit
                    && elapsed * 3 < *timeout
                {
                    *limit = limit.saturating_mul(2);
                }
            }
            // A timeout of a single order is not caused by the batch size.
            Observation::StatementTimedOut { order_count, elapsed } if order_count > 1 => {
                self.size_limit = Some((order_count / 2, elapsed));
            }
            Observation::StockContended => self.contention = Expiry(now + OBSERVATION_TTL),
            Observation::StockConflict => self.conflict = expire_in(250),
            Observation::StockLockTimedOut => self.stock_lock_bypass = expire_in(1000),
            Observation::BatchStarted { .. }
            | Observation::BatchFinished { .. }
            | Observation::StatementTimedOut { .. } => {}
        }
    }

    /// A statement or a transaction for each order makes a batch slower, so such batches are smaller.
    pub fn get_max_limits(&self) -> BatchLimits {
        match self.profile {
            MappingProfile { is_batchable: false, .. } => BatchLimits { size: 100, concurrency: 1 },
            MappingProfile { has_order_statements: true, .. } => BatchLimits { size: 100, concurrency: 3 },
            _ => BatchLimits { size: 500, concurrency: 3 },
        }
    }

    /// With a long round trip, a small batch holds its rows as long as a large one, so the throttled size grows with it.
    pub fn plan_batches(&self, now: Instant) -> BatchLimits {
        let max_limits = self.get_max_limits();
        if self.is_unthrottled(now) {
            return max_limits;
        }
        let factor = self.get_round_trip().div_duration_f64(BASELINE_ROUND_TRIP).max(1.0);
        BatchLimits { size: max_limits.size.min((self.get_throttled_size() as f64 * factor) as usize), concurrency: 1 }
    }

    /// The most orders in one transaction, for which no statement is expected to time out.
    pub fn get_transaction_size(&self) -> usize {
        if self.profile.is_batchable { self.size_limit.map_or(usize::MAX, |(limit, _)| limit) } else { 1 }
    }

    /// Where nearly every order is due, the prefilter would only read each one twice.
    pub fn should_skip_prefilter(&self, order_count: usize, now: Instant) -> bool {
        self.mostly_due.is_active(now) && (LARGE_BATCH_SIZE..=self.get_transaction_size()).contains(&order_count)
    }

    pub fn plan_transaction(&self, order_count: usize, now: Instant) -> TransactionPlan {
        // The statements of such a mapping may read the counters, so they must not run concurrently with another release.
        let needs_early_locks = !self.profile.is_batchable && self.profile.has_counters;
        let strategy = match needs_early_locks || self.conflict.is_active(now) {
            true => LockStrategy::Pessimistic,
            false => LockStrategy::Optimistic {
                use_conditional_update: order_count >= LARGE_BATCH_SIZE && self.is_unthrottled(now),
            },
        };
        // Long enough for the last steps of several workers whose round trip is like this one's.
        let timeout = (Duration::from_millis(250) + self.get_round_trip() * 100).min(Duration::from_secs(3));
        TransactionPlan { strategy, stock_lock_timeout: (!self.stock_lock_bypass.is_active(now)).then_some(timeout) }
    }

    /// The instant until which `work` should wait, if that is after `now`.
    pub fn get_deferral(&self, work: DeferrableWork, now: Instant) -> Option<Instant> {
        let expiry = match work {
            DeferrableWork::DeadLetters => self.timer_backlog,
            // Without counters, consumers restore the stock from the events.
            DeferrableWork::Events if !self.profile.has_counters => return None,
            DeferrableWork::Events => self.release_backlog,
        };
        expiry.is_active(now).then_some(expiry.0)
    }

    fn is_unthrottled(&self, now: Instant) -> bool {
        self.backlog.is_active(now) && !self.warmup.is_active(now) && !self.contention.is_active(now)
    }

    fn get_throttled_size(&self) -> usize {
        self.get_max_limits().size / 4
    }

    fn get_round_trip(&self) -> Duration {
        self.round_trips.into_iter().min().unwrap_or_default()
    }
}
