//! Interleaves the trials of the worker and the baselines, so that drift in machine speed affects all equally.

use crate::baselines::{Baseline, BaselineKind, get_tuned_baseline};
use crate::bench_database::BenchDatabase;
use crate::implementation::Implementation;
use crate::options::get_options;
use crate::report::{Measurement, Report, Target, format_number};

/// `targets` holds the minimum rate ratio to the textbook baseline and, optionally, to the procedure baseline. Returns
/// each implementation's rates, the worker's first.
pub async fn compare_implementations(
    report: &mut Report,
    label: &str,
    bench_db: &BenchDatabase,
    targets: &[f64],
    trial: impl AsyncFn(&BenchDatabase, Implementation) -> f64,
) -> Vec<(&'static str, Measurement)> {
    let mut baselines = Vec::new();
    for kind in [BaselineKind::Textbook, BaselineKind::Procedure]
        .into_iter()
        .take(targets.len())
        .filter(|_| !get_options().only_worker)
    {
        baselines.push(get_tuned_baseline(bench_db, kind).await);
    }
    let implementations: Vec<_> =
        [Implementation::Worker].into_iter().chain(baselines.iter().copied().map(Implementation::Baseline)).collect();
    let mut rates = vec![Measurement::empty("orders/s"); implementations.len()];
    for _ in 0..get_options().repeats {
        for (implementation, measurement) in implementations.iter().zip(&mut rates) {
            measurement.values.push(trial(bench_db, *implementation).await);
        }
    }
    if baselines.is_empty() {
        report.add_measurement(label, rates[0].clone());
    }
    for ((baseline, baseline_rate), target) in baselines.iter().zip(&rates[1..]).zip(targets) {
        report.add_comparison(
            label,
            &rates[0],
            &describe_baseline(baseline),
            baseline_rate,
            Some(Target::AtLeast(*target)),
        );
    }
    implementations.into_iter().map(Implementation::name).zip(rates).collect()
}

pub fn describe_baseline(Baseline { kind, concurrency, order_count }: &Baseline) -> String {
    format!("{} ({} orders, concurrency {concurrency})", kind.name(), format_number(*order_count as f64))
}
