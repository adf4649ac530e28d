//! Integration tests: the real binary against real servers.

#[path = "../harness/mod.rs"]
mod harness;

mod api;
mod cli;
#[cfg(target_os = "linux")]
mod faults;
mod guarantees;
mod http;
mod ingest;
mod mapping;
mod operations;
mod outbox;
mod pipelines;
mod presets;
mod processing;
mod redis;
mod shadow;
