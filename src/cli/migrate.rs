//! `migrate`.

use serde_json::json;

use super::output::{self, format_count};
use super::{Context, Outcome};
use crate::storage::identity::change::accept_mapping;
use crate::storage::migrations::{FORMAT, LATEST_MIGRATION, Plan};
use crate::storage::{self, OpenMode, Store};

#[derive(clap::Args)]
pub struct Args {
    /// Print the SQL for an empty database instead. It does not connect, so on MySQL 5.7 add --pending
    #[arg(long)]
    print: bool,
    /// With --print: connect, and print only the SQL that this database lacks
    #[arg(long, requires = "print")]
    pending: bool,
    /// Reassign the worker's tables to a changed orders.table, orders.id or orders.filter. Workers with the previous mapping exit
    #[arg(long, conflicts_with = "print")]
    accept_mapping: bool,
    /// With --accept-mapping, after a rename: each id names the same order as before
    #[arg(long, requires = "accept_mapping")]
    keep_timers: bool,
}

pub async fn run(Context { config, output }: Context, args: Args) -> Outcome {
    if args.print {
        let db = storage::configure_database(&config, OpenMode::RequireInstalled)?;
        let plan = match args.pending {
            true => storage::open_database(&config, OpenMode::AllowUninstalled).await?.1,
            false => Plan::for_empty_database(&db, &config),
        };
        output::print_text(&(plan.build_script(db.dialect) + "\n"))?;
        return Ok(true);
    }
    let mut report = json!({ "version": FORMAT, "migration": LATEST_MIGRATION });
    let mut lines = vec![format!("The tables are installed, at migration {LATEST_MIGRATION}.")];
    if args.accept_mapping {
        let transfer = accept_mapping(&config, args.keep_timers).await?;
        lines.push(format!(
            "They belong to this mapping. {} moved to the new orders.id, and {} parked.",
            format_count(transfer.rekeyed_count, "timer"),
            transfer.parked.len()
        ));
        lines.extend(transfer.parked.iter().map(|timer| {
            format!(
                "Parked the timer of {}.{} = {:?}",
                timer.previous_table, timer.previous_column, timer.previous_value
            )
        }));
        report["timers"] = json!(transfer);
    } else {
        Store::open(&config, OpenMode::Install).await?;
    }
    output.print_report(&report, lines)?;
    Ok(true)
}
