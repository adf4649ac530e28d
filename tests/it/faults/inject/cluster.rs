//! Faults of one node in a cluster.

use super::Evidence;
use crate::faults::test_cluster::{TestCluster, poll_until, sleep_ms};
use crate::harness::MINUTE;

/// Kills or partitions the leader of `queue`, as `command` says, and restores it `duration` ms after a new leader is
/// elected.
pub async fn fail_leader(cluster: &TestCluster, queue: &str, command: &str, duration: i64) -> Evidence {
    let names: Vec<_> = cluster.broker.get_property("nodes").split(',').collect();
    let get_leader_index = async |node: usize| {
        let queue = cluster.get_management_api(node, &format!("queues/%2f/{queue}?disable_stats=true")).await?;
        // Without statistics, 3.10 gives no `node`.
        let leader = queue.get("node").or(queue.get("leader"))?;
        names.iter().position(|name| leader == name)
    };
    let old = poll_until(MINUTE, async || get_leader_index(0).await).await?;
    cluster.broker.send_command(&format!("{command} {}", old + 1)).await;
    let new =
        poll_until(MINUTE, async || get_leader_index((old + 1) % names.len()).await.filter(|new| *new != old)).await;
    sleep_ms(duration).await;
    cluster.broker.send_command(if command == "kill" { "start" } else { "heal" }).await;
    Some(format!("the leader of {queue} changed from {} to {}", names[old], names[new?]))
}
