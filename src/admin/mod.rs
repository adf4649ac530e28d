//! Operator queries and actions, shared by the commands, the console and the HTTP API.

pub mod audit;
pub mod doctor;
pub mod dry_run;
pub mod findings;
pub mod health;
mod log_entries;
pub mod order_list;
pub mod overview;
pub mod parked;
pub mod pause;
pub mod probe;
pub mod shadow;
pub mod status;
pub mod sweep;
pub mod timeline;
mod unscheduled;

/// The interface through which an operator acted: the `by` field of a log detail.
#[derive(Debug, Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    Command,
    Console,
    Api,
}
