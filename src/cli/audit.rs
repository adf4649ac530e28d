//! `audit`.

use super::output::format_count;
use super::{Context, Outcome};
use crate::admin::audit;
use crate::admin::findings::{Findings, Level};
use crate::admin::shadow::{self, Comparison, Scope};
use crate::config::ConfigDuration;
use crate::domain::format_rfc3339;
use crate::domain::shadow::{DEFAULT_TOLERANCE, Outcome as OrderOutcome};

#[derive(clap::Args)]
pub struct Args {
    /// Check only the releases of this last period, such as 7d [default: the whole log]
    #[arg(long, value_name = "TIME")]
    since: Option<ConfigDuration>,
    /// Compare the decisions of `run --shadow` with what the shop's own canceller did
    #[arg(long)]
    shadow: bool,
    /// With --shadow: how long the shop's canceller may take before an order counts as missed [default: 30s]
    #[arg(long, value_name = "TIME", requires = "shadow")]
    tolerance: Option<ConfigDuration>,
}

pub async fn run(context: Context, args: Args) -> Outcome {
    let (store, period) = (context.open_store().await?, args.since.map(|duration| duration.0));
    if !args.shadow {
        return context.output.print_findings(&audit::run(&store, &context.config, period).await?);
    }
    let tolerance = args.tolerance.map_or(DEFAULT_TOLERANCE, |duration| duration.0);
    let comparison =
        shadow::compare_decisions(&store, Scope { period, max_log_entries: usize::MAX, tolerance }).await?;
    match context.output.json {
        true => context.output.print_report(&comparison, []).map(|()| !comparison.has_disagreement()),
        false => context.output.print_findings(&list_findings(&comparison)),
    }
}

/// The summary and the disagreements come last, where a terminal shows them.
fn list_findings(comparison: &Comparison) -> Findings {
    let mut findings = Findings::default();
    for order in comparison.orders.iter().rev() {
        let (id, at, result) = (&order.order_id, format_rfc3339(order.at), order.describe_result());
        let message = match order.outcome {
            OrderOutcome::ShopFirst => format!("order {id} {result} at {at}"),
            _ => format!("order {id} would have been released at {at}, and {result}"),
        };
        let level = if order.outcome.is_disagreement() { Level::Problem } else { Level::Note };
        match shadow::describe_outcome(order.outcome) {
            (subject, Some(fix)) => findings.add(level, subject, message, fix),
            (subject, None) => findings.add_ok(subject, message),
        }
    }
    if comparison.orders.is_empty() {
        let fix = "run `order-release run --shadow` until orders have become due";
        findings.add(Level::Note, "summary", "nothing was compared: no decision is recorded in this period", fix);
        return findings;
    }
    let counts = comparison.counts.iter().filter(|(_, count)| **count > 0);
    let counts: Vec<_> =
        counts.map(|(outcome, count)| format!("{count} {}", shadow::describe_outcome(*outcome).0)).collect();
    let mut summary = format!("{}: {}", format_count(comparison.orders.len(), "order"), counts.join(", "));
    if let Some(lead) = comparison.median_lead_seconds {
        summary += &format!(". Where both cancelled, the worker was sooner by a median of at least {lead:.1} s");
    }
    match comparison.has_disagreement() {
        true => findings.add(Level::Note, "summary", summary, "review each PROBLEM above before going live"),
        false => findings.add_ok("summary", summary),
    }
    findings
}
