//! Fault injection. Each fault is injected, verified by its evidence, and cleared.

mod cluster;
mod network;
mod redis;
mod servers;
mod webhook;
mod workers;

use std::fmt;

use fastrand::Rng;
pub use servers::{ServerFault, inject_full_outage};
pub use webhook::WebhookFault;
pub use workers::WorkerFault;

pub use self::redis::RedisFault;
use super::plan::ScheduledFault;
use super::test_cluster::{TestCluster, WorkerSlot, sleep_ms};

/// A concurrent fault can prevent the condition that a fault waits for, so each gets this many attempts.
const MAX_ATTEMPTS: usize = 8;

/// A description of the observation that proves a fault took effect, or `None` if it did not.
type Evidence = Option<String>;

#[derive(Clone, Copy)]
pub enum Fault {
    Worker(WorkerFault),
    Server(ServerFault),
    Redis(RedisFault),
    Webhook(WebhookFault),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Worker(fault) => write!(f, "{fault:?}"),
            Self::Server(fault) => write!(f, "{fault:?}"),
            Self::Redis(fault) => write!(f, "Redis({fault:?})"),
            Self::Webhook(fault) => write!(f, "Webhook({fault:?})"),
        }
    }
}

/// Injects one lane's faults in order. Panics if a fault has no effect after `MAX_ATTEMPTS`.
pub async fn inject_faults(cluster: &TestCluster, mut slot: Option<&mut WorkerSlot>, lane: &[ScheduledFault]) {
    let lane_started_at = cluster.now();
    for ScheduledFault { at, fault, seed } in lane {
        sleep_ms(lane_started_at + at - cluster.now()).await;
        let mut rng = Rng::with_seed(*seed);
        for attempt_count in 1.. {
            let started_at = cluster.now();
            let evidence = match fault {
                Fault::Worker(fault) => fault.inject_fault(cluster, slot.as_mut().unwrap(), &mut rng).await,
                Fault::Server(fault) => fault.inject_fault(cluster, &mut rng).await,
                Fault::Redis(fault) => fault.inject_fault(cluster, &mut rng).await,
                Fault::Webhook(fault) => fault.inject_fault(cluster, &mut rng).await,
            };
            let target = slot.as_ref().map_or("servers", |slot| &slot.account);
            let description = format!(
                "{}..{} s, {target}",
                (started_at - lane_started_at) / 1000,
                (cluster.now() - lane_started_at) / 1000
            );
            if let Some(evidence) = evidence {
                println!("fired {fault} ({description}): {evidence}");
                break;
            }
            println!("missed {fault} ({description})");
            assert!(attempt_count < MAX_ATTEMPTS, "{fault} did not fire");
            sleep_ms(1000).await;
        }
    }
}

/// Returns a random fault duration, below or above the 4 s after which a server aborts a stalled transaction.
fn choose_duration(rng: &mut Rng) -> i64 {
    rng.i64(500..6000)
}
