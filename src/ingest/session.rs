//! Declares and subscribes to the queues, and reconnects after a failure.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lapin::Connection;

use super::consumer::consume_queues;
use super::handover::Handover;
use super::installation::read_installation;
use crate::amqp::connection::ConsumerConnection;
use crate::amqp::consumer::Subscription;
use crate::amqp::ownership::{self, Installation};
use crate::amqp::shadow::{LiveQueues, ShadowQueues};
use crate::amqp::topology::{Role, Topology};
use crate::amqp::{self, Broker, REQUEST_TIMEOUT, capabilities, inspect};
use crate::error::with_timeout;
use crate::mapping::orders;
use crate::pipeline::Pipeline;
use crate::processor::barrier::TIMEOUT_RESET_INTERVAL;
use crate::processor::flow_control::BatchLimits;
use crate::retry::Retry;
use crate::{Error, Result};

/// The interval at which the worker checks that its exchanges and queues still exist.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(10);
/// One for each subscription, and the last for requests about the topology.
const CONNECTION_COUNT: usize = 3;

/// What a session's topology depends on, besides its own exchanges and queues.
enum TopologyBasis<'a> {
    /// The exchanges that record this installation as the owner of the queues.
    Live {
        markers: Vec<String>,
    },
    Shadow(&'a ShadowQueues<'a>, LiveQueues),
}

pub async fn run(pipeline: Arc<Pipeline>, broker: Arc<Broker>) -> Result<()> {
    let (mut retry, mut has_subscribed) = (pipeline.start_retry("consuming"), false);
    let connect = |is_reconnect| {
        let (pipeline, broker) = (&pipeline, &broker);
        async move { Ok((check_database(pipeline, is_reconnect).await?, broker.connect_consumers(CONNECTION_COUNT).await?)) }
    };
    while let Some(connected) = pipeline.stop.run_until_cancelled(connect(has_subscribed)).await {
        let outcome = match connected {
            Ok((installation, connections)) => {
                // Dropping a subscription cancels it, so they outlive the connections. On a node that is cut off from
                // its cluster a cancel hangs for 65 s, during which the node goes on accepting deliveries for this consumer.
                let mut subscriptions = Vec::new();
                let outcome =
                    run_session(&pipeline, &broker, &installation, &connections, &mut subscriptions, &mut retry).await;
                has_subscribed |= pipeline.status.set_subscribed(false);
                // Dropping the connection would not close it, if a subscription is granted after its timeout.
                join_all(connections.iter().map(ConsumerConnection::close)).await;
                outcome
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(()) => break,
            Err(error @ Error::Config(_)) if !has_subscribed => return Err(error),
            Err(error) => retry.back_off(&error).await,
        }
    }
    pipeline.processor.barrier.close();
    Ok(())
}

/// Precedes each session, so that none starts while the database is unreachable or the orders table is locked.
/// A stalled consumer stops reading its socket and loses its connection. Every reconnect would redeliver the
/// unacknowledged messages, and a shop's quorum queue drops them after 20 redeliveries.
async fn check_database(pipeline: &Pipeline, is_reconnect: bool) -> Result<Installation> {
    let (store, barrier) = (&pipeline.store, &pipeline.processor.barrier);
    let mut check = pin!(async {
        if is_reconnect {
            orders::check_table_access(&mut store.db.connect().await?, &store.mapping).await?;
        }
        read_installation(&store.db).await
    });
    // The watch queue is not consumed meanwhile, so its backlog must be stored before the next evaluation.
    loop {
        match tokio::time::timeout(TIMEOUT_RESET_INTERVAL, &mut check).await {
            Ok(result) => return result.inspect_err(|_| barrier.reset_broker_timeout()),
            Err(_) => barrier.reset_broker_timeout(),
        }
    }
}

/// Consumes until the worker stops or the session fails.
async fn run_session(
    pipeline: &Arc<Pipeline>,
    broker: &Broker,
    installation: &Installation,
    connections: &[ConsumerConnection],
    subscriptions: &mut Vec<Subscription>,
    retry: &mut Retry,
) -> Result<()> {
    let BatchLimits { size, concurrency } = pipeline.processor.get_max_limits();
    let connection = &connections[CONNECTION_COUNT - 1].connection;
    let shadow_queues = ShadowQueues::new(&pipeline.config, installation);
    let subscribe = async {
        let topology = capabilities::inspect_supported(broker, connection, &pipeline.config).await?;
        let (topology, basis) = if pipeline.config.is_shadow() {
            let live_queues = shadow_queues.find_live_queues(connection).await?;
            (shadow_queues.apply(connection, live_queues).await?, TopologyBasis::Shadow(&shadow_queues, live_queues))
        } else {
            let markers = ownership::claim_queues(connection, &pipeline.config, installation).await?;
            (topology.apply(connection, &pipeline.config).await?, TopologyBasis::Live { markers })
        };
        let prefetch = ((concurrency + 1) * size) as u16;
        for (role, connection) in [Role::Release, Role::Watch].into_iter().zip(connections) {
            subscriptions.push(Subscription::open(connection, topology.get_queue(role).name, prefetch).await?);
        }
        Ok((topology, basis))
    };
    let (topology, basis) = with_timeout(REQUEST_TIMEOUT, "broker", subscribe)
        .await
        .map_err(|error| amqp::shadow::explain_access_refusal(error, &pipeline.config))
        .map_err(amqp::connection::explain_connect_error)?;
    let [release, watch] = &mut subscriptions[..] else { unreachable!("both have been opened") };
    let handover = Handover::start(pipeline, broker, &topology, connection, &shadow_queues).await?;
    if pipeline.stop.is_cancelled() {
        // The shadow's watch queue may still hold a later deadline, so no evaluation may pass the barrier.
        pipeline.processor.barrier.close();
        return Ok(());
    }
    retry.record_success();
    pipeline.status.set_subscribed(true);
    tracing::info!(queue = %topology.get_queue(Role::Release).name, "subscribed");
    if topology.get_queue(Role::Delay).get_actual_arguments().is_none()
        && pipeline.config.release.default_window.is_none()
    {
        tracing::warn!(
            "this account cannot see who declared the delay queue, so a message without a TTL is due only when \
             that queue dead-letters it. To give such messages a window, set release.default_window"
        );
    }

    tokio::select! {
        outcome = consume_queues(pipeline, &topology, release, watch) => outcome,
        outcome = watch_topology(pipeline, &topology, &basis, connection) => outcome,
        Err(error) = handover.finish() => Err(error),
    }
}

/// Ends the session if something has been deleted, so that the next one creates it or finds a new owner.
async fn watch_topology(
    pipeline: &Pipeline,
    topology: &Topology<'_>,
    basis: &TopologyBasis<'_>,
    connection: &Connection,
) -> Result<()> {
    loop {
        tokio::time::sleep(pipeline.status.activity.scale_interval(INSPECTION_INTERVAL)).await;
        let check = async {
            basis.verify(connection).await?;
            match topology.is_intact(connection).await? {
                true => Ok(()),
                false => Err(Error::Unavailable("a queue or exchange has been deleted".into())),
            }
        };
        with_timeout(REQUEST_TIMEOUT, "broker", check).await?;
    }
}

impl TopologyBasis<'_> {
    async fn verify(&self, connection: &Connection) -> Result<()> {
        match self {
            Self::Live { markers } => {
                for marker in markers {
                    if inspect::find_exchange(connection, marker).await?.is_missing() {
                        return Err(Error::Unavailable(format!(
                            "the record of the queues' owner, {marker}, has been deleted"
                        )));
                    }
                }
            }
            Self::Shadow(shadow_queues, live_queues) => {
                if shadow_queues.find_live_queues(connection).await? != *live_queues {
                    return Err(Error::Unavailable(
                        "the delay queue or the watch queue has been created or deleted".into(),
                    ));
                }
            }
        }
        Ok(())
    }
}
