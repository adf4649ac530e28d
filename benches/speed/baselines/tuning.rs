//! Finds the concurrency at which a baseline is fastest.

use std::sync::Mutex;

use super::per_message::{Baseline, BaselineKind};
use crate::bench_database::BenchDatabase;
use crate::harness::Engine;
use crate::options::scale_count;
use crate::queues::Queues;
use crate::report::format_number;
use crate::workload::Workload;

const CONCURRENCIES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];
const ORDERS_PER_TRIAL: usize = 1500;
/// The approximate duration of a baseline's run, which determines its order count.
const RUN_SECONDS: f64 = 3.0;

/// Returns the baseline with the fastest concurrency. The search is cached per engine, SKU count and `kind`.
pub async fn get_tuned_baseline(bench_db: &BenchDatabase, kind: BaselineKind) -> Baseline {
    type CacheKey = (Engine, usize, BaselineKind);
    static CACHE: Mutex<Vec<(CacheKey, Baseline)>> = Mutex::new(Vec::new());

    let (engine, Workload { sku_count, order_count, .. }) = (bench_db.db.engine, bench_db.workload);
    let key = (engine, sku_count, kind);
    let cached = CACHE.lock().unwrap().iter().find(|entry| entry.0 == key).map(|entry| entry.1);
    let baseline = match cached {
        Some(baseline) => baseline,
        None => {
            let baseline = search_concurrency(bench_db, kind).await;
            CACHE.lock().unwrap().push((key, baseline));
            baseline
        }
    };
    Baseline { order_count: baseline.order_count.min(order_count), ..baseline }
}

async fn search_concurrency(bench_db: &BenchDatabase, kind: BaselineKind) -> Baseline {
    let order_count = scale_count(ORDERS_PER_TRIAL).min(bench_db.workload.order_count / CONCURRENCIES.len());
    let queues = Queues::create_with_backlog(bench_db, order_count * CONCURRENCIES.len()).await;
    let mut rates = Vec::new();
    for concurrency in CONCURRENCIES {
        let (subscribed_at, finished) =
            Baseline { kind, concurrency, order_count }.start(bench_db, &queues.broker.url).await;
        rates.push((concurrency, order_count as f64 / (finished.await.unwrap() - subscribed_at)));
    }
    bench_db.verify_released(order_count * CONCURRENCIES.len()).await;
    let results: Vec<_> =
        rates.iter().map(|(concurrency, rate)| format!("{concurrency}: {}", format_number(*rate))).collect();
    println!("  {} by concurrency: {}", kind.name(), results.join("; "));
    let (concurrency, rate) = rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    Baseline { kind, concurrency, order_count: scale_count((rate * RUN_SECONDS / 1000.0).ceil() as usize * 1000) }
}
