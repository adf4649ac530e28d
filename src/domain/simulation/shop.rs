//! Random buyers and operators, and the model: the earliest time at which each order may be released.

use super::broker::{Broker, Message};
use super::worker::{MAX_OUTAGE_GRACE, OUTAGE_THRESHOLD, OrderTable, Worker};
use crate::domain::at;
use crate::domain::order::Order;
use crate::domain::signal::SignalKind;

const ID_COUNT: usize = 6;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Status {
    #[default]
    Absent,
    Unpaid,
    Paid,
    Cancelled,
    Released,
}

#[derive(Debug, Default)]
struct Model {
    status: Status,
    created_at: i64,
    /// The end of the window that the buyer was given. `None` if the order must not be released at all.
    deadline: Option<i64>,
    /// The latest deadline of any message with this id. It decides whether a grace period applies.
    last_expiry: i64,
    /// The end of every extension and grace.
    not_before: i64,
    /// A message whose order was rolled back, and whether a worker has found that order missing after its window.
    rolled_back: Option<(Message, bool)>,
    history: Vec<String>,
}

pub struct Shop {
    maps_created: bool,
    orders: [Model; ID_COUNT],
    is_paused: bool,
    heartbeat_at: Option<i64>,
}

impl OrderTable for Shop {
    fn read_order(&mut self, id: usize, now: i64) -> Option<Order> {
        let model = &mut self.orders[id];
        if let Some((message, was_seen)) = &mut model.rolled_back {
            *was_seen |= now >= message.published_at + message.ttl;
        }
        let created = self.maps_created.then(|| at(model.created_at));
        (model.status != Status::Absent).then(|| Order {
            unpaid: model.status == Status::Unpaid,
            created,
            ..Order::default()
        })
    }

    fn mark_released(&mut self, id: usize) {
        self.orders[id].status = Status::Released;
    }

    fn log_event(&mut self, id: usize, now: i64, event: String) {
        self.orders[id].history.push(format!("{now}: {event}"));
    }
}

impl Shop {
    pub fn new(maps_created: bool) -> Self {
        Self { maps_created, orders: Default::default(), is_paused: false, heartbeat_at: None }
    }

    pub fn perform_random_action(
        &mut self,
        rng: &mut fastrand::Rng,
        broker: &mut Broker,
        worker: &mut Worker,
        now: i64,
    ) {
        match rng.u32(..200) {
            0 => {
                self.is_paused = true;
                worker.pause(now);
            }
            1..=5 => self.resume(worker, rng.i64(0..90), now),
            6..=60 => self.change_random_order(rng, broker, worker, now),
            _ => {}
        }
    }

    pub fn resume(&mut self, worker: &mut Worker, grace: i64, now: i64) {
        if std::mem::take(&mut self.is_paused) {
            worker.resume(grace, now);
            self.grant_grace(grace, now);
        }
    }

    pub fn record_heartbeat(&mut self, now: i64) {
        let gap = self.heartbeat_at.replace(now).map_or(0, |last| now - last);
        if gap > OUTAGE_THRESHOLD {
            self.grant_grace(gap.min(MAX_OUTAGE_GRACE), now);
        }
    }

    fn grant_grace(&mut self, grace: i64, now: i64) {
        for model in self
            .orders
            .iter_mut()
            .filter(|model| model.deadline.is_some_and(|deadline| deadline.max(model.last_expiry) <= now))
        {
            model.not_before = model.not_before.max(now + grace);
        }
    }

    fn change_random_order(&mut self, rng: &mut fastrand::Rng, broker: &mut Broker, worker: &mut Worker, now: i64) {
        let id = rng.usize(..ID_COUNT);
        // Few distinct TTLs, so that two messages often have the same.
        let message = Message { id, ttl: [10, 10, 40, 40, 120][rng.usize(..5)], published_at: now };
        let model = &mut self.orders[id];
        let mut start_window = |model: &mut Model| {
            broker.publish(message);
            // A message of its own replaces the window that an order had from a rolled-back one.
            let current = model.deadline.filter(|_| model.status == Status::Unpaid).min(Some(model.last_expiry));
            (model.status, model.rolled_back, model.not_before) = (Status::Unpaid, None, 0);
            model.last_expiry = model.last_expiry.max(now + message.ttl);
            model.deadline = current.max(Some(now + message.ttl));
        };
        let event = match (model.status, rng.u32(..10), model.rolled_back) {
            (Status::Absent, 0..=4, Some((message, was_seen))) if self.maps_created || was_seen => {
                // A creation time may be up to two seconds late.
                let start = message.published_at.max(now - 2);
                (model.status, model.rolled_back, model.not_before) = (Status::Unpaid, None, 0);
                (model.created_at, model.deadline) = (now, Some(start + message.ttl));
                "placed with the message of a rolled-back order"
            }
            (Status::Absent, 5, _) => {
                worker.replay(id, now);
                "replayed"
            }
            (Status::Absent, 6 | 7, None) => {
                broker.publish(message);
                model.last_expiry = model.last_expiry.max(now + message.ttl);
                model.rolled_back = Some((message, false));
                "announced and rolled back"
            }
            (Status::Absent, 8, _) | (Status::Absent, _, None) => {
                model.created_at = now;
                start_window(model);
                "placed"
            }
            (Status::Unpaid, 0, _) => {
                model.status = Status::Paid;
                "paid"
            }
            (Status::Unpaid, 1 | 2, _) => {
                model.status = Status::Cancelled;
                "cancelled by the shop"
            }
            (Status::Unpaid, 3, _) => {
                worker.cancel(id, now);
                model.status = Status::Released;
                "cancelled by command"
            }
            (Status::Unpaid, 4, _) => {
                model.not_before = model.not_before.max(now + message.ttl);
                worker.extend(id, now + message.ttl);
                "extended"
            }
            (Status::Unpaid, 5, _) => {
                let not_before = model.not_before.min(worker.get_extension(id));
                start_window(model);
                model.not_before = not_before;
                "announced again"
            }
            (Status::Unpaid, 6, _) if model.deadline <= Some(model.last_expiry) => {
                broker.release_queue.push_back((message, SignalKind::Direct));
                "sent to the release key"
            }
            (Status::Cancelled | Status::Released, 0..=5, _) => {
                start_window(model);
                "reopened"
            }
            (Status::Paid | Status::Cancelled | Status::Released, 6 | 7, _) => {
                (model.status, model.deadline) = (Status::Absent, None);
                "deleted"
            }
            _ => return,
        };
        self.log_event(id, now, format!("{event}, TTL {}", message.ttl));
    }

    /// The order was unpaid when the worker read it in this step.
    pub fn check_release(&mut self, id: usize, now: i64) -> Result<(), String> {
        let model = &self.orders[id];
        match model.deadline.map(|deadline| deadline.max(model.not_before)) {
            Some(earliest) if earliest <= now && !self.is_paused => Ok(()),
            earliest => {
                Err(self.describe_violation(id, format!("was released at {now}, but not due before {earliest:?}")))
            }
        }
    }

    pub fn check_nothing_is_forgotten(&self) -> Result<(), String> {
        match self.orders.iter().position(|model| model.status == Status::Unpaid) {
            Some(id) => Err(self.describe_violation(id, "was never released".into())),
            None => Ok(()),
        }
    }

    fn describe_violation(&self, id: usize, violation: String) -> String {
        let history = &self.orders[id].history;
        let recent = history[history.len().saturating_sub(25)..].join("\n");
        format!("order {id} {violation} (created mapped: {})\n{recent}", self.maps_created)
    }
}
