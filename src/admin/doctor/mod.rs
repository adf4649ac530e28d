//! The `doctor` command's checks of the database and the broker. They are read-only, and work before `migrate`.

mod broker;
mod database;
mod dry_run;
mod filter;
mod indexes;
mod lines_query;
mod privileges;
mod query_plan;
mod redis;
mod scans;
mod server;
mod time_zone;
mod webhook;
mod windows;

use super::findings::{Findings, Level};
use crate::Config;

/// Checks the database and the broker independently: a failure of one does not skip the other.
pub async fn run_checks(config: &Config) -> Findings {
    let mut findings = Findings::default();
    if let Err(error) = database::check_database(&mut findings, config).await {
        findings.add_server_error("database", &error, "database.url (DATABASE_URL)");
    }
    if !config.broker.enabled {
        check_without_broker(&mut findings, config);
    } else if let Err(error) = broker::check_broker(&mut findings, config).await {
        findings.add_server_error("broker", &error, "broker.url (AMQP_URL)");
    }
    webhook::check_webhook(&mut findings, config).await;
    if !config.redis.actions.is_empty()
        && let Err(error) = redis::check_redis(&mut findings, config).await
    {
        findings.add_server_error("redis", &error, "redis.url (REDIS_URL)");
    }
    findings
}

fn check_without_broker(findings: &mut Findings, config: &Config) {
    if config.sweep.enabled && (config.has_mapped_deadline() || config.sweep.unannounced_after.is_some()) {
        return findings.add_ok("broker", "none is used: deadlines come from the database");
    }
    findings.add(
        Level::Problem,
        "broker",
        "with no broker, only the sweep can find an overdue order, and it is disabled or no deadline source is configured",
        "leave sweep.enabled on, and set orders.deadline or sweep.unannounced_after",
    );
}

impl Findings {
    /// Reports an error that aborted the checks of one server. `setting` is the key of that server's URL.
    fn add_server_error(&mut self, subject: &'static str, error: &crate::Error, setting: &str) {
        let message = error.to_string();
        let message = message.strip_prefix(&format!("{subject}: ")).unwrap_or(&message);
        let fix = match error.may_pass() {
            true => format!("start the server, or correct its address in {setting}"),
            false => format!("check {setting}, and that account's privileges (docs/permissions.md)"),
        };
        self.add(Level::Problem, subject, message, fix);
    }
}
