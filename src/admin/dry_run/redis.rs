//! Reads the Redis keys of a dry run, and computes the values that `apply.lua` would leave. It writes nothing.

use std::collections::BTreeMap;

use serde_json::Value;

use super::RedisPreview;
use crate::config::RedisConfig;
use crate::domain::redis::{RedisCommand, RedisEntry};
use crate::outbox::redis::connection::{Connection, Connector, convert_error};

pub async fn preview_entries(config: &RedisConfig, entries: Vec<RedisEntry>) -> Vec<RedisPreview> {
    if entries.is_empty() {
        return Vec::new();
    }
    let connection = async { Connector::new(config)?.connect().await }.await;
    // Several actions may change one counter.
    let (mut previews, mut results) = (Vec::new(), BTreeMap::<_, Value>::new());
    for RedisEntry { action, command, key, arguments, .. } in entries {
        let argument_lists = match command {
            RedisCommand::SRem => arguments.into_iter().map(|member| vec![member]).collect(),
            _ => vec![arguments],
        };
        for arguments in argument_lists {
            let element = arguments.first().filter(|_| command != RedisCommand::IncrBy).cloned();
            let target = (command, key.clone(), element);
            let before = match (results.get(&target), &connection) {
                (Some(value), _) => Ok(value.clone()),
                (None, Ok(connection)) => read_value(connection, &target).await,
                (None, Err(error)) => Err(format!("Redis is unreachable ({error})")),
            };
            let after = before.clone().and_then(|before| compute_result(command, &before, &arguments));
            results.extend(after.clone().ok().map(|value| (target, value)));
            previews.push(RedisPreview {
                action: action.clone(),
                command: command.as_str(),
                key: key.clone(),
                arguments,
                before: before.unwrap_or_default(),
                error: after.clone().err(),
                after: after.unwrap_or_default(),
            });
        }
    }
    previews
}

async fn read_value(
    connection: &Connection,
    (command, key, element): &(RedisCommand, String, Option<String>),
) -> Result<Value, String> {
    let name = match command {
        RedisCommand::IncrBy => "GET",
        RedisCommand::HIncrBy => "HGET",
        RedisCommand::SRem => "SISMEMBER",
        RedisCommand::Del => "EXISTS",
    };
    let mut request = redis::cmd(name);
    request.arg(key).arg(element);
    let value = match command.is_increment() {
        true => (connection.query::<Option<Vec<u8>>>(&request).await)
            .map(|bytes| bytes.as_deref().map(String::from_utf8_lossy).into()),
        false => connection.query::<bool>(&request).await.map(Value::from),
    };
    value.map_err(|error| format!("{name} failed ({})", convert_error(error)))
}

fn compute_result(command: RedisCommand, before: &Value, arguments: &[String]) -> Result<Value, String> {
    if !command.is_increment() {
        return Ok(false.into());
    }
    let Some(text) = before.as_str() else { return Ok(Value::Null) };
    // Redis accepts only the canonical form of an integer.
    let counter = text.parse::<i64>().ok().filter(|counter| counter.to_string() == text);
    let sum = counter.and_then(|counter| counter.checked_add(arguments.last()?.parse().ok()?));
    sum.map(|sum| sum.to_string().into())
        .ok_or_else(|| format!("{} would fail, because {text:?} is not an integer in range", command.as_str()))
}
