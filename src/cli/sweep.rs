//! `sweep`.

use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{format_count, format_table};
use super::{Context, Outcome};
use crate::admin::Operator;
use crate::admin::sweep::Sweep;
use crate::domain::format_rfc3339;
use crate::storage::{OpenMode, Store};

#[derive(clap::Args)]
pub struct Args {
    /// Only list the orders. The list includes those that need --all, and marks them
    #[arg(long)]
    dry_run: bool,
    /// Also release the orders that were overdue before the worker was installed
    #[arg(long)]
    all: bool,
}

pub async fn run(context: Context, args: Args) -> Outcome {
    let mode = if args.dry_run { OpenMode::AllowUninstalled } else { OpenMode::RequireInstalled };
    let store = Arc::new(Store::open(&context.config, mode).await?);
    if args.dry_run {
        return print_preview(&context, Sweep::new(store, &context.config, true).await?, args.all).await;
    }
    let sweep = Sweep::new(store.clone(), &context.config, args.all).await?;
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} orders, {eta} left")?;
    let bar = ProgressBar::new(sweep.count_orders().await? as u64).with_style(style);
    let totals = sweep.release_orders(Operator::Command, |orders| bar.inc(orders as u64)).await;
    bar.finish_and_clear();
    let totals = totals?;
    let left = (totals.left > 0)
        .then(|| format!("{} could not be released yet, and the worker will retry them.", totals.left));
    let old = if args.all { 0 } else { Sweep::new(store, &context.config, true).await?.count_orders().await? };
    let old = (old > 0)
        .then(|| format!("{old} from before the worker was installed were skipped. `sweep --all` releases them."));
    context.output.print_report(
        &totals,
        [format!("Released {}.", format_count(totals.released, "order"))].into_iter().chain(left).chain(old),
    )?;
    Ok(true)
}

async fn print_preview(context: &Context, sweep: Sweep<'_>, includes_old: bool) -> Outcome {
    let overdue = sweep.preview_orders().await?;
    let rows = overdue.iter().map(|order| {
        let note = if order.old { "needs --all" } else { "" };
        [order.order_id.to_string(), order.deadline.map(format_rfc3339).unwrap_or_default(), note.into()]
    });
    let mut lines = if overdue.is_empty() { Vec::new() } else { format_table(["ORDER", "DEADLINE", ""], rows) };
    let old_count = overdue.iter().filter(|order| order.old && !includes_old).count();
    let old = if old_count > 0 { format!(", and {old_count} more with --all") } else { String::new() };
    let count = format_count(overdue.len() - old_count, "order");
    lines.push(format!("{count} would be released{old}. Nothing was changed."));
    context.output.print_report(&overdue, lines).map(|()| true)
}
