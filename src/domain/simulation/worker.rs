//! A worker whose tables are maps. It calls `domain` as `ingest`, `scheduler` and `processor` do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::broker::{Broker, Message};
use crate::domain::at;
use crate::domain::deadline::DeadlineFacts;
use crate::domain::order::{DeadlineRules, Order, PreviousRelease};
use crate::domain::pause::{Clock, OutagePolicy, Pause};
use crate::domain::policy::{ExpiryPolicy, RowState};
use crate::domain::signal::{DeadlineHint, DeadlineSignal, SignalKind};
use crate::domain::timer::{Lane, REOPENED, Schedule, State, Timer};

pub const OUTAGE_THRESHOLD: i64 = 60;
pub const MAX_OUTAGE_GRACE: i64 = 90;
const POLICY: ExpiryPolicy = ExpiryPolicy {
    deadlines: DeadlineRules { default_window: to_duration(60), unannounced_after: None, is_deadline_computed: false },
    outage: OutagePolicy { threshold: to_duration(OUTAGE_THRESHOLD), max_grace: to_duration(MAX_OUTAGE_GRACE) },
    grace: Duration::ZERO,
    park_after: to_duration(5),
    has_payment_check: false,
    deletes_orders: false,
};

/// An injected defect in storing `DeadlineFacts`, which the simulation must detect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    /// A second message does not move the deadline.
    FirstMessageWins,
    /// Any dead letter replaces the stored deadline.
    DeadLetterOverrides,
    /// An order counts as having fallen due when its dead letter was received.
    GraceByReceipt,
    /// That an order was missing is known only from the timer's state.
    MissingIsState,
}

#[derive(Default)]
pub struct Worker {
    defect: Option<Defect>,
    timers: BTreeMap<usize, Timer>,
    releases: BTreeMap<usize, PreviousRelease>,
    clock: Clock,
    /// False while it consumes what the queues held when it started.
    has_caught_up: bool,
}

/// The shop's orders, as the worker sees them.
pub trait OrderTable {
    fn read_order(&mut self, id: usize, now: i64) -> Option<Order>;
    fn mark_released(&mut self, id: usize);
    fn log_event(&mut self, id: usize, now: i64, event: String);
}

const fn to_duration(seconds: i64) -> Duration {
    Duration::from_secs(seconds as u64)
}

impl Worker {
    pub fn new(defect: Option<Defect>) -> Self {
        Self { defect, ..Self::default() }
    }

    pub fn stop(&mut self) {
        self.has_caught_up = false;
    }

    pub fn pause(&mut self, now: i64) {
        self.clock = Clock { now: at(now), ..self.clock }.start_pause(None);
    }

    pub fn resume(&mut self, grace: i64, now: i64) {
        self.clock.pause =
            self.clock.pause.map(|pause| Pause { until: Some(at(now)), grace: to_duration(grace), ..pause });
    }

    pub fn replay(&mut self, id: usize, now: i64) {
        if let Some(timer) = self.timers.get_mut(&id).filter(|timer| timer.schedule.state.get_lane() == Lane::Parked) {
            timer.schedule = Schedule::wait_until(at(now));
            self.releases.remove(&id);
        }
    }

    /// After a release that preceded the order's message, a single message that is received late may be that one.
    /// Such an order is parked; this simulates the operator who replays it.
    pub fn replay_ambiguous_orders(&mut self, now: i64) {
        let is_ambiguous = |(id, release): (&usize, &PreviousRelease)| {
            (release.was_unannounced && self.timers.get(id)?.schedule.is_parked_for(REOPENED)).then_some(*id)
        };
        for id in Vec::from_iter(self.releases.iter().filter_map(is_ambiguous)) {
            self.replay(id, now);
        }
    }

    pub fn extend(&mut self, id: usize, until: i64) {
        let timer = self.timers.entry(id).or_insert_with(|| Timer { version: 1, ..Timer::new(at(until)) });
        timer.add_facts(DeadlineFacts { not_before: Some(at(until)), ..DeadlineFacts::default() }, at(until));
    }

    pub fn get_extension(&self, id: usize) -> i64 {
        self.timers.get(&id).and_then(|timer| timer.facts.not_before).map_or(0, |time| time.timestamp())
    }

    pub fn cancel(&mut self, id: usize, now: i64) {
        let was_unannounced = self.timers.get(&id).is_none_or(|timer| timer.facts.is_unannounced());
        self.record_release(id, was_unannounced, now);
    }

    fn record_release(&mut self, id: usize, was_unannounced: bool, now: i64) {
        self.releases.insert(id, PreviousRelease { released_at: at(now), row_deadline: None, was_unannounced });
    }

    /// Consumes both queues, processes the due timers, and returns the ids that it has released.
    pub fn run_step(
        &mut self,
        rng: &mut fastrand::Rng,
        broker: &mut Broker,
        shop: &mut impl OrderTable,
        now: i64,
    ) -> Vec<usize> {
        self.clock = Clock { now: at(now), ..self.clock }.record_heartbeat(POLICY.outage);
        // The ingest barrier puts the watch queue first.
        while let Some(message) = broker.watch_queue.pop_front() {
            shop.log_event(message.id, now, format!("watch copy, TTL {}", message.ttl));
            self.store_deadline(message);
            broker.expire_messages(now);
        }
        let mut requests = Vec::new();
        for (message, kind) in std::mem::take(&mut broker.release_queue) {
            let is_duplicated = rng.u32(..10) == 0;
            requests.extend(std::iter::repeat_n(
                (message.id, Some(self.to_signal(message, kind))),
                1 + usize::from(is_duplicated),
            ));
        }
        let due_timers =
            self.timers.iter().filter(|(_, timer)| !self.clock.is_paused() && timer.schedule.next_run_at <= at(now));
        requests.extend(due_timers.map(|(id, _)| (*id, None)));
        rng.shuffle(&mut requests);
        self.has_caught_up = true;
        requests.into_iter().filter(|(id, signal)| self.evaluate(*id, *signal, shop, now)).map(|(id, _)| id).collect()
    }

    fn to_signal(&self, message: Message, kind: SignalKind) -> DeadlineSignal {
        let hint = DeadlineHint::new(kind, (kind != SignalKind::Direct).then(|| to_duration(message.ttl)));
        DeadlineSignal {
            hint,
            enqueued_after: self.has_caught_up.then_some(self.clock.now),
            received_at: self.clock.now,
        }
    }

    fn store_deadline(&mut self, message: Message) {
        let facts = self.to_signal(message, SignalKind::Announcement).to_facts(None);
        let run_by = facts.deadline.expect("the message has a TTL").latest;
        let timer = self.timers.entry(message.id).or_insert_with(|| Timer { version: 1, ..Timer::new(run_by) });
        if self.defect != Some(Defect::FirstMessageWins) || timer.facts.deadline.is_none() {
            timer.add_facts(facts, run_by);
        }
    }

    /// Returns whether it has released the order.
    fn evaluate(&mut self, id: usize, signal: Option<DeadlineSignal>, shop: &mut impl OrderTable, now: i64) -> bool {
        let Some(mut timer) = self.timers.get(&id).cloned().or(signal.map(|_| Timer::new(at(now)))) else {
            return false;
        };
        let order = shop.read_order(id, now);
        let facts = signal.map(|signal| signal.to_facts(order.and_then(|order| order.created))).unwrap_or_default();
        timer.facts = timer.facts.merge(facts);
        match (self.defect, &mut timer.facts.deadline) {
            (Some(Defect::DeadLetterOverrides), deadline) if facts.expiry.is_some() => *deadline = facts.deadline,
            (Some(Defect::GraceByReceipt), Some(deadline)) => deadline.earliest = deadline.latest,
            (Some(Defect::MissingIsState), _) if !matches!(timer.schedule.state, State::Missing | State::Orphaned) => {
                timer.facts.missing_at = timer.facts.missing_at.filter(|_| timer.facts.found_at.is_some());
            }
            _ => {}
        }
        let row = order.map_or(RowState::Missing, RowState::Order);
        let decision = POLICY.evaluate_order(row, &timer, self.releases.get(&id).copied(), self.clock);
        let schedule = decision.get_timer().map(|timer| (timer.schedule.state, timer.schedule.next_run_at.timestamp()));
        let hint = signal.map(|signal| (signal.hint.kind, signal.hint.window));
        shop.log_event(id, now, format!("{hint:?}: {} {schedule:?}", decision.as_str()));
        match decision.get_timer() {
            Some(timer) => self.timers.insert(id, Timer { version: 1, ..timer.clone() }),
            None => self.timers.remove(&id),
        };
        if decision.is_release() {
            self.record_release(id, timer.facts.is_unannounced(), now);
            shop.mark_released(id);
        }
        decision.is_release()
    }
}
