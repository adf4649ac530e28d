//! Counts the unpaid orders that the worker will not release, and reports them in the log.

use std::sync::Arc;
use std::time::Duration;

use super::{SCAN_TIMEOUT, build_order_filters, get_sweep_start};
use crate::domain::Time;
use crate::mapping::sweep::{OrderFilter, Scanner, TimerFilter};
use crate::pipeline::Pipeline;
use crate::storage::Store;
use crate::{Config, Result};

const REPORT_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Debug, Clone, Copy, serde::Serialize)]
pub struct ExcludedOrders {
    /// They were overdue before the worker was installed.
    pub old: i64,
    /// They have no deadline in their row, and no message.
    pub unannounced: i64,
}

/// With no `installed_at`, it counts what a worker that was installed now would exclude.
pub async fn count_excluded_orders(
    store: &Store,
    config: &Config,
    installed_at: Option<Time>,
    now: Time,
) -> Result<ExcludedOrders> {
    let if_installed = |timers| if installed_at.is_some() { timers } else { TimerFilter::NotInstalled };
    let old_until = get_sweep_start(store, installed_at.unwrap_or(now));
    let mut scanner = Scanner::new(&store.db, &store.mapping, SCAN_TIMEOUT);
    let mut counts = ExcludedOrders { old: 0, unannounced: 0 };
    for filter in old_until.map(|until| build_order_filters(config, None, until)).unwrap_or_default() {
        counts.old += scanner.count_orders(filter, if_installed(TimerFilter::Missing)).await?;
    }
    if config.sweep.unannounced_after.is_none() {
        // A new order's message may still be in transit.
        let filter = OrderFilter::Unannounced(now - Duration::from_mins(1));
        counts.unannounced = scanner.count_orders(filter, if_installed(TimerFilter::Any)).await?;
    }
    Ok(counts)
}

pub async fn report_excluded_orders(pipeline: Arc<Pipeline>) -> Result<()> {
    let mut schedules = pipeline.poller.subscribe();
    loop {
        let schedule = schedules.wait_for_snapshot(|_| true).await;
        match count_excluded_orders(
            &pipeline.store,
            &pipeline.config,
            Some(schedule.snapshot.installed_at),
            schedule.estimate_now(),
        )
        .await
        {
            Ok(ExcludedOrders { old, unannounced }) => {
                if old > 0 {
                    tracing::warn!(
                        orders = old,
                        "unpaid orders that were overdue before the worker was installed are not released. \
                         `order-release sweep --all` releases them"
                    );
                }
                if unannounced > 0 {
                    tracing::warn!(
                        orders = unannounced,
                        "unpaid orders with no deadline and no message are not released. \
                         To release them by age, set sweep.unannounced_after"
                    );
                }
            }
            Err(error) => {
                tracing::warn!(error = error.to_string(), "could not count the orders that the sweep excludes")
            }
        }
        tokio::time::sleep(REPORT_INTERVAL).await;
    }
}
