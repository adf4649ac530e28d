//! Polls for changes of the mapping's schema, and for anything else that stops releasing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::admin::probe::{ProbeFailure, probe_release};
use crate::db::{Database, Engine, SharedPools, template};
use crate::pipeline::WorkerStatus;
use crate::scheduler::heartbeat;
use crate::storage::{self, OpenMode, Store};
use crate::{Config, Error, Fault, Result};

const FINGERPRINT_INTERVAL: Duration = Duration::from_secs(2);
/// While releasing is stopped, the probe runs at `FINGERPRINT_INTERVAL` instead.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// A store, and the schema that its mapping was validated against.
pub struct Monitor {
    pub store: Arc<Store>,
    names: Vec<String>,
    fingerprint: BTreeSet<String>,
}

impl Monitor {
    /// Opens a store whose connections have no statements of an earlier schema, and reports its first probe to `status`.
    pub async fn open(config: &Config, mode: OpenMode, status: &WorkerStatus, pools: &SharedPools) -> Result<Self> {
        let mut store = Store::open(config, mode).await?;
        store.db = pools.share_pool(store.db, &config.database, mode != OpenMode::Install);
        let names = list_names(store.db.dialect.get_engine(), config);
        let fingerprint = read_fingerprint(&store.db, &names).await?;
        // Opening may create tables, so it precedes the fingerprint. A change between the two must not go unnoticed.
        store.mapping = storage::open_mapping(&mut store.db.connect().await?, config).await?.into();
        match probe_release(&store).await {
            Err(failure) if failure.error.is_row_security() => return Err(Error::Config(failure.to_string())),
            outcome => report_probe(status, outcome),
        }
        if config.is_shadow() && mode == OpenMode::Install {
            storage::shadow::enter_shadow_mode(&store.db, heartbeat::get_timeout(config)).await?;
        } else if config.is_shadow() {
            storage::shadow::require_shadow_mode(&store.db).await?;
        }
        Ok(Self { store: Arc::new(store), names, fingerprint })
    }

    /// Returns when the mapping must be validated again. Until then it reports each probe to `status`.
    pub async fn wait_for_schema_change(&self, status: &WorkerStatus) {
        let (mut probed_at, mut has_failed) = (Instant::now(), false);
        loop {
            let is_healthy = || !has_failed && status.list_stopped_reasons().is_empty();
            if !is_healthy() {
                status.activity.record_activity();
            }
            tokio::time::sleep(status.activity.scale_interval(FINGERPRINT_INTERVAL)).await;
            self.store.db.close_idle_connections();
            let fingerprint = read_fingerprint(&self.store.db, &self.names).await;
            if fingerprint.is_ok_and(|fingerprint| fingerprint != self.fingerprint) {
                return;
            }
            if is_healthy() && probed_at.elapsed() < status.activity.scale_interval(PROBE_INTERVAL) {
                continue;
            }
            let outcome = probe_release(&self.store).await;
            probed_at = Instant::now();
            let is_first_failure = !std::mem::replace(&mut has_failed, outcome.is_err());
            match outcome {
                // The fingerprint does not see the tables behind a function.
                Err(ProbeFailure { error: Error::SchemaChanged(_), .. }) => return,
                // Lock contention is reported only after two consecutive failed probes.
                Err(failure) if is_first_failure && failure.error.fault() == Fault::Contention => {}
                outcome => report_probe(status, outcome),
            }
        }
    }
}

fn report_probe(status: &WorkerStatus, outcome: Result<(), ProbeFailure>) {
    let reason = outcome.err().map(|failure| failure.to_string());
    if status.set_stopped_reason(reason.clone())
        && let Some(reason) = reason
    {
        tracing::warn!(reason, "releasing is stopped");
    }
}

async fn read_fingerprint(db: &Database, names: &[String]) -> Result<BTreeSet<String>> {
    let mut conn = db.connect().await?;
    let mut params = conn.params();
    let rows = conn.fetch(conn.dialect.build_fingerprint_query(&mut params, names), params).await?;
    rows.iter().map(|row| row.text(0).map(str::to_owned)).collect()
}

/// Every word of the mapping, as written and in lower case. That is a superset of its schemas, tables and columns.
fn list_names(engine: Engine, config: &Config) -> Vec<String> {
    let mapping = config.get_mapping();
    let orders = &mapping.orders;
    let mut texts = vec![&orders.table, &orders.id, &orders.unpaid];
    texts.extend(orders.filter.iter().chain(&orders.cancel));
    texts.extend([&orders.hold, &orders.paid, &orders.created, &orders.deadline].into_iter().flatten());
    texts.extend(config.event.list_expressions());
    for (sql, condition) in orders.also.iter().map(|also| also.as_parts()) {
        texts.extend([sql].into_iter().chain(condition));
    }
    texts.extend(mapping.list_lines_queries().map(|(_, sql)| sql));
    for restore in mapping.restore.values() {
        texts.extend([&restore.table].into_iter().chain(&restore.key));
        texts.extend(restore.list_counters().chain(&restore.set));
    }
    let mut names = BTreeSet::from(["order_id", "quantity", "redis_key", "field", "member"].map(String::from));
    for text in texts {
        // A table or column name may be written without the quotes that SQL would need.
        let unquoted = text.split('.').filter(|part| part.len() <= 64);
        for word in template::list_words(engine, text).chain(template::list_parameters(engine, text)).chain(unquoted) {
            names.extend([word.to_owned(), word.to_lowercase()]);
        }
    }
    names.into_iter().collect()
}
