//! Runs `apply.lua` for one entry, and interprets its reply.

use std::sync::LazyLock;

use redis::{RedisError, RedisResult, Script};

use super::connection::Connection;
use super::marker::build_marker_key;
use crate::domain::redis::RedisEntry;

const SOURCE: &str = include_str!("apply.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

#[derive(Debug, PartialEq, Eq)]
pub enum ScriptOutcome {
    /// By this request or an earlier one.
    Applied,
    /// The counter does not exist, and was not created.
    Missing,
    /// No retry can succeed, for this reason.
    Rejected(String),
}

/// After an error, the entry may or may not have been applied.
pub async fn apply_entry(connection: &Connection, entry: &RedisEntry) -> RedisResult<ScriptOutcome> {
    let keys = [&entry.key, &build_marker_key(&entry.key, &entry.id)];
    let deadline = entry.deadline.unwrap_or_default();
    let evaluate = async |verb: &str, script: &str| {
        let mut command = redis::cmd(verb);
        command.arg(script).arg(keys.len()).arg(&keys);
        command.arg(deadline.timestamp_millis()).arg(entry.command.as_str()).arg(&entry.arguments);
        connection.query(&command).await
    };
    parse_reply(match evaluate("EVALSHA", SCRIPT.get_hash()).await {
        // EVAL caches the script on the key's node. SCRIPT LOAD would need every node of a Cluster.
        Err(error) if error.code() == Some("NOSCRIPT") => evaluate("EVAL", SOURCE).await,
        reply => reply,
    })
}

fn parse_reply(reply: RedisResult<String>) -> RedisResult<ScriptOutcome> {
    match reply {
        Ok(reply) if reply == "applied" => Ok(ScriptOutcome::Applied),
        Ok(reply) if reply == "missing" => Ok(ScriptOutcome::Missing),
        Ok(_) => Ok(ScriptOutcome::Rejected(
            "it was first sent more than redis.marker_ttl ago, so it may or may not have been applied. \
             Check the key, then replay or drop the entry"
                .into(),
        )),
        Err(error) if is_caused_by_value(&error) => Ok(ScriptOutcome::Rejected(format!(
            "{}. Nothing was changed. Correct the key and replay the entry, or drop it",
            error.detail().unwrap_or_default()
        ))),
        Err(error) => Err(error),
    }
}

fn is_caused_by_value(error: &RedisError) -> bool {
    let detail = error.detail().unwrap_or_default();
    error.code() == Some("WRONGTYPE") || detail.contains("not an integer") || detail.contains("would overflow")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_about_the_value_rejects_an_entry() {
        for (reply, is_rejected) in [
            ("WRONGTYPE Operation against a key holding the wrong kind of value", true),
            ("ERR value is not an integer or out of range", true),
            ("ERR hash value is not an integer", true),
            ("ERR increment or decrement would overflow", true),
            ("OOM command not allowed when used memory > 'maxmemory'", false),
            ("READONLY You can't write against a read only replica", false),
            ("LOADING Redis is loading the dataset in memory", false),
            ("NOPERM No permissions to access a key", false),
        ] {
            let value = redis::parse_redis_value(format!("-{reply}\r\n").as_bytes()).unwrap();
            let outcome = parse_reply(Err(value.extract_error().unwrap_err()));
            assert_eq!(outcome.is_ok(), is_rejected, "{reply}");
        }
    }
}
