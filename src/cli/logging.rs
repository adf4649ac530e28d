//! Logs, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

use crate::config::{LogConfig, LogFormat};
use crate::{Error, Result};

/// These crates log failures that the worker also logs, and their verbose levels expose credentials.
const DEPENDENCY_FILTER: &str = "lapin=off,amq_protocol=off,sqlx=error,reqwest=off,hyper=off,redis=off";

/// Installs the log subscriber. Unless `is_worker`, the level `info` becomes `warn`, since a command prints its own
/// report.
pub fn init(config: &LogConfig, is_worker: bool, json: bool) -> Result<()> {
    let level = match config.level.trim().to_lowercase() {
        level if level == "info" && !is_worker => "warn".into(),
        level => level,
    };
    let make_level_error = || {
        Error::Config(format!("log.level: {:?} is not error, warn, info, debug or trace, nor a filter", config.level))
    };
    // `EnvFilter` would parse a misspelled level as a module name, and log nothing.
    if level.split(',').any(|part| !part.contains('=') && part.parse::<tracing::level_filters::LevelFilter>().is_err())
    {
        return Err(make_level_error());
    }
    let filter = EnvFilter::try_new(format!("{level},{DEPENDENCY_FILTER}")).map_err(|_| make_level_error())?;
    let builder = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
    match config.format {
        LogFormat::Text if !json => builder.with_ansi(std::io::stderr().is_terminal()).init(),
        _ => builder.json().flatten_event(true).with_span_list(false).init(),
    }
    Ok(())
}
