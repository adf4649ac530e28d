//! Starts and stops the stages of one validated mapping.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::connections::SharedConnections;
use super::retention;
use super::tasks::TaskSet;
use crate::amqp::Broker;
use crate::domain::timer::Lane;
use crate::ingest::session;
use crate::outbox::amqp::AmqpSink;
use crate::outbox::redis::RedisSink;
use crate::outbox::redis::connection::Connector;
use crate::outbox::relay;
use crate::outbox::reminder::ReminderSink;
use crate::outbox::webhook::WebhookSink;
use crate::payment_check::{self, PaymentCheck};
use crate::pipeline::schedule::SchedulePoller;
use crate::pipeline::{Pipeline, WorkerStatus};
use crate::processor::barrier::IngestBarrier;
use crate::processor::{OrderProcessor, make_worker_policy};
use crate::scheduler::{due_timers, heartbeat, poller, sweep};
use crate::storage::Store;
use crate::telemetry::spans::Spans;
use crate::{Config, Error, Result, reminder};

/// How long a stop waits for the last events to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The clients of everything but the database. Building them validates their settings, and connects to nothing.
pub struct Clients {
    broker: Option<Arc<Broker>>,
    payment_check: Option<PaymentCheck>,
    webhook: Option<WebhookSink>,
    reminder_webhook: Option<WebhookSink>,
    redis: Option<Connector>,
    spans: Spans,
}

/// The running tasks. Dropping this aborts them.
pub struct Stages {
    pipeline: Arc<Pipeline>,
    releasing: TaskSet,
    downstream: TaskSet,
    background: TaskSet,
    /// Cancelled once `releasing` has stopped.
    releasing_stopped: CancellationToken,
}

impl Clients {
    pub fn new(config: &Config, connections: &SharedConnections) -> Result<Self> {
        let clients = Self {
            broker: config.broker.enabled.then(|| connections.create_broker(config)).transpose()?,
            payment_check: PaymentCheck::new(&config.payment_check)?,
            webhook: WebhookSink::new(config, &config.get_release_event_route())?,
            reminder_webhook: config.get_reminder_route().map_or(Ok(None), |route| WebhookSink::new(config, &route))?,
            redis: (!config.redis.actions.is_empty())
                .then(|| connections.create_redis_connector(config))
                .transpose()?,
            spans: Spans::new(&config.log)?,
        };
        Ok(match config.is_shadow() {
            true => Self { payment_check: None, webhook: None, reminder_webhook: None, redis: None, ..clients },
            false => clients,
        })
    }

    /// Fails if Redis is reachable and refuses the settings. While it is unreachable, releases must continue.
    pub async fn check_redis_settings(&self) -> Result<()> {
        match &self.redis {
            Some(redis) if let Err(error @ Error::Config(_)) = redis.connect_writable().await => Err(error),
            _ => Ok(()),
        }
    }
}

impl Stages {
    pub fn start(config: Arc<Config>, status: Arc<WorkerStatus>, store: Arc<Store>, clients: Clients) -> Self {
        let Clients { broker, payment_check: check, webhook, reminder_webhook, redis, spans } = clients;
        status.set_store(store.clone());
        status.set_subscribed(broker.is_none());
        let (policy, barrier) = (make_worker_policy(&config, &store.mapping), IngestBarrier::new(broker.is_some()));
        let mut processor = OrderProcessor::new(store.clone(), policy, status.metrics.clone(), barrier);
        processor.is_shadow = config.is_shadow();
        let pipeline = Arc::new(Pipeline {
            config,
            store,
            status,
            processor,
            poller: SchedulePoller::default(),
            stop: CancellationToken::new(),
        });

        // These stages release orders, and finish the batches that they have started.
        let mut releasing = TaskSet::default();
        for lane in Lane::ALL.into_iter().filter(|lane| *lane != Lane::PaymentCheck || check.is_none()) {
            releasing.spawn(due_timers::run(pipeline.clone(), lane));
        }
        if let Some(check) = check {
            releasing.spawn(payment_check::run(pipeline.clone(), check));
        }
        // These process their results, and stop after them.
        let (mut downstream, releasing_stopped) = (TaskSet::default(), CancellationToken::new());
        downstream.spawn(retention::run(pipeline.clone(), releasing_stopped.clone()));
        if let Some(broker) = &broker {
            releasing.spawn(session::run(pipeline.clone(), broker.clone()));
        }
        if let Some(broker) = broker.filter(|_| !pipeline.config.is_shadow()) {
            if let Some(route) = pipeline.config.get_reminder_route() {
                let sink = AmqpSink::new(pipeline.config.clone(), route, broker.clone(), Spans::default());
                let sink = ReminderSink::new(pipeline.clone(), sink);
                downstream.spawn(relay::run(pipeline.clone(), sink, releasing_stopped.clone()));
            }
            let sink = AmqpSink::new(pipeline.config.clone(), pipeline.config.get_release_event_route(), broker, spans);
            downstream.spawn(relay::run(pipeline.clone(), sink, releasing_stopped.clone()));
        }
        if let Some(sink) = webhook {
            downstream.spawn(relay::run(pipeline.clone(), sink, releasing_stopped.clone()));
        }
        if let Some(sink) = reminder_webhook.map(|sink| ReminderSink::new(pipeline.clone(), sink)) {
            downstream.spawn(relay::run(pipeline.clone(), sink, releasing_stopped.clone()));
        }
        if let Some(connector) = redis {
            let sink = RedisSink::new(connector, pipeline.store.clone(), pipeline.config.redis.marker_ttl.0);
            downstream.spawn(relay::run(pipeline.clone(), sink, releasing_stopped.clone()));
        }
        // These can be aborted at any point.
        let mut background = TaskSet::default();
        background.spawn(poller::run(pipeline.clone()));
        background.spawn(heartbeat::run(pipeline.clone()));
        if pipeline.config.sweep.enabled {
            background.spawn(sweep::run(pipeline.clone(), sweep::Scope::Current));
            background.spawn(sweep::run(pipeline.clone(), sweep::Scope::Backdated));
            background.spawn(sweep::report_excluded_orders(pipeline.clone()));
        }
        if pipeline.config.has_reminders() && !pipeline.config.is_shadow() {
            background.spawn(reminder::run(pipeline.clone(), reminder::Source::Timers));
            if pipeline.config.sweep.enabled {
                background.spawn(reminder::run(pipeline.clone(), reminder::Source::Rows));
            }
        }
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            broker = pipeline.config.broker.enabled,
            shadow = pipeline.config.is_shadow(),
            "worker started"
        );

        Self { pipeline, releasing, downstream, background, releasing_stopped }
    }

    /// Waits until a stage ends by itself, and returns its outcome. The outer error is a panic.
    pub async fn wait_for_exit(&mut self) -> Result<Result<()>> {
        let ended = tokio::select! {
            Some(ended) = self.releasing.join_next() => ended,
            Some(ended) = self.downstream.join_next() => ended,
            Some(ended) = self.background.join_next() => ended,
        };
        ended.map_err(|panic| Error::Unavailable(format!("a stage of the worker panicked: {panic}")))
    }

    /// Gives the releases in progress `timeout` to finish. The messages of those that do not are redelivered.
    pub async fn stop(self, timeout: Duration) {
        tracing::info!("draining");
        self.pipeline.stop.cancel();
        if tokio::time::timeout(timeout, self.releasing.join_all()).await.is_err() {
            tracing::warn!("stopping with batches in flight. Their messages will be redelivered");
        }
        self.releasing_stopped.cancel();
        if tokio::time::timeout(FLUSH_TIMEOUT, self.downstream.join_all()).await.is_err() {
            tracing::warn!("stopping with events unsent. The next worker will send them");
        }
    }
}
