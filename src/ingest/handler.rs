//! Turns deliveries into timers, evaluations and parked messages.
//! While the database is down it retries what it has, so that nothing is requeued in a loop.

use std::collections::HashSet;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::headers::{TimeHeaders, read_trace};
use super::orders::visit_orders;
use super::parking::{self, UnreadableMessage};
use super::route::{Route, Router, Source};
use crate::Result;
use crate::amqp::consumer::Delivery;
use crate::amqp::topology::Topology;
use crate::domain::DAY;
use crate::domain::OrderId;
use crate::domain::deadline::DeadlineFacts;
use crate::domain::timer::{DEAD_LETTER_TIMEOUT, Timer};
use crate::domain::trigger::Trigger;
use crate::pipeline::Pipeline;
use crate::processor::flow_control::DeferrableWork;
use crate::processor::{EvaluationRequest, LockTimeoutPolicy, MessageSignal};
use crate::storage::clock::ClockReading;
use crate::storage::timers;

/// The longest that a batch of dead letters waits for a backlog of timers.
const MAX_TIMER_BACKLOG_WAIT: Duration = Duration::from_secs(1);
/// The delays before each attempt to store a message. Most conflicts are with a short transaction of a worker.
const ATTEMPT_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(40)];

pub struct DeliveryHandler {
    pipeline: Arc<Pipeline>,
    owns_delay_queue: bool,
    fallback_window: Option<Duration>,
    /// Storing a body takes several copies of it, so the two queues park one at a time.
    parking_lock: tokio::sync::Mutex<()>,
}

/// One order of a decoded delivery.
pub struct OrderMessage {
    pub tag: u64,
    pub signal: MessageSignal,
    request: EvaluationRequest,
}

impl DeliveryHandler {
    pub fn new(pipeline: Arc<Pipeline>, topology: &Topology<'_>) -> Self {
        Self {
            pipeline,
            owns_delay_queue: topology.owns_delay_queue(),
            fallback_window: topology.get_fallback_ttl(),
            parking_lock: Default::default(),
        }
    }

    /// Calls `add_order` for each readable order in `delivery`, and returns the delivery if any body is unreadable.
    pub fn decode_delivery(
        &self,
        source: Source,
        delivery: Delivery,
        enqueued_after: Option<Instant>,
        received_at: Instant,
        mut add_order: impl FnMut(OrderMessage),
    ) -> Option<UnreadableMessage> {
        let config = &self.pipeline.config;
        let route = Route {
            exchange: delivery.get_exchange(),
            key: delivery.get_routing_key(),
            expiration: delivery.get_expiration(),
            timestamp: delivery.get_timestamp(),
            headers: TimeHeaders::read(|name| delivery.get_header(name)),
        };
        let (trigger, hint) =
            Router { config, owns_delay_queue: self.owns_delay_queue, fallback_window: self.fallback_window }
                .classify(source, &route);
        if trigger == Trigger::Misrouted {
            warn_about_binding(&config.broker.release_queue, route.exchange, route.key);
        }
        let signal = MessageSignal { hint, enqueued_after, received_at };
        let header_error = route.get_header_error().map(str::to_owned).or_else(|| route.get_reminder_error(config));
        let (trace, mut is_readable) = (read_trace(|name| delivery.get_header(name)), true);
        visit_orders(&self.pipeline, &delivery, header_error.as_deref(), |_, id| match id {
            Ok(id) => {
                let request = EvaluationRequest { id, trigger, signal: Some(signal), trace: trace.clone() };
                add_order(OrderMessage { tag: delivery.get_tag(), signal, request });
            }
            Err(_) => is_readable = false,
        });
        (!is_readable).then_some(UnreadableMessage { delivery, signal, header_error })
    }

    /// Stores the deadlines or the decisions for `messages`, and returns those whose timer another transaction holds.
    pub async fn handle_messages(&self, source: Source, mut messages: Vec<OrderMessage>) -> Vec<OrderMessage> {
        let Pipeline { poller, processor, .. } = &*self.pipeline;
        if source == Source::Release {
            processor.wait_for_backlog(DeferrableWork::DeadLetters, Instant::now() + MAX_TIMER_BACKLOG_WAIT).await;
        }
        messages.sort_by(|a, b| a.request.id.cmp(&b.request.id));
        for delay in ATTEMPT_DELAYS {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            let blocked_ids = match source {
                Source::Release => {
                    self.pipeline
                        .start_retry("evaluating orders")
                        .run_until_success(|| self.evaluate_orders(&messages))
                        .await
                }
                Source::Watch => {
                    self.pipeline
                        .start_retry("storing deadlines")
                        .run_until_success(|| self.store_deadlines(&messages))
                        .await
                }
            };
            poller.request_poll();
            messages.retain(|message| blocked_ids.contains(&message.request.id));
            if messages.is_empty() {
                break;
            }
        }
        messages
    }

    /// Returns the ids whose decision was not stored.
    async fn evaluate_orders(&self, messages: &[OrderMessage]) -> Result<HashSet<OrderId>> {
        let requests: Vec<_> = messages.iter().map(|message| message.request.clone()).collect();
        let results = self.pipeline.processor.process_batch(&requests, LockTimeoutPolicy::Short).await?;
        Ok(results.into_iter().filter(|result| !result.is_stored).map(|result| result.id).collect())
    }

    /// Adds the watch queue's messages, sorted by id, to their timers without reading the orders.
    /// Returns the ids for which that was not possible.
    async fn store_deadlines(&self, messages: &[OrderMessage]) -> Result<HashSet<OrderId>> {
        let Pipeline { config, store, .. } = &*self.pipeline;
        let reading = ClockReading::read(&mut store.db.connect().await?).await?;
        let now = reading.clock.now;
        let orders: Vec<_> = messages.chunk_by(|a, b| a.request.id == b.request.id).collect();
        let ids: Vec<_> = orders.iter().map(|messages| &messages[0].request.id).collect();
        let add_messages = |index: usize, stored: Option<&Timer>| {
            let message_facts =
                orders[index].iter().map(|message| message.signal.to_database_time(reading).to_facts(None));
            let facts = message_facts.fold(DeadlineFacts::default(), DeadlineFacts::merge);
            let run_by = facts
                .deadline
                .map_or(now + DAY, |deadline| deadline.latest + config.release.grace.0 + DEAD_LETTER_TIMEOUT);
            let mut timer = stored.cloned().unwrap_or_else(|| Timer::new(run_by));
            timer.add_facts(facts, run_by);
            timer.trace = orders[index].iter().rev().find_map(|message| message.request.trace.clone()).or(timer.trace);
            Some(timer)
        };
        let is_stored = timers::modify(&store.db, &ids, now, add_messages).await?;
        Ok(ids.into_iter().zip(is_stored).filter(|(_, is_stored)| !is_stored).map(|(id, _)| id.clone()).collect())
    }

    /// Parks the messages, and returns their tags.
    pub async fn park_messages(&self, messages: Vec<UnreadableMessage>) -> Vec<u64> {
        let _guard = self.parking_lock.lock().await;
        parking::park_messages(&self.pipeline, messages).await
    }
}

fn warn_about_binding(queue: &str, exchange: &str, key: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "new orders reach {queue} through a binding to exchange {exchange:?} with key {key:?}. \
             They still wait for their deadlines, but that binding is misconfigured: remove it"
        );
    });
}
