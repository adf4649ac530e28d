//! Faults of Redis, and of the network between it and all workers.

use fastrand::Rng;
use serde_json::Value;

use super::{Evidence, choose_duration, network, servers};
use crate::faults::test_cluster::{TestCluster, poll_until, sleep_ms};
use crate::harness::SECOND;

#[derive(Clone, Copy, Debug)]
pub enum RedisFault {
    Kill,
    Disconnect,
    Blackhole,
    LostReply,
}

impl RedisFault {
    pub const ALL: [Self; 4] = [Self::Kill, Self::Disconnect, Self::Blackhole, Self::LostReply];

    pub async fn inject_fault(self, cluster: &TestCluster, rng: &mut Rng) -> Evidence {
        let proxies = std::slice::from_ref(&cluster.redis_proxy);
        match self {
            Self::Kill => servers::restart_server(&cluster.redis.server, sleep_ms(choose_duration(rng))).await,
            Self::Disconnect => network::disconnect(proxies, choose_duration(rng)).await,
            Self::Blackhole => {
                let evidence = blackhole_until_timeout(cluster).await;
                // Half of the time the buffered requests arrive, after the worker's timeout.
                if rng.bool() {
                    cluster.redis_proxy.clear_faults();
                } else {
                    network::reset_connections(proxies);
                }
                evidence
            }
            Self::LostReply => {
                // A first EVALSHA may fail with NOSCRIPT and apply nothing, so this waits for the next claim and its probe.
                network::block_after_requests(&cluster.redis_proxy, &[b"EVALSHA", b":probe:", b"EVALSHA"]).await?;
                let entry_count = poll_until(5 * SECOND, async || count_unconfirmed_entries(cluster).await).await;
                network::reset_connections(proxies);
                Some(format!("{} entries were applied and their replies were dropped", entry_count?))
            }
        }
    }
}

async fn blackhole_until_timeout(cluster: &TestCluster) -> Evidence {
    let started_at = cluster.now();
    cluster.redis_proxy.blackhole();
    let sql = format!(
        "SELECT last_error FROM order_release_outbox_redis WHERE at > {started_at}000
         AND (last_error LIKE '%no reply%' OR last_error LIKE '%did not answer%')"
    );
    let row = poll_until(20 * SECOND, async || cluster.try_query_rows(&sql).await.ok()?.pop()).await?;
    Some(format!("an entry failed after {} ms: {}", cluster.now() - started_at, row[0]))
}

/// Counts the entries that are in the outbox although Redis has their marker. Returns `None` instead of zero.
async fn count_unconfirmed_entries(cluster: &TestCluster) -> Option<usize> {
    let mut exists = redis::cmd("EXISTS");
    for row in cluster.try_query_rows("SELECT events FROM order_release_outbox_redis").await.ok()? {
        for entry in serde_json::from_str::<Vec<Value>>(&row[0]).unwrap() {
            exists.arg(format!("order-release:{{{}}}:{}", entry["key"].as_str()?, entry["id"].as_str()?));
        }
    }
    exists.query_async(&mut cluster.redis.connect().await).await.ok().filter(|marker_count| *marker_count > 0)
}
