//! The simulated shop: it places orders, publishes their messages, and pays, cancels or extends them near their
//! deadlines.

mod library;
mod reopening;
mod sql;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use fastrand::Rng;

use super::amqp::Client;
use super::history::{Order, SKU_COUNT, format_order_id};
use super::redis;
use super::test_cluster::{TestCluster, sleep_ms};
use crate::harness::{Message, SECOND};
use reopening::ReopeningStep;

const DEFAULT_WINDOW: i64 = 3 * SECOND;
/// The interval at which each task processes its batch of due items.
const TICK_INTERVAL: i64 = 100;
const MAX_BATCH_SIZE: usize = 1000;
/// When the pending orders amount to this much time at the planned rate, each batch is limited to `MIN_BATCH_SIZE`.
const MAX_BACKLOG_DURATION: i64 = 15 * SECOND;
const MIN_BATCH_SIZE: usize = 3;
/// One order in this many is reopened, or has its id reused.
const REOPENING_INTERVAL: usize = 10;
/// Buyers are added to Redis for this many orders in advance, so that a Redis fault seldom stops the workload.
const BUYER_BATCH_SIZE: usize = 10 * MAX_BATCH_SIZE;

pub struct Workload<'a> {
    cluster: &'a TestCluster,
    shop_url: String,
    library_url: String,
    /// Set after the last fault is cleared, to stop placing orders.
    pub is_stopping: Cell<bool>,
    is_stopped: Cell<bool>,
    publications: TaskQueue<Publication>,
    /// Orders, and the status that the shop's own SQL is to give them.
    settlements: TaskQueue<(usize, &'static str)>,
    calls: TaskQueue<(usize, library::Call)>,
    reopenings: TaskQueue<ReopeningStep>,
    /// Reopened orders, each with the time at which its new message was sent and the deadline that it gives.
    timer_checks: TaskQueue<(usize, i64, i64)>,
}

enum Publication {
    Created { order: usize, ttl: i64 },
    Direct { order: usize },
    Unreadable { body: String },
    NoSuchOrder { id: String },
}

/// Scheduled items, keyed by due time.
struct TaskQueue<T>(RefCell<BTreeMap<i64, Vec<T>>>);

impl<T> TaskQueue<T> {
    fn new() -> Self {
        Self(RefCell::default())
    }

    fn add(&self, at: i64, item: T) {
        self.0.borrow_mut().entry(at).or_default().push(item);
    }

    fn take_due(&self, now: i64) -> Vec<T> {
        let (mut queue, mut due) = (self.0.borrow_mut(), Vec::new());
        while let Some(first) = queue.first_entry().filter(|first| *first.key() <= now && due.len() < MAX_BATCH_SIZE) {
            due.extend(first.remove());
        }
        due
    }
}

impl<'a> Workload<'a> {
    pub async fn new(cluster: &'a TestCluster) -> Self {
        let (shop_url, library_url) = (cluster.create_account("shop").await, cluster.create_account("library").await);
        let (publications, settlements, calls) = (TaskQueue::new(), TaskQueue::new(), TaskQueue::new());
        let (reopenings, timer_checks) = (TaskQueue::new(), TaskQueue::new());
        Self {
            cluster,
            shop_url,
            library_url,
            is_stopping: false.into(),
            is_stopped: false.into(),
            publications,
            settlements,
            calls,
            reopenings,
            timer_checks,
        }
    }

    pub async fn run(&self) {
        tokio::join!(
            self.place_orders(),
            self.publish_messages(),
            self.settle_orders(),
            self.call_library(),
            self.reopen_orders(),
            self.check_timers()
        );
    }

    /// Waits for the next due batch. Returns `None` once placing has stopped and `queue` is empty.
    async fn wait_for_batch<T>(&self, queue: &TaskQueue<T>) -> Option<Vec<T>> {
        while !(self.is_stopped.get() && queue.0.borrow().is_empty()) {
            sleep_ms(TICK_INTERVAL).await;
            let due = queue.take_due(self.cluster.now());
            if !due.is_empty() {
                return Some(due);
            }
        }
        None
    }

    async fn place_orders(&self) {
        let (cluster, plan) = (self.cluster, &self.cluster.plan);
        let (mut rng, mut client) = (Rng::with_seed(plan.seed), sql::SqlClient::new(&self.shop_url));
        let (started, mut placed) = (cluster.now(), 0);
        let (mut counted_at, mut max_placed, mut buyer_count) = (0, 0, 0);
        while !self.is_stopping.get() {
            sleep_ms(TICK_INTERVAL).await;
            if cluster.now() > counted_at + SECOND {
                (counted_at, max_placed) = (cluster.now(), placed + self.get_free_capacity(&mut client).await);
            }
            let target_count = plan.orders * (cluster.now() - started) as usize / plan.duration as usize;
            let target_count = target_count.min(max_placed.clamp(placed + MIN_BATCH_SIZE, placed + MAX_BATCH_SIZE));
            let batch: Vec<_> = (placed..target_count).map(|index| OrderSpec::new(index, &mut rng)).collect();
            placed += batch.len();
            if placed > buyer_count {
                redis::add_buyers(&cluster.redis, buyer_count..buyer_count + BUYER_BATCH_SIZE).await;
                buyer_count += BUYER_BATCH_SIZE;
            }
            let before = cluster.now();
            client.place_batch(plan.engine, &batch).await;
            batch.into_iter().for_each(|spec| self.schedule_order_tasks(spec, before));
        }
        self.is_stopped.set(true);
    }

    /// Returns how many more orders may be pending. Without this bound, the recovery time would measure machine speed.
    async fn get_free_capacity(&self, client: &mut sql::SqlClient<'_>) -> usize {
        let (plan, since) = (&self.cluster.plan, self.cluster.history.borrow().last_message_loss_at);
        let max_pending = plan.orders * MAX_BACKLOG_DURATION as usize / plan.duration as usize;
        max_pending.saturating_sub(client.count_pending_orders(plan.engine, since).await.unwrap_or(max_pending))
    }

    /// Records a placed order, and schedules its messages and its payment, cancellation or extension.
    fn schedule_order_tasks(&self, spec: OrderSpec, placed: i64) {
        let OrderSpec { order, window, deadline_in_row, seed, .. } = spec;
        let lines = spec.lines.clone();
        self.cluster.history.borrow_mut().orders.push(Order { lines, deadline_in_row, ..Order::default() });
        if order.is_multiple_of(REOPENING_INTERVAL) {
            return self.reopenings.add(placed, ReopeningStep::Publish(spec));
        }
        let (mut rng, deadline) = (Rng::with_seed(seed), placed + window);

        let variant = rng.u8(..10);
        let copies = if rng.u8(..20) == 0 { &[0, rng.i64(0..2 * window)][..] } else { &[0] };
        for delay in copies {
            match (deadline_in_row, variant) {
                // The producer died before it published.
                (true, 0) => {}
                // These messages arrive before the row's deadline, which must take precedence.
                (true, 1) => self.publications.add(placed + delay, Publication::Created { order, ttl: window / 4 }),
                (true, 2) => self.publications.add(placed + delay, Publication::Direct { order }),
                // This order has one message in one queue, so there is no fallback if it is lost.
                (false, 0..3) => self.publications.add(deadline + delay, Publication::Direct { order }),
                _ => self.publications.add(placed + delay, Publication::Created { order, ttl: window }),
            }
        }
        match rng.u16(..500) {
            0 | 1 => self.publications.add(placed, Publication::Unreadable { body: format!("{{\"broken\": [{order}") }),
            2 => self.publications.add(placed, Publication::NoSuchOrder { id: format!("nobody-{order}") }),
            _ => {}
        }

        let near_deadline = deadline + rng.i64(-300..200);
        // The library handles one order per transaction, so it gets about 5 calls a second regardless of the order
        // rate.
        let plan = &self.cluster.plan;
        if rng.usize(..plan.orders) < (5 * plan.duration / SECOND) as usize {
            let call = if rng.bool() { library::Call::Cancel } else { library::Call::Extend(rng.i64(100..2000)) };
            self.calls.add(near_deadline, (order, call));
        }
        match rng.u8(..100) {
            0..10 => self.settlements.add(placed + rng.i64(0..window), (order, "paid")),
            10..40 => self.settlements.add(near_deadline, (order, "paid")),
            40..45 => self.settlements.add(near_deadline, (order, "cancelled")),
            _ => {}
        }
    }

    async fn publish_messages(&self) {
        let (cluster, mut client) = (self.cluster, Client::new(self.cluster));
        while let Some(batch) = self.wait_for_batch(&self.publications).await {
            let (now, mut windows) = (cluster.now(), Vec::new());
            let build_message = |publications| match publications {
                Publication::Created { order, ttl } => {
                    windows.push((order, ttl));
                    Message::created(&format_order_id(order)).with_ttl(ttl)
                }
                Publication::Direct { order } => {
                    windows.push((order, 0));
                    Message::direct(&format_order_id(order))
                }
                Publication::Unreadable { body } => {
                    cluster.history.borrow_mut().unreadable.push((body.clone(), now));
                    Message::with_body(body).with_ttl(DEFAULT_WINDOW)
                }
                Publication::NoSuchOrder { id } => Message::created(&id).with_ttl(DEFAULT_WINDOW),
            };
            let messages: Vec<_> = batch.into_iter().map(build_message).collect();
            client.publish(&messages).await;
            for (order, window) in windows {
                self.record_message(order, now, window);
            }
        }
    }

    /// Records a message that the broker has just confirmed.
    fn record_message(&self, order: usize, sent_at: i64, window: i64) {
        let order = &mut self.cluster.history.borrow_mut().orders[order];
        order.first_sent.get_or_insert(sent_at);
        order.earliest_due.get_or_insert(sent_at + window);
        order.confirmed_due.get_or_insert(self.cluster.now() + window);
    }

    async fn settle_orders(&self) {
        let mut client = sql::SqlClient::new(&self.shop_url);
        while let Some(batch) = self.wait_for_batch(&self.settlements).await {
            let lines = |order: usize| self.cluster.history.borrow().orders[order].lines.clone();
            for order in client.settle_batch(&batch.into_iter().collect(), lines).await {
                self.cluster.history.borrow_mut().orders[order].paid = true;
            }
        }
    }
}

/// An order that is about to be placed.
pub struct OrderSpec {
    order: usize,
    lines: Vec<(usize, i64)>,
    window: i64,
    deadline_in_row: bool,
    seed: u64,
}

impl OrderSpec {
    fn new(order: usize, rng: &mut Rng) -> Self {
        let window = match rng.u16(..2000) {
            // A longer TTL blocks the dead letters behind it in the delay queue.
            0 => 2 * DEFAULT_WINDOW,
            1..600 => rng.i64(200..DEFAULT_WINDOW),
            _ => DEFAULT_WINDOW,
        };
        // SKU 0 is hot.
        let line = |rng: &mut Rng| (if rng.u8(..5) == 0 { 0 } else { rng.usize(..SKU_COUNT) }, rng.i64(1..=5));
        let lines = (0..rng.u8(1..=3)).map(|_| line(rng)).collect();
        Self { order, lines, window, deadline_in_row: rng.bool(), seed: rng.u64(..) }
    }
}
