//! The long-running worker: wiring only.

mod conflicts;
mod connections;
mod group;
mod monitor;
mod retention;
mod stages;
mod supervisor;
mod tasks;

pub use group::run;
