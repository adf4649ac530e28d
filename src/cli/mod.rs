//! The `order-release` program: one file for each command.

mod audit;
mod config_option;
mod demo;
mod doctor;
mod init;
mod logging;
mod migrate;
mod order;
mod order_dry_run;
mod order_list;
mod output;
mod parked;
mod pause;
mod publish;
mod run;
mod status;
mod stock;
mod sweep;
mod topology;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::ConfigFile;
use crate::domain::shadow::Mode;
use crate::storage::{OpenMode, Store};
use crate::{Config, Error};
use output::Output;

/// Cancels orders that were not paid in time and restores their stock.
#[derive(Parser)]
#[command(name = "order-release", version)]
struct Cli {
    /// Report in JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print an annotated template of a configuration file, or a shop's preset
    Init(init::Args),
    /// Run the worker until SIGTERM or SIGINT
    Run {
        /// Only record what would be released, and change nothing of the shop's. See `audit --shadow`
        #[arg(long)]
        shadow: bool,
    },
    /// Create or upgrade the worker's tables, and create the built-in shop tables if there is no mapping
    Migrate(migrate::Args),
    /// Publish order-created messages
    Publish(publish::Args),
    /// Place, pay, cancel, extend or show an order, or list the scheduled ones
    #[command(subcommand)]
    Order(order::Command),
    /// Set or show stock in the built-in tables
    #[command(subcommand)]
    Stock(stock::Command),
    /// List, replay or drop parked orders and messages
    #[command(subcommand)]
    Parked(parked::Command),
    /// Stop releasing, on every worker
    Pause(pause::Pause),
    /// Start releasing again
    Resume(pause::Resume),
    /// Show how many orders are waiting, overdue and parked
    Status,
    /// Check the database, the mapping and the broker. It changes nothing
    Doctor {
        /// Check for `run --shadow` [default: the mode of the last worker]
        #[arg(long)]
        shadow: bool,
        /// Check for `run` without --shadow
        #[arg(long, conflicts_with = "shadow")]
        live: bool,
    },
    /// Check orders and stock against what the worker did
    Audit(audit::Args),
    /// Release the overdue orders in the database now
    Sweep(sweep::Args),
    /// Show, create or print the exchanges and queues that the worker needs
    Topology(topology::Args),
    /// Run a small flash sale as a demonstration
    Demo(demo::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// The configuration and the output format of a command.
struct Context {
    config: Config,
    output: Output,
}

/// `Ok(true)` is exit code 0. `Ok(false)` is exit code 1: the command was refused or found a problem.
type Outcome = anyhow::Result<bool>;

impl Command {
    /// Returns `None` if the command follows the mode that the worker's tables record.
    fn get_mode(&self) -> Option<Mode> {
        match self {
            Self::Run { shadow: true } | Self::Doctor { shadow: true, .. } => Some(Mode::Shadow),
            Self::Run { .. } | Self::Doctor { live: true, .. } | Self::Demo(_) => Some(Mode::Live),
            _ => None,
        }
    }
}

impl Context {
    async fn open_store(&self) -> crate::Result<Store> {
        Store::open(&self.config, OpenMode::RequireInstalled).await
    }
}

pub async fn main() -> ExitCode {
    let matches = build_command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run_command(cli, &config_option::list_paths(&matches)).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {}", crate::text::escape_control_chars(&format!("{error:#}")));
            let is_usage_error = matches!(error.downcast_ref(), Some(Error::Config(_) | Error::Input(_)));
            ExitCode::from(if is_usage_error { 2 } else { 1 })
        }
    }
}

fn build_command() -> clap::Command {
    config_option::add_to_command(Cli::command())
}

async fn run_command(cli: Cli, config_paths: &[PathBuf]) -> Outcome {
    let output = Output { json: cli.json };
    if let Command::Init(args) = &cli.command {
        return init::run(output, args);
    }
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut build_command(), "order-release", &mut script);
        output::print_text(&String::from_utf8(script)?)?;
        return Ok(true);
    }
    let is_worker = matches!(cli.command, Command::Run { .. });
    if let file_count @ 2.. = config_paths.len()
        && !is_worker
    {
        let message = format!(
            "--config: only `run` takes several files, and this command got {file_count}. Run it once for each"
        );
        return Err(Error::Input(message).into());
    }
    let mut files = ConfigFile::load_all(config_paths)?;
    files.iter_mut().for_each(|file| file.config.mode = cli.command.get_mode());
    let context = Context { config: files[0].config.clone(), output };
    logging::init(&context.config.log, is_worker, cli.json)?;
    match cli.command {
        Command::Run { .. } => run::run(files).await,
        Command::Migrate(args) => migrate::run(context, args).await,
        Command::Publish(args) => publish::run(context, args).await,
        Command::Order(command) => order::run(context, command).await,
        Command::Stock(command) => stock::run(context, command).await,
        Command::Parked(command) => parked::run(context, command).await,
        Command::Pause(args) => pause::run_pause(context, args).await,
        Command::Resume(args) => pause::run_resume(context, args).await,
        Command::Status => status::run(context).await,
        Command::Doctor { .. } => doctor::run(context).await,
        Command::Audit(args) => audit::run(context, args).await,
        Command::Sweep(args) => sweep::run(context, args).await,
        Command::Topology(args) => topology::run(context, args).await,
        Command::Demo(args) => demo::run(context, args).await,
        Command::Init(_) | Command::Completions { .. } => {
            unreachable!("handled above, before the configuration is loaded")
        }
    }
}
