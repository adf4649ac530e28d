//! The Prometheus metrics.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::domain::policy::Decision;
use crate::domain::trigger::Trigger;
use crate::domain::{Time, get_duration_between};
use crate::storage::tallies::ReleaseStats;

type Labels = [(&'static str, &'static str); 2];

pub struct Metrics {
    evaluations: Family<Labels, Counter>,
    lateness: Histogram,
    pub payment_check_up: Gauge,
    pub sweep_failures: Counter,
    pub shadow_decisions: Counter,
    /// Release statistics that have not been written to the tallies table yet.
    stats: Mutex<ReleaseStats>,
}

impl Default for Metrics {
    fn default() -> Self {
        let buckets = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 3600.0];
        let payment_check_up = Gauge::default();
        payment_check_up.set(1);
        Self {
            evaluations: Family::default(),
            lateness: Histogram::new(buckets),
            payment_check_up,
            sweep_failures: Counter::default(),
            shadow_decisions: Counter::default(),
            stats: Mutex::default(),
        }
    }
}

impl Metrics {
    pub fn record_decisions<'a>(&self, decisions: impl Iterator<Item = (Trigger, &'a Decision, Time)>) {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        for (trigger, decision, now) in decisions {
            self.evaluations.get_or_create(&[("verdict", decision.as_str()), ("trigger", trigger.as_str())]).inc();
            if let Decision::Release(due) = decision {
                let lateness = get_duration_between(*due, now);
                self.lateness.observe(lateness.as_secs_f64());
                stats.record_release(lateness);
            }
        }
    }

    pub fn take_release_stats(&self) -> ReleaseStats {
        std::mem::take(&mut self.stats.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Creates a registry with this worker's metrics. The caller adds the gauges that it reads from the database.
    pub fn create_registry(&self, pipeline_label: Option<String>) -> Registry {
        let labels = pipeline_label.into_iter().map(|label| ("pipeline".into(), label.into()));
        let mut registry = Registry::with_prefix_and_labels("order_release", labels);
        registry.register(
            "looks",
            "Order evaluations, by decision (the verdict label) and trigger",
            self.evaluations.clone(),
        );
        registry.register("lateness_seconds", "Time from an order's due time to its release", self.lateness.clone());
        registry.register("payment_check_up", "0 while the payment check is failing", self.payment_check_up.clone());
        registry.register("sweep_failures", "Sweeps that failed", self.sweep_failures.clone());
        registry.register(
            "shadow_decisions",
            "Orders that shadow mode would have released",
            self.shadow_decisions.clone(),
        );
        registry
    }
}

/// Encodes `registries` as one OpenMetrics document, in which each family has one header and contiguous samples.
pub fn encode_registries(registries: &[Registry]) -> String {
    let mut text = String::new();
    for registry in registries {
        prometheus_client::encoding::text::encode_registry(&mut text, registry).expect("writing to a string succeeds");
    }
    let mut samples_by_header = BTreeMap::<String, String>::new();
    for family in text.split("# HELP ").skip(1) {
        let mut lines = family.split_inclusive('\n');
        let help_and_type = lines.by_ref().take(2).collect();
        samples_by_header.entry(help_and_type).or_default().extend(lines);
    }
    let families = samples_by_header.iter().map(|(header, samples)| format!("# HELP {header}{samples}"));
    families.chain(["# EOF\n".into()]).collect()
}
