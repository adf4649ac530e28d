//! `parked`.

use super::output::format_table;
use super::{Context, Outcome};
use crate::admin::Operator;
use crate::admin::parked::{self, Action};
use crate::domain::format_rfc3339;
use crate::storage::unreadable::MAX_STORED_BYTES;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List what is parked, and why. With --json, unreadable messages come with their bytes
    List {
        /// The maximum number of entries to list
        #[arg(long, default_value_t = 1000)]
        limit: u32,
    },
    /// Evaluate entries again, with the due time that each had
    Replay(Entries),
    /// Discard entries. No order or stock is changed
    Drop(Entries),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Entries {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every parked entry
    #[arg(long)]
    all: bool,
}

pub async fn run(context: Context, command: Command) -> Outcome {
    let (store, output) = (context.open_store().await?, context.output);
    let (action, verb, Entries { mut ids, all }) = match command {
        Command::Replay(entries) => (Action::Replay, "Replayed", entries),
        Command::Drop(entries) => (Action::Drop, "Dropped", entries),
        Command::List { limit } => {
            let mut entries =
                parked::list(&store, limit as usize + 1, if output.json { MAX_STORED_BYTES } else { 0 }).await?;
            if entries.len() > limit as usize {
                entries.pop();
                eprintln!("There are more than these {limit}. Raise --limit to see them.");
            }
            let rows = entries.iter().map(|entry| {
                [
                    entry.id.clone(),
                    entry.kind.to_string(),
                    entry.parked_at.map(format_rfc3339).unwrap_or_default(),
                    entry.reason.clone(),
                ]
            });
            let lines = if entries.is_empty() {
                vec!["Nothing is parked.".into()]
            } else {
                format_table(["ID", "KIND", "PARKED", "REASON"], rows)
            };
            return output.print_report(&entries, lines).map(|()| true);
        }
    };
    if all {
        ids = parked::list(&store, u32::MAX as usize, 0).await?.into_iter().map(|entry| entry.id).collect();
    }
    let result = parked::apply_action(&store, &context.config, action, &ids, Operator::Command).await?;
    let refusals = result.refused.iter().map(|(id, reason)| format!("{id}: {reason}"));
    output.print_report(&result, [format!("{verb} {}.", result.done)].into_iter().chain(refusals))?;
    Ok(result.refused.is_empty())
}
