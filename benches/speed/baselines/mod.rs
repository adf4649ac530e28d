//! Conventional consumers to compare the worker with. They use the same libraries, tables and queues.

pub mod ceilings;
mod per_message;
mod sql;
mod subscription;
mod tuning;

pub use per_message::{Baseline, BaselineKind};
pub use tuning::get_tuned_baseline;
