//! Configuring, starting, monitoring, upgrading and stopping a worker.

mod configuration;
mod connections;
mod database_settings;
mod deployment;
mod identity;
pub(crate) mod readiness;
mod released_names;
mod shutdown;
mod upgrade;
