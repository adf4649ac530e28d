//! Checks the database server's settings: TLS, and whether commits survive a crash or a failover.

use std::collections::BTreeMap;

use secrecy::ExposeSecret;

use crate::admin::findings::{Findings, Level};
use crate::db::{Conn, Database, Engine};
use crate::{Config, Result};

const DURABILITY: &str = "durability";
const DOCS: &str = "docs/configuration.md";

/// Each setting that can lose a commit in a crash, and its safe values. The first is recommended.
const COMMIT_SETTINGS: [(&str, &[&str]); 5] = [
    ("fsync", &["on"]),
    ("full_page_writes", &["on"]),
    ("synchronous_commit", &["on", "local", "remote_write", "remote_apply"]),
    ("innodb_flush_log_at_trx_commit", &["1", "3"]),
    ("sync_binlog", &["1"]),
];

pub async fn check_tls(findings: &mut Findings, conn: &mut Conn<'_>, db: &Database, config: &Config) -> Result<()> {
    let query = match conn.dialect.get_engine() {
        Engine::Postgres => "SELECT 'cipher', cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
        Engine::MySql => "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
        Engine::Sqlite => return Ok(()),
    };
    let message = match db.get_tls_verification() {
        (true, true) => {
            findings.add_ok("database", "TLS is in use, and the certificate and host name are verified");
            return Ok(());
        }
        (true, false) => "TLS is in use and the certificate is verified, but not the host name",
        _ if read_pairs(conn, query).await?.values().all(String::is_empty) => {
            "TLS is not in use, as the server sees it"
        }
        _ => "TLS is in use, but the certificate is not verified",
    };
    if is_local(config) {
        findings.add_ok("database", format!("{message}. The server is on this machine"));
    } else {
        findings.add(Level::Note, "database", message, format!("add the TLS parameters to database.url ({DOCS})"));
    }
    Ok(())
}

fn is_local(config: &Config) -> bool {
    let url = config.database.url.as_ref().and_then(|url| url::Url::parse(url.expose_secret()).ok());
    url.is_some_and(|url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")))
}

pub async fn check_durability(findings: &mut Findings, conn: &mut Conn<'_>) -> Result<()> {
    let query = match conn.dialect.get_engine() {
        Engine::Postgres => {
            "SELECT name, setting FROM pg_settings \
             WHERE name IN ('fsync', 'full_page_writes', 'synchronous_commit', 'synchronous_standby_names') \
             UNION ALL SELECT 'replica_count', count(*)::text FROM pg_stat_replication"
        }
        Engine::MySql => {
            "SHOW GLOBAL VARIABLES WHERE variable_name IN ('innodb_flush_log_at_trx_commit', 'sync_binlog', 'log_bin', \
             'rpl_semi_sync_source_enabled', 'rpl_semi_sync_master_enabled', 'rpl_semi_sync_source_wait_point', \
             'rpl_semi_sync_master_wait_point')"
        }
        Engine::Sqlite => return Ok(()),
    };
    evaluate_durability(findings, &read_pairs(conn, query).await?);
    Ok(())
}

fn evaluate_durability(findings: &mut Findings, settings: &BTreeMap<String, String>) {
    let get = |name: &str| settings.get(name).map_or("", String::as_str);
    let finding_count = findings.findings.len();
    for (name, safe_values) in COMMIT_SETTINGS {
        let (value, is_unused) = (get(name), name == "sync_binlog" && get("log_bin") != "ON");
        if !value.is_empty() && !is_unused && !safe_values.contains(&value) {
            let message = format!("{name} is {value}, so a crash can lose a committed payment or release");
            findings.add(Level::Note, DURABILITY, message, format!("set {name} to {} ({DOCS})", safe_values[0]));
        }
    }
    let is_semi_synchronous = |role: &str| {
        get(&format!("rpl_semi_sync_{role}_enabled")) == "ON"
            && get(&format!("rpl_semi_sync_{role}_wait_point")) == "AFTER_SYNC"
    };
    let is_synchronous = ["source", "master"].into_iter().any(is_semi_synchronous)
        || !get("synchronous_standby_names").is_empty() && !["off", "local"].contains(&get("synchronous_commit"));
    if !is_synchronous && !["", "0"].contains(&get("replica_count")) {
        let message = "replication is asynchronous, so a failover can lose a committed payment or release";
        let fix = format!("if a replica can be promoted, make commits wait for it ({DOCS})");
        findings.add(Level::Note, DURABILITY, message, fix);
    } else if findings.findings.len() == finding_count {
        let replication = match is_synchronous {
            true => "and wait for a replica".into(),
            false => format!("but synchronous replication, which a failover needs, was not detected ({DOCS})"),
        };
        findings.add_ok(DURABILITY, format!("commits are flushed to disk, {replication}"));
    }
}

async fn read_pairs(conn: &mut Conn<'_>, query: &str) -> Result<BTreeMap<String, String>> {
    conn.fetch_unprepared(query).await?.iter().map(|row| Ok((row.text(0)?.into(), row.text(1)?.into()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_that_can_lose_a_commit_is_named() {
        for (settings, level, expected) in [
            ("fsync=on replica_count=0", Level::Ok, "was not detected"),
            ("fsync=off", Level::Note, "fsync is off"),
            ("synchronous_commit=on replica_count=1", Level::Note, "asynchronous"),
            ("synchronous_commit=local synchronous_standby_names=a replica_count=1", Level::Note, "asynchronous"),
            ("synchronous_commit=on synchronous_standby_names=a replica_count=1", Level::Ok, "and wait"),
            ("sync_binlog=0 log_bin=OFF", Level::Ok, "flushed"),
            ("sync_binlog=0 log_bin=ON", Level::Note, "sync_binlog is 0"),
            ("rpl_semi_sync_source_enabled=ON rpl_semi_sync_source_wait_point=AFTER_SYNC", Level::Ok, "and wait"),
        ] {
            let pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            let mut findings = Findings::default();
            evaluate_durability(&mut findings, &pairs.map(|(name, value)| (name.into(), value.into())).collect());
            let [finding] = &findings.findings[..] else { panic!("{settings}: {findings:?}") };
            assert!(finding.level == level && finding.message.contains(expected), "{settings}: {finding:?}");
        }
    }
}
