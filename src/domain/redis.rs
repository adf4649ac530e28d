//! The changes that a release makes in Redis, and how a batch's changes are merged.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Time;

/// Bounds the size of an entry, and the number of arguments that the script must unpack.
const MAX_CHANGES_PER_ENTRY: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum RedisCommand {
    IncrBy,
    HIncrBy,
    SRem,
    Del,
}

/// What one order changes in one key, hash field or set member.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RedisChange<'a> {
    /// The name of the `[redis.actions.*]` section.
    pub action: &'a str,
    pub command: RedisCommand,
    pub order_id: &'a str,
    pub key: String,
    /// The field for `HINCRBY`, or the member for `SREM`.
    pub element: Option<String>,
    /// Ignored unless the command is an increment.
    pub quantity: i64,
}

/// One Redis command for the orders of one release transaction, as the outbox stores it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RedisEntry {
    /// A UUID that names the idempotency marker. A second release of the same order gets another.
    pub id: String,
    pub action: String,
    pub command: RedisCommand,
    pub key: String,
    /// The command's arguments after the key.
    pub arguments: Vec<String>,
    pub order_ids: Vec<String>,
    /// Stored before the first request, and never extended. Redis refuses a later request, and keeps the marker until then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Time>,
}

impl RedisCommand {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// The columns of the `rows` query that identify what the command changes.
    pub fn list_key_columns(self) -> &'static [&'static str] {
        match self {
            Self::IncrBy | Self::Del => &["redis_key"],
            Self::HIncrBy => &["redis_key", "field"],
            Self::SRem => &["redis_key", "member"],
        }
    }

    pub fn is_increment(self) -> bool {
        matches!(self, Self::IncrBy | Self::HIncrBy)
    }

    /// Whether the command restores something that another order can then take. `DEL` only evicts a cache.
    pub fn is_restoring(self) -> bool {
        self != Self::Del
    }
}

impl std::fmt::Display for RedisEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let abbreviate = |items: &[String]| match items.split_at_checked(3) {
            Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(" "), rest.len()),
            _ => items.join(" "),
        };
        let command = format!("{} {} {}", self.command.as_str(), self.key, abbreviate(&self.arguments));
        write!(f, "{} (redis.actions.{}, orders {})", command.trim_end(), self.action, abbreviate(&self.order_ids))
    }
}

/// Merges `changes` into one entry per action, key and hash field. The four commands commute, so order is irrelevant.
pub fn merge_changes<'a>(
    changes: impl IntoIterator<Item = &'a RedisChange<'a>>,
    mut generate_id: impl FnMut() -> String,
) -> Vec<RedisEntry> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for change in changes {
        let field = change.element.as_ref().filter(|_| change.command == RedisCommand::HIncrBy);
        groups.entry((change.action, &change.key, field)).or_default().push(change);
    }
    let chunks = groups.values().flat_map(|group| group.chunks(MAX_CHANGES_PER_ENTRY));
    chunks.map(|changes| build_entry(generate_id(), changes)).collect()
}

fn build_entry(id: String, changes: &[&RedisChange<'_>]) -> RedisEntry {
    let RedisChange { action, command, key, element, .. } = changes[0];
    let sum = changes.iter().map(|change| i128::from(change.quantity)).sum::<i128>();
    let arguments = match command {
        RedisCommand::IncrBy | RedisCommand::HIncrBy => element.iter().cloned().chain([sum.to_string()]).collect(),
        RedisCommand::SRem | RedisCommand::Del => changes.iter().filter_map(|change| change.element.clone()).collect(),
    };
    let mut order_ids: Vec<_> = changes.iter().map(|change| change.order_id.to_owned()).collect();
    order_ids.dedup();
    RedisEntry {
        id,
        action: (*action).into(),
        command: *command,
        key: key.clone(),
        arguments,
        order_ids,
        deadline: None,
    }
}

#[cfg(test)]
mod tests {
    use super::RedisCommand::*;
    use super::*;

    fn make_change<'a>(command: RedisCommand, order_id: &'a str, key: &str, element: Option<&str>) -> RedisChange<'a> {
        let (key, element) = (key.into(), element.map(Into::into));
        RedisChange { action: command.as_str(), command, order_id, key, element, quantity: 2 }
    }

    #[test]
    fn changes_are_merged_per_key_and_field() {
        let changes = [
            make_change(IncrBy, "A", "stock", None),
            make_change(IncrBy, "B", "stock", None),
            make_change(IncrBy, "B", "other", None),
            make_change(HIncrBy, "A", "seats", Some("x")),
            make_change(HIncrBy, "A", "seats", Some("y")),
            make_change(HIncrBy, "B", "seats", Some("x")),
            make_change(SRem, "A", "buyers", Some("ann")),
            make_change(SRem, "A", "buyers", Some("bob")),
            make_change(Del, "A", "cache", None),
            make_change(Del, "B", "cache", None),
        ];
        let format_entry = |RedisEntry { command, key, arguments, order_ids, .. }| {
            format!("{} {key} [{}] for {}", RedisCommand::as_str(command), arguments.join(" "), order_ids.concat())
        };
        assert_eq!(
            merge_changes(&changes, String::new).into_iter().map(format_entry).collect::<Vec<_>>(),
            [
                "DEL cache [] for AB",
                "HINCRBY seats [x 4] for AB",
                "HINCRBY seats [y 2] for A",
                "INCRBY other [2] for B",
                "INCRBY stock [4] for AB",
                "SREM buyers [ann bob] for A",
            ]
        );
    }

    #[test]
    fn a_large_group_is_split() {
        let changes = vec![make_change(SRem, "A", "buyers", Some("ann")); MAX_CHANGES_PER_ENTRY + 1];
        let sizes: Vec<_> = merge_changes(&changes, String::new).iter().map(|entry| entry.arguments.len()).collect();
        assert_eq!(sizes, [MAX_CHANGES_PER_ENTRY, 1]);
    }
}
