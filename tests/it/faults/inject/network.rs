//! Network faults between one worker and the servers.

use fastrand::Rng;

use super::{Evidence, choose_duration};
use crate::faults::test_cluster::{TestCluster, WorkerSlot, poll_until, sleep_ms, with_timeout};
use crate::harness::{Proxy, SECOND};

/// A worker must detect a blackholed connection within this time.
const DETECTION_TIMEOUT: i64 = 30 * SECOND;
/// A worker first sends these bytes near the end of a release, when it has written the orders and the stock.
pub const RELEASE: &[u8] = b"event_id";

#[derive(Clone, Copy, Debug)]
pub enum Upstream {
    Database,
    Broker,
}

impl Upstream {
    pub fn get_proxies(self, slot: &WorkerSlot) -> &[Proxy] {
        match self {
            Self::Database => std::slice::from_ref(&slot.database_proxy),
            Self::Broker => &slot.broker_proxies,
        }
    }
}

/// Closes every connection, discards buffered data, and accepts new connections.
pub fn reset_connections(proxies: &[Proxy]) {
    for proxy in proxies {
        proxy.disconnect();
        proxy.clear_faults();
    }
}

pub async fn disconnect(proxies: &[Proxy], duration: i64) -> Evidence {
    let refused = || proxies.iter().map(|proxy| proxy.get_traffic().refused).sum::<u64>();
    let before = refused();
    proxies.iter().for_each(Proxy::disconnect);
    sleep_ms(duration).await;
    proxies.iter().for_each(Proxy::clear_faults);
    (refused() > before).then(|| format!("{} attempts to reconnect were refused", refused() - before))
}

pub async fn add_latency(proxies: &[Proxy], rng: &mut Rng) -> Evidence {
    let delayed = || proxies.iter().map(|proxy| proxy.get_traffic().delayed_bytes).sum::<usize>();
    let (before, latency) = (delayed(), rng.u64(20..400));
    proxies.iter().for_each(|proxy| proxy.add_latency(std::time::Duration::from_millis(latency)));
    sleep_ms(choose_duration(rng)).await;
    proxies.iter().for_each(Proxy::clear_faults);
    (delayed() > before).then(|| format!("{} bytes were delayed by {latency} ms", delayed() - before))
}

/// Blackholes the connections until the worker detects it. With `deliver`, the buffered data then arrives, long after
/// the worker's timeout.
pub async fn blackhole(cluster: &TestCluster, slot: &WorkerSlot, upstream: Upstream, deliver: bool) -> Evidence {
    let (proxies, started_at) = (upstream.get_proxies(slot), cluster.now());
    let error_text = match upstream {
        Upstream::Database => "the database did not answer",
        Upstream::Broker => "consuming failed",
    };
    let before = slot.worker.find_log_entries(error_text).len();
    proxies.iter().for_each(Proxy::blackhole);
    // `/readyz` changes first, because the worker tries to close its connection before it logs the error.
    let detected = poll_until(DETECTION_TIMEOUT, async || {
        let unsubscribed =
            matches!(upstream, Upstream::Broker) && slot.worker.get("/readyz").await.1.contains("not subscribed");
        (unsubscribed || slot.worker.find_log_entries(error_text).len() > before).then_some(())
    });
    assert!(detected.await.is_some(), "{} did not detect a blackholed connection to the {upstream:?}", slot.account);
    let elapsed_ms = cluster.now() - started_at;
    if deliver {
        proxies.iter().for_each(Proxy::clear_faults)
    } else {
        reset_connections(proxies)
    }
    // An immediate error was caused by another fault.
    (elapsed_ms > 2 * SECOND).then(|| format!("detected after {elapsed_ms} ms"))
}

/// Lets a release commit, and closes the worker's connection before the response arrives.
pub async fn drop_commit_response(cluster: &TestCluster, slot: &WorkerSlot) -> Evidence {
    let started_at = cluster.now();
    block_after_requests(&slot.database_proxy, &[RELEASE, b"COMMIT"]).await?;
    let sql = format!("SELECT order_id FROM changes WHERE account = '{}' AND at_ms > {started_at}", slot.account);
    let committed =
        poll_until(3 * SECOND, async || cluster.try_query_rows(&sql).await.ok().filter(|rows| !rows.is_empty())).await;
    reset_connections(Upstream::Database.get_proxies(slot));
    Some(format!("{} orders were released and the response was dropped", committed?.len()))
}

/// Waits until one connection has sent `requests`, and blocks the database's responses from then on.
pub async fn block_after_requests(proxy: &Proxy, requests: &[&[u8]]) -> Option<()> {
    proxy.block_responses_after_sequence(requests);
    let triggered = with_timeout(15 * SECOND, proxy.wait_until_triggered()).await;
    if triggered.is_none() {
        proxy.clear_faults();
    }
    triggered
}
