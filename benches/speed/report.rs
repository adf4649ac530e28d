//! Formats the measurements of a run as Markdown tables.

use std::fmt;

use crate::timing::{compute_median, compute_percentile};

/// One measured quantity, with a value for each repetition.
#[derive(Clone)]
pub struct Measurement {
    pub values: Vec<f64>,
    pub unit: &'static str,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// The release rate of each implementation on one full release queue.
pub struct BacklogResult {
    pub label: String,
    pub rates: Vec<(&'static str, Measurement)>,
}

#[derive(Default)]
pub struct Report {
    /// For the chart.
    pub backlogs: Vec<BacklogResult>,
    comparison_rows: Vec<String>,
    limit_rows: Vec<String>,
    untargeted_rows: Vec<String>,
}

impl Measurement {
    pub fn empty(unit: &'static str) -> Self {
        Self { values: Vec::new(), unit }
    }

    pub fn single(value: f64, unit: &'static str) -> Self {
        Self { values: vec![value], unit }
    }

    pub fn from_rate(value: f64) -> Self {
        Self::single(value, "orders/s")
    }

    pub fn median(&self) -> f64 {
        compute_median(&self.values)
    }

    pub fn range(&self) -> (f64, f64) {
        (compute_percentile(&self.values, 0.0), compute_percentile(&self.values, 1.0))
    }
}

impl Target {
    /// Formats two table cells: the target, and whether `value` meets it.
    fn format_cells(self, value: f64, unit: &str) -> String {
        let (operator, bound, is_met) = match self {
            Self::AtLeast(bound) => ("≥", bound, value >= bound),
            Self::AtMost(bound) => ("≤", bound, value <= bound),
        };
        format!("{operator} {bound}{unit} | {}", if is_met { "yes" } else { "**no**" })
    }
}

impl Report {
    /// Adds a row that compares `worker` with `baseline`. `target` applies to the ratio of their medians.
    pub fn add_comparison(
        &mut self,
        label: &str,
        worker: &Measurement,
        baseline_label: &str,
        baseline: &Measurement,
        target: Option<Target>,
    ) {
        let ratio = worker.median() / baseline.median();
        let target_cells = target.map_or(" | ".into(), |target| target.format_cells(ratio, "×"));
        push_row(
            &mut self.comparison_rows,
            format!("| {label} | {worker} | {baseline_label} | {baseline} | {ratio:.2}× | {target_cells} |"),
        );
    }

    /// Adds a row that compares `worker` with the upper bound `rate`, in orders per second.
    pub fn add_ceiling(&mut self, label: &str, worker: &Measurement, name: &str, rate: f64) {
        self.add_comparison(label, worker, &format!("ceiling: {name}"), &Measurement::from_rate(rate), None);
    }

    /// Adds a measurement whose median must not exceed `bound`.
    pub fn add_with_limit(&mut self, label: &str, measurement: Measurement, bound: f64) {
        let target_cells = Target::AtMost(bound).format_cells(measurement.median(), &format!(" {}", measurement.unit));
        push_row(&mut self.limit_rows, format!("| {label} | {measurement} | {target_cells} |"));
    }

    /// Adds a measurement without a target.
    pub fn add_measurement(&mut self, label: &str, measurement: Measurement) {
        push_row(&mut self.untargeted_rows, format!("| {label} | {measurement} |"));
    }
}

fn push_row(table: &mut Vec<String>, row: String) {
    println!("  {row}");
    table.push(row);
}

/// Formats `value` with thousands separators, or with about three significant digits if it is below 1,000.
pub fn format_number(value: f64) -> String {
    match value {
        999.5.. => format!("{},{:03}", format_number((value.round() / 1000.0).floor()), value.round() as u64 % 1000),
        _ if value >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", format_number(self.median()), self.unit)?;
        let (min, max) = self.range();
        if self.values.len() > 1 { write!(f, " ({} to {})", format_number(min), format_number(max)) } else { Ok(()) }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = [
            (
                &["Scenario", "order-release", "Baseline", "Baseline result", "Ratio", "Target", "Met"][..],
                &self.comparison_rows,
            ),
            (&["Scenario", "Result", "Target", "Met"], &self.limit_rows),
            (&["Scenario", "Result"], &self.untargeted_rows),
        ];
        for (columns, rows) in tables.into_iter().filter(|(_, rows)| !rows.is_empty()) {
            writeln!(f, "| {} |\n|{}\n{}\n", columns.join(" | "), "---|".repeat(columns.len()), rows.join("\n"))?;
        }
        f.write_str(
            "A result with a range is a median; the others come from one run. A per-message baseline processes fewer \
             orders than the worker, as its row states, in tables of the same size and on warm connections.\n",
        )
    }
}
