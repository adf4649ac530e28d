//! Faults of the webhook endpoint.

use fastrand::Rng;

use super::{Evidence, choose_duration};
use crate::faults::test_cluster::{TestCluster, poll_until, sleep_ms};
use crate::faults::webhook::EndpointFault;
use crate::harness::SECOND;

#[derive(Clone, Copy, Debug)]
pub enum WebhookFault {
    Disconnect,
    Endpoint(EndpointFault),
}

impl WebhookFault {
    pub const ALL: [Self; 3] =
        [Self::Disconnect, Self::Endpoint(EndpointFault::Slow), Self::Endpoint(EndpointFault::Status500)];

    /// The fault's duration starts at the first request that it affects.
    pub async fn inject_fault(self, cluster: &TestCluster, rng: &mut Rng) -> Evidence {
        let webhook = &cluster.webhook;
        let count_requests = || match self {
            Self::Disconnect => webhook.proxy.get_traffic().refused,
            Self::Endpoint(_) => webhook.count_faulted_requests(),
        };
        let initial_count = count_requests();
        match self {
            Self::Disconnect => webhook.proxy.disconnect(),
            Self::Endpoint(fault) => webhook.set_fault(Some(fault)),
        }
        let first_request = poll_until(15 * SECOND, async || (count_requests() > initial_count).then_some(())).await;
        sleep_ms(choose_duration(rng)).await;
        webhook.proxy.clear_faults();
        webhook.set_fault(None);
        first_request.map(|()| format!("{} requests were affected", count_requests() - initial_count))
    }
}
