//! The expiry policy that the settings and the mapping give.

use std::time::Duration;

use crate::Config;
use crate::domain::DEFAULT_WINDOW;
use crate::domain::order::DeadlineRules;
use crate::domain::pause::OutagePolicy;
use crate::domain::policy::ExpiryPolicy;
use crate::mapping::Mapping;

pub fn make_worker_policy(config: &Config, mapping: &Mapping) -> ExpiryPolicy {
    let release = &config.release;
    ExpiryPolicy {
        deadlines: DeadlineRules {
            default_window: release.default_window.map_or(DEFAULT_WINDOW, |window| window.0),
            unannounced_after: config.sweep.unannounced_after.map(|age| age.0),
            is_deadline_computed: mapping.deadline.as_ref().is_some_and(|deadline| deadline.is_computed),
        },
        outage: OutagePolicy { threshold: release.outage_threshold.0, max_grace: release.outage_grace.0 },
        grace: release.grace.0,
        park_after: release.park_after.0,
        has_payment_check: config.payment_check.url.is_some() && !config.is_shadow(),
        deletes_orders: mapping.deletes_orders(),
    }
}

/// A command records no heartbeat, so it starts no grace. It keeps a grace that a worker has started.
pub fn make_command_policy(config: &Config, mapping: &Mapping) -> ExpiryPolicy {
    let mut policy = make_worker_policy(config, mapping);
    policy.outage.max_grace = Duration::ZERO;
    policy
}
