//! Checks the connection to Redis, the user's ACL and the eviction policy.

use redis::InfoDict;

use crate::admin::findings::{Findings, Level};
use crate::domain::redis::RedisCommand;
use crate::mapping::Mapping;
use crate::outbox::redis::connection::{Connector, convert_error};
use crate::outbox::redis::marker::build_marker_key;
use crate::storage::{self, OpenMode};
use crate::{Config, Result};

const SUBJECT: &str = "redis";

pub async fn check_redis(findings: &mut Findings, config: &Config) -> Result<()> {
    let connection = Connector::new(&config.redis)?.connect().await?;
    // The checks of the database report any error.
    let sample_keys = read_sample_keys(config).await.unwrap_or_default();
    let mut script = redis::cmd("EVAL");
    script.arg(include_str!("redis.lua")).arg(0).arg(list_required_permissions(&sample_keys));
    let (denied, memory): (Option<Vec<String>>, Option<InfoDict>) =
        connection.query(&script).await.map_err(convert_error)?;

    let fix = "give the user of redis.url the ACL in docs/redis.md";
    match denied {
        None => findings.add(Level::Note, SUBJECT, "connected, but checking an ACL needs Redis 7", fix),
        Some(denied) if !denied.is_empty() => {
            findings.add(Level::Problem, SUBJECT, format!("the ACL denies {}", denied.join(", ")), fix);
        }
        Some(_) => {
            let (checked_count, action_count) = (sample_keys.len(), config.redis.actions.len());
            let coverage = format!("{checked_count} of {action_count} actions had a key to check");
            findings.add_ok(SUBJECT, format!("connected, and the ACL allows the commands and keys ({coverage})"));
        }
    }
    match memory.and_then(|info| info.get::<u64>("maxmemory").zip(info.get::<String>("maxmemory_policy"))) {
        None => findings.add(Level::Note, SUBJECT, "INFO does not show the eviction policy", fix),
        Some((1.., policy)) if policy != "noeviction" => {
            // A repeated DEL only evicts a cache again.
            let is_restoring = config.redis.actions.values().any(|action| action.command.is_restoring());
            findings.add(
                if is_restoring { Level::Problem } else { Level::Note },
                SUBJECT,
                format!("maxmemory-policy {policy} can evict an idempotency marker, and a retry is then applied twice"),
                "set maxmemory-policy to noeviction",
            );
        }
        Some(_) => findings.add_ok(SUBJECT, "no idempotency marker can be evicted"),
    }
    Ok(())
}

/// Returns one key for each query of an action that has a row.
async fn read_sample_keys(config: &Config) -> Result<Vec<(RedisCommand, String)>> {
    let db = storage::configure_database(config, OpenMode::AllowUninstalled)?;
    if db.is_file_missing() {
        return Ok(Vec::new());
    }
    let (conn, mut keys) = (&mut db.connect().await?, Vec::new());
    for action in Mapping::validate(conn, config).await?.redis_actions {
        for rows in &action.rows {
            let (key, from) = (&rows.key[0], &rows.sql);
            let sql = format!(
                "SELECT {} FROM {from} WHERE {} IS NOT NULL LIMIT 1",
                conn.dialect.as_text(&key.sql, &key.ty),
                key.sql
            );
            for row in conn.fetch(sql, conn.params()).await? {
                keys.push((action.command, row.text(0)?.to_owned()));
            }
        }
    }
    Ok(keys)
}

/// Lists each command that the worker runs, with a key that it runs on.
fn list_required_permissions(sample_keys: &[(RedisCommand, String)]) -> Vec<(&'static str, String)> {
    let marker = build_marker_key("doctor", "0");
    let mut permissions =
        vec![("EVALSHA", String::new()), ("TIME", String::new()), ("GET", marker.clone()), ("SET", marker)];
    for (command, key) in sample_keys {
        let existence_check = match command {
            RedisCommand::IncrBy => Some("EXISTS"),
            RedisCommand::HIncrBy => Some("HEXISTS"),
            RedisCommand::SRem | RedisCommand::Del => None,
        };
        permissions.extend(existence_check.into_iter().chain([command.as_str()]).map(|name| (name, key.clone())));
    }
    permissions
}
