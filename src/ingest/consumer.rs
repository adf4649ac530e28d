//! Consumes one queue: decodes each delivery, hands batches to the handler, and acknowledges what is stored.
//! It is the only place that acknowledges a message.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use tokio::task::JoinSet;
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::acknowledgements::{AckTracker, PartState};
use super::handler::{DeliveryHandler, OrderMessage};
use super::parking::UnreadableMessage;
use super::progress::{Probe, QueueProgress};
use super::route::Source;
use crate::Result;
use crate::amqp::consumer::{Delivery, QueueDepth, Subscription};
use crate::amqp::topology::Topology;
use crate::pipeline::Pipeline;
use crate::processor::barrier::TIMEOUT_RESET_INTERVAL;
use crate::processor::flow_control::BatchLimits;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// The interval while the queue has a backlog, whose end other stages are waiting for.
const BACKLOG_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const BLOCKED_RETRY_DELAY: Duration = Duration::from_millis(200);
/// Decoding yields after this long, because a small compressed body can take milliseconds.
const MAX_DECODE_TIME: Duration = Duration::from_millis(20);

struct QueueConsumer<'a> {
    source: Source,
    subscription: &'a mut Subscription,
    handler: Arc<DeliveryHandler>,
    acks: AckTracker,
    progress: QueueProgress,
    last_tag: u64,
    /// Deliveries that are not decoded yet. Each counts as one pending part in `acks`.
    received: VecDeque<ReceivedDelivery>,
    /// Messages that wait for a job. Only the unreadable ones still hold their bodies.
    messages: VecDeque<OrderMessage>,
    unreadable: Vec<UnreadableMessage>,
    blocked: Vec<OrderMessage>,
    /// Each kind of job has its own set, so that none waits for another.
    batch_jobs: JoinSet<JobResult>,
    parking_job: JoinSet<JobResult>,
    retry_job: JoinSet<JobResult>,
    /// The number of messages in `batch_jobs`.
    in_flight_count: usize,
    /// Whether it stops once the queue is empty and its messages are stored.
    is_draining: bool,
}

struct ReceivedDelivery {
    delivery: Delivery,
    enqueued_after: Option<Instant>,
    received_at: Instant,
}

struct JobResult {
    /// The tag of each of the job's parts, blocked ones included.
    tags: Vec<u64>,
    blocked: Vec<OrderMessage>,
}

/// Consumes both queues until the pipeline stops, and finishes the batches that it has started.
pub async fn consume_queues(
    pipeline: &Arc<Pipeline>,
    topology: &Topology<'_>,
    release: &mut Subscription,
    watch: &mut Subscription,
) -> Result<()> {
    pipeline.processor.barrier.reset_broker_timeout();
    let handler = Arc::new(DeliveryHandler::new(pipeline.clone(), topology));
    // The last batches of the release queue may be waiting for the watch queue.
    let release_ended = CancellationToken::new();
    let release = async {
        let _guard = release_ended.drop_guard_ref();
        QueueConsumer::new(Source::Release, release, handler.clone()).run(pipeline, &pipeline.stop).await
    };
    let watch = QueueConsumer::new(Source::Watch, watch, handler.clone()).run(pipeline, &release_ended);
    tokio::try_join!(release, watch).map(|_| pipeline.processor.barrier.close())
}

/// Consumes a queue without bindings until its messages are stored, or the pipeline stops.
pub async fn drain_queue(
    pipeline: &Arc<Pipeline>,
    topology: &Topology<'_>,
    source: Source,
    subscription: &mut Subscription,
) -> Result<()> {
    let handler = Arc::new(DeliveryHandler::new(pipeline.clone(), topology));
    let consumer = QueueConsumer { is_draining: true, ..QueueConsumer::new(source, subscription, handler) };
    consumer.run(pipeline, &pipeline.stop).await
}

impl<'a> QueueConsumer<'a> {
    fn new(source: Source, subscription: &'a mut Subscription, handler: Arc<DeliveryHandler>) -> Self {
        let (acks, progress, messages, unreadable, blocked, batch_jobs, parking_job, retry_job) = Default::default();
        Self {
            source,
            subscription,
            handler,
            acks,
            progress,
            last_tag: 0,
            received: VecDeque::new(),
            messages,
            unreadable,
            blocked,
            batch_jobs,
            parking_job,
            retry_job,
            in_flight_count: 0,
            is_draining: false,
        }
    }

    async fn run(mut self, pipeline: &Pipeline, stop: &CancellationToken) -> Result<()> {
        let (barrier, is_watch) = (&pipeline.processor.barrier, self.source == Source::Watch);
        let mut probe: Fuse<BoxFuture<'_, (Instant, Result<Option<QueueDepth>>)>> = Fuse::terminated();
        let mut next_probe_at = Instant::now();
        loop {
            let (now, is_stopping) = (Instant::now(), stop.is_cancelled());
            if is_stopping && self.batch_jobs.is_empty() && self.parking_job.is_empty() {
                return Ok(());
            }
            if probe.is_terminated() && next_probe_at <= now {
                probe = self.subscription.measure_queue().map(move |depth| (now, depth)).boxed().fuse();
            }
            match self.progress.take_stored_through(&self.acks, now) {
                Some(_) if self.is_draining => return Ok(()),
                Some(instant) if is_watch => barrier.record_stored_through(instant),
                _ => {}
            }
            // While deliveries are unstored the socket may not be read, so a probe's missing reply shows nothing.
            let holds_barrier = is_watch && self.acks.has_pending_through(self.last_tag);
            if holds_barrier {
                barrier.reset_broker_timeout();
            }
            let next_decode_at = self.decode_deliveries(now);
            let next_batch_at = if is_stopping { None } else { self.start_jobs(pipeline, now) };
            let wake_times = [
                next_decode_at,
                next_batch_at,
                holds_barrier.then_some(now + TIMEOUT_RESET_INTERVAL),
                self.progress.get_next_checkpoint(now),
                probe.is_terminated().then_some(next_probe_at),
            ];
            let wake_at = wake_times.into_iter().flatten().min();
            tokio::select! {
                biased;
                Some(result) = self.batch_jobs.join_next() => {
                    let message_count = self.finish_job(result, PartState::Pending).await?;
                    self.in_flight_count -= message_count;
                }
                Some(result) = self.parking_job.join_next() => {
                    self.finish_job(result, PartState::Pending).await?;
                }
                Some(result) = self.retry_job.join_next() => {
                    self.finish_job(result, PartState::Blocked).await?;
                }
                (started_at, depth) = &mut probe, if !probe.is_terminated() => {
                    let is_empty = self.record_probe(started_at, depth?)?;
                    let interval = pipeline.status.activity.scale_interval(PROBE_INTERVAL);
                    self.progress.extra_probe_age = interval - PROBE_INTERVAL;
                    next_probe_at = started_at + if is_watch && !is_empty { BACKLOG_PROBE_INTERVAL } else { interval };
                    if is_watch {
                        barrier.reset_broker_timeout();
                    }
                }
                () = stop.cancelled(), if !is_stopping => {}
                () = barrier.wait_for_probe_request(), if is_watch && probe.is_terminated() => next_probe_at = now,
                delivery = self.subscription.receive() => {
                    pipeline.status.activity.record_activity();
                    next_probe_at = next_probe_at.min(Instant::now() + PROBE_INTERVAL);
                    self.accept_delivery(delivery?);
                    self.accept_buffered_deliveries()?;
                }
                () = sleep_until(wake_at.unwrap_or(now).into()), if wake_at.is_some() => {}
            }
        }
    }

    fn accept_delivery(&mut self, delivery: Delivery) {
        self.last_tag = delivery.get_tag();
        self.acks.add_part(self.last_tag, PartState::Pending);
        let received_at = Instant::now();
        let enqueued_after = self.progress.get_enqueued_after(received_at);
        self.received.push_back(ReceivedDelivery { delivery, enqueued_after, received_at });
    }

    /// Decodes deliveries while the decoded parts are fewer than the prefetch count, which only Spring batches exceed.
    /// Returns when to continue, if [`MAX_DECODE_TIME`] has elapsed.
    fn decode_deliveries(&mut self, started_at: Instant) -> Option<Instant> {
        while self.acks.get_part_count() - self.received.len() < usize::from(self.subscription.prefetch) {
            let ReceivedDelivery { delivery, enqueued_after, received_at } = self.received.pop_front()?;
            let tag = delivery.get_tag();
            let add_order = |message| {
                self.acks.add_part(tag, PartState::Pending);
                self.messages.push_back(message);
            };
            match self.handler.decode_delivery(self.source, delivery, enqueued_after, received_at, add_order) {
                // The delivery's own part stays pending until its unreadable bodies are parked.
                Some(message) => self.unreadable.push(message),
                None => self.acks.remove_part(tag, PartState::Pending),
            }
            if started_at.elapsed() > MAX_DECODE_TIME {
                return Some(Instant::now());
            }
        }
        None
    }

    /// The loop terminates, because the prefetch count limits what arrives before the next acknowledgement.
    fn accept_buffered_deliveries(&mut self) -> Result<()> {
        while let Some(delivery) = self.subscription.try_receive()? {
            self.accept_delivery(delivery);
        }
        Ok(())
    }

    /// Returns whether the queue was empty.
    fn record_probe(&mut self, started_at: Instant, depth: Option<QueueDepth>) -> Result<bool> {
        self.accept_buffered_deliveries()?;
        let (is_empty, has_peers) = match depth {
            // A quorum queue that is too busy to count reports no message and no consumer.
            Some(depth) => (depth.ready_count == 0 && depth.consumer_count > 0, depth.consumer_count > 1),
            None => (self.acks.len() < usize::from(self.subscription.prefetch / 4), true),
        };
        self.progress.record_probe(Probe { started_at, is_empty, has_peers, last_tag: self.last_tag });
        Ok(is_empty)
    }

    /// Starts the jobs that are ready, and returns when a partial batch will be old enough to start.
    fn start_jobs(&mut self, pipeline: &Pipeline, now: Instant) -> Option<Instant> {
        let (source, max_limits) = (self.source, pipeline.processor.get_max_limits());
        if self.parking_job.is_empty() && !self.unreadable.is_empty() {
            let (handler, messages) = (self.handler.clone(), std::mem::take(&mut self.unreadable));
            let job = async move { JobResult { tags: handler.park_messages(messages).await, blocked: Vec::new() } };
            self.parking_job.spawn(job.in_current_span());
        }
        if self.retry_job.is_empty() && !self.blocked.is_empty() {
            let job = handle_batch(self.handler.clone(), source, std::mem::take(&mut self.blocked));
            self.retry_job.spawn(tokio::time::sleep(BLOCKED_RETRY_DELAY).then(|()| job).in_current_span());
        }
        let (BatchLimits { size, concurrency }, max_age) = match source {
            Source::Release => (pipeline.processor.get_limits(), Duration::from_millis(10)),
            Source::Watch => (max_limits, Duration::from_millis(25)),
        };
        while self.batch_jobs.len() < max_limits.concurrency && self.in_flight_count < size * concurrency {
            // A small batch costs the database nearly as much as a full one, so it waits longer while another is running.
            let start_at =
                self.messages.front()?.signal.received_at + max_age * if self.batch_jobs.is_empty() { 1 } else { 4 };
            if self.messages.len() < size && now < start_at {
                return Some(start_at);
            }
            let batch: Vec<_> = self.messages.drain(..size.min(self.messages.len())).collect();
            self.in_flight_count += batch.len();
            self.batch_jobs.spawn(handle_batch(self.handler.clone(), source, batch).in_current_span());
        }
        None
    }

    /// Returns the number of parts in the job, which all had the state `initial_state`.
    async fn finish_job(
        &mut self,
        result: Result<JobResult, tokio::task::JoinError>,
        initial_state: PartState,
    ) -> Result<usize> {
        let JobResult { tags, blocked } = result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        tags.iter().for_each(|tag| self.acks.remove_part(*tag, initial_state));
        blocked.iter().for_each(|message| self.acks.add_part(message.tag, PartState::Blocked));
        self.blocked.extend(blocked);
        let acks =
            self.acks.take_acks().into_iter().map(|(tag, multiple)| self.subscription.acknowledge(tag, multiple));
        futures_util::future::try_join_all(acks).await?;
        Ok(tags.len())
    }
}

async fn handle_batch(handler: Arc<DeliveryHandler>, source: Source, messages: Vec<OrderMessage>) -> JobResult {
    let tags = messages.iter().map(|message| message.tag).collect();
    JobResult { tags, blocked: handler.handle_messages(source, messages).await }
}
