//! The command line: scenario selection and options.

use clap::Parser;

use crate::options::Options;
use crate::scenarios::SCENARIOS;

#[derive(Parser)]
#[command(bin_name = "cargo bench --", after_help = format!("Scenarios: {}", format_scenario_names()))]
pub struct Cli {
    /// The scenarios to run, by name or by a prefix that ends before a hyphen, such as `backlog` [default: all]
    #[arg(value_name = "NAME", value_parser = parse_filter)]
    pub filters: Vec<String>,
    #[command(flatten)]
    pub options: Options,
    /// `cargo bench` passes this, and `cargo test` does not.
    #[arg(long, hide = true)]
    pub bench: bool,
}

/// Whether `scenario` matches any of `filters`. An empty list selects every scenario.
pub fn is_selected(filters: &[String], scenario: &str) -> bool {
    filters.is_empty() || filters.iter().any(|filter| matches_filter(filter, scenario))
}

fn matches_filter(filter: &str, scenario: &str) -> bool {
    scenario.strip_prefix(filter).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

fn parse_filter(filter: &str) -> Result<String, String> {
    let has_match = SCENARIOS.iter().any(|(scenario, _)| matches_filter(filter, scenario));
    has_match.then(|| filter.to_owned()).ok_or_else(|| format!("expected one of {}", format_scenario_names()))
}

fn format_scenario_names() -> String {
    SCENARIOS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
