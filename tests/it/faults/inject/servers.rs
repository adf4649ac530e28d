//! Faults of the broker and the database.

use fastrand::Rng;
use tokio::net::TcpStream;
use url::Url;

use super::{Evidence, choose_duration, cluster};
use crate::faults::amqp::{self, Client};
use crate::faults::history::parse_order_index;
use crate::faults::test_cluster::{FAULT_TIMEOUT, TestCluster, WorkerSlot, poll_until, sleep_ms, with_timeout};
use crate::harness::*;

const QUEUES: [&str; 3] = [DELAY_QUEUE, WATCH_QUEUE, RELEASE_QUEUE];

#[derive(Clone, Copy, Debug)]
pub enum ServerFault {
    KillBroker,
    KillDatabase,
    MemoryAlarm,
    DeleteQueue,
    PurgeQueue,
    ReadOnly,
    KillLeader,
    PartitionLeader,
}

impl ServerFault {
    pub const GENERAL: [Self; 6] =
        [Self::KillBroker, Self::KillDatabase, Self::MemoryAlarm, Self::DeleteQueue, Self::PurgeQueue, Self::ReadOnly];
    pub const CLUSTER_ONLY: [Self; 2] = [Self::KillLeader, Self::PartitionLeader];

    pub async fn inject_fault(self, cluster: &TestCluster, rng: &mut Rng) -> Evidence {
        let lossy = cluster.plan.can_lose_messages(self);
        if lossy {
            record_timers(cluster).await;
        }
        let (duration, queue) = (choose_duration(rng), QUEUES[rng.usize(..QUEUES.len())]);
        let evidence = match self {
            Self::KillBroker => restart_server(&cluster.broker, sleep_ms(duration)).await,
            Self::KillDatabase => restart_server(&cluster.database, sleep_ms(duration)).await,
            Self::MemoryAlarm => raise_memory_alarm(cluster, duration).await,
            Self::DeleteQueue => delete_queue(cluster, queue).await,
            Self::PurgeQueue => purge_queues(cluster).await,
            Self::ReadOnly => make_read_only(cluster, duration).await,
            Self::KillLeader => cluster::fail_leader(cluster, queue, "kill", duration).await,
            Self::PartitionLeader => cluster::fail_leader(cluster, queue, "partition", duration).await,
        };
        if lossy {
            cluster.history.borrow_mut().last_message_loss_at = cluster.now();
        }
        evidence
    }
}

/// Kills the database, and then every worker while it holds messages that it could not store.
pub async fn inject_full_outage(cluster: &TestCluster, slots: &mut [WorkerSlot]) {
    let while_down = async {
        sleep_ms(3 * SECOND).await;
        for slot in slots {
            slot.worker.send_signal("KILL");
            slot.worker = slot.program.spawn();
        }
    };
    let evidence = restart_server(&cluster.database, while_down).await.expect("the database was down");
    println!("fired FullOutage: {evidence}, and every worker was killed");
}

/// Records the orders that have a stored due time: losing their messages does not excuse a missed release.
async fn record_timers(cluster: &TestCluster) {
    for id in cluster.db.query_lines("SELECT order_id FROM order_release_timers WHERE due_at IS NOT NULL").await {
        if let Some(order) = parse_order_index(&id) {
            cluster.history.borrow_mut().orders[order].has_stored_timer = true;
        }
    }
}

pub async fn restart_server(server: &Server, while_down: impl Future<Output = ()>) -> Evidence {
    let port = Url::parse(server.get_property("url").split(',').next()?).ok()?.port()?;
    server.send_command("kill").await;
    while_down.await;
    let refused = TcpStream::connect(("127.0.0.1", port)).await.is_err();
    server.send_command("start").await;
    refused.then(|| "its port refused connections".into())
}

async fn raise_memory_alarm(cluster: &TestCluster, duration: i64) -> Evidence {
    cluster.broker.send_command("alarm on").await;
    let mut client = Client::new(cluster);
    let blocked = client.try_with_channel(async |connection, channel| {
        with_timeout(200, amqp::publish_and_confirm(channel, &[Message::with_body("").with_route("", "nowhere")]))
            .await;
        Ok(poll_until(5 * SECOND, async || connection.status().blocked().then_some(())).await)
    });
    let blocked = blocked.await.flatten();
    sleep_ms(duration).await;
    cluster.broker.send_command("alarm off").await;
    blocked.map(|()| "the broker blocked a publisher".into())
}

/// Deletes `queue`, and waits until a worker has recreated it and its binding.
async fn delete_queue(cluster: &TestCluster, queue: &str) -> Evidence {
    let mut client = Client::new(cluster);
    let lost =
        client.try_with_channel(async |_, channel| channel.queue_delete(queue.into(), Default::default()).await).await;
    let bound = poll_until(FAULT_TIMEOUT, async || {
        let bindings = cluster.get_management_api(0, &format!("bindings/%2f/e/{EXCHANGE}/q/{queue}")).await?;
        bindings.get(0).map(drop)
    });
    bound.await.unwrap_or_else(|| panic!("no worker recreated {queue}"));
    Some(format!("{queue} was deleted with {} messages, and a worker recreated it", lost?))
}

/// Purges all three queues, because workers keep two of them nearly empty.
async fn purge_queues(cluster: &TestCluster) -> Evidence {
    let mut client = Client::new(cluster);
    let purged = client.try_with_channel(async |_, channel| {
        let mut purged = 0;
        for queue in QUEUES {
            purged += channel.queue_purge(queue.into(), Default::default()).await?;
        }
        Ok(purged)
    });
    purged.await.filter(|purged| *purged > 0).map(|purged| format!("{purged} messages were purged"))
}

/// Makes the database read-only, as when a failover leaves clients connected to a former primary.
async fn make_read_only(cluster: &TestCluster, duration: i64) -> Evidence {
    let set_read_only = async |value: &str| match cluster.plan.engine {
        Engine::Postgres => {
            cluster.db.execute(&format!("ALTER SYSTEM SET default_transaction_read_only = {value}")).await;
            cluster.db.execute("SELECT pg_reload_conf()").await;
        }
        _ => cluster.db.execute(&format!("SET GLOBAL super_read_only = {value}, read_only = {value}")).await,
    };
    set_read_only("on").await;
    sleep_ms(SECOND + duration).await;
    let write_error = cluster.try_query_rows("DELETE FROM changes WHERE at_ms = 0").await.err();
    set_read_only("off").await;
    write_error.map(|error| error.to_string()).filter(|error| error.contains("read-only"))
}
