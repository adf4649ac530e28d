//! `--config`, which may be repeated, before and after each subcommand.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

const ID: &str = "config";

/// Adds the option to `command` and its subcommands. Of a global option, clap keeps the values of one level only.
pub fn add_to_command(command: Command) -> Command {
    let option =
        Arg::new(ID).long(ID).value_name("FILE").action(ArgAction::Append).value_parser(value_parser!(PathBuf));
    let help = "A TOML file of settings. DATABASE_URL, AMQP_URL and ORDER_RELEASE__SECTION__KEY override it. \
                `run` takes one for each pipeline";
    command.arg(option.help(help)).mut_subcommands(add_to_command)
}

pub fn list_paths(matches: &ArgMatches) -> Vec<PathBuf> {
    let levels = std::iter::successors(Some(matches), |matches| Some(matches.subcommand()?.1));
    levels.filter_map(|matches| matches.get_many::<PathBuf>(ID)).flatten().cloned().collect()
}
