//! `publish`.

mod export;
mod table;

use std::io::Read;
use std::path::{Path, PathBuf};

use super::output::format_count;
use super::{Context, Outcome};
use crate::config::ConfigDuration;
use crate::domain::DEFAULT_WINDOW;
use crate::{Config, Error, OrderCreated, Producer, Result};

#[derive(clap::Args)]
pub struct Args {
    /// The orders' ids
    #[arg(value_name = "ID", required_unless_present = "file")]
    ids: Vec<String>,
    /// The payment window [default: release.default_window]
    #[arg(long)]
    ttl: Option<ConfigDuration>,
    /// A file with one id or message body a line, a JSON array, or CSV with a header. - is standard input
    #[arg(long)]
    file: Option<PathBuf>,
    /// The header of the id's column in a CSV file
    #[arg(long, value_name = "NAME", requires = "file")]
    column: Option<String>,
}

pub fn resolve_window(config: &Config, argument: Option<ConfigDuration>) -> std::time::Duration {
    argument.or(config.release.default_window).map_or(DEFAULT_WINDOW, |duration| duration.0)
}

/// Nothing is published unless every message is readable.
pub async fn run(Context { config, output }: Context, args: Args) -> Outcome {
    let window = resolve_window(&config, args.ttl);
    let mut messages = args.ids.iter().map(|id| OrderCreated::new(id.trim(), window)).collect::<Result<Vec<_>>>()?;
    if let Some(path) = &args.file {
        let bytes = read_input(path).map_err(|error| Error::Input(format!("{}: {error}", path.display())))?;
        let columns = table::ColumnNames::new(&config, args.column);
        let entries = export::read_entries(&bytes, &config.message.id_pointer, &columns)
            .map_err(|error| Error::Input(format!("{}, {error}. Nothing was published", path.display())))?;
        for entry in entries {
            messages.push(match entry.body {
                Some(body) => OrderCreated::with_body(body.into(), window),
                None => OrderCreated::new(&entry.id, window)?,
            });
        }
    }
    Producer::new(&config)?.publish_all(&messages).await?;
    let line = format!(
        "Published {} with a TTL of {}.",
        format_count(messages.len(), "message"),
        humantime::format_duration(window)
    );
    output.print_report(&serde_json::json!({ "published": messages.len() }), [line])?;
    Ok(true)
}

fn read_input(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes)?,
        _ => std::fs::File::open(path)?.read_to_end(&mut bytes)?,
    };
    Ok(bytes)
}
