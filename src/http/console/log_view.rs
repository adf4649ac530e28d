//! Converts log entries to the lines that the console shows.

use serde_json::{Map, Value, json};

use super::format::{FormatTime, format_duration};
use crate::domain::{Time, get_duration_between};
use crate::storage::log::{Kind, StoredEntry};

/// An operator action on more ids than this is shown as a count.
const MAX_LISTED_IDS: usize = 2;

pub struct LogLine {
    pub at: Time,
    pub order_id: String,
    /// The text of the line's tag, and its CSS class.
    pub label: String,
    pub description: String,
    /// The quantities that were restored, or that could not be.
    pub tables: Vec<ItemTable>,
}

/// The items of one `[restore.NAME]` section, such as `stock`.
pub struct ItemTable {
    pub name: String,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl LogLine {
    pub fn new(at: Time, label: &str, description: impl Into<String>) -> Self {
        Self { at, order_id: String::new(), label: label.into(), description: description.into(), tables: Vec::new() }
    }

    pub fn from_entries(entries: &[StoredEntry]) -> Vec<Self> {
        let line = |entry: &StoredEntry| {
            let detail: Value = serde_json::from_str(entry.detail.get()).unwrap_or_default();
            let tables = match entry.kind {
                Kind::Released => build_tables(&detail["restored"]),
                Kind::WouldRelease => [&detail["restored"], &json!({ "redis": detail["redis"] })]
                    .into_iter()
                    .flat_map(build_tables)
                    .collect(),
                Kind::Shortfall => build_tables(&detail),
                _ => Vec::new(),
            };
            let label = if entry.kind == Kind::WouldRelease { "shadow" } else { entry.kind.into() };
            let line = Self::new(entry.at, label, describe_entry(entry, &detail));
            Self { order_id: entry.order_id.clone(), tables, ..line }
        };
        entries.iter().map(line).collect()
    }
}

fn describe_entry(entry: &StoredEntry, detail: &Value) -> String {
    let time = |name: &str| detail[name].as_str().and_then(|time| time.parse::<Time>().ok());
    let until = |name| time(name).map_or("someone resumes".into(), |time| time.format_short(&entry.at));
    let origin = match detail["by"].as_str() {
        Some("console") => "in the console",
        Some("api") => "through the API",
        _ => "by command",
    };
    match entry.kind {
        Kind::Released if detail["cause"] == "cancelled" => "Cancelled on request".into(),
        Kind::Released => {
            let lateness = time("due_at")
                .map(|due| format!("{} after its deadline", format_duration(get_duration_between(due, entry.at))));
            format!(
                "{}, {}",
                lateness.as_deref().unwrap_or("Past its deadline"),
                describe_trigger(&format_value(&detail["trigger"]))
            )
        }
        Kind::Shortfall => "Less was restored than the order reserved".into(),
        Kind::Revived if detail["reopened"] == true => "The shop reopened it, and it was paid".into(),
        Kind::Revived => "A late payment reserved the stock again".into(),
        Kind::Extended => format!("Not to be released before {}", until("until")),
        Kind::Answered => match detail["seconds"].as_f64() {
            Some(seconds) => format!("The payment check said to wait {seconds} s"),
            None => format!("The payment check said “{}”", format_value(&detail["decision"])),
        },
        Kind::Parked => format!("Parked, because {}", format_value(&detail["reason"])),
        Kind::Replayed | Kind::Dropped => match detail["ids"].as_array() {
            Some(ids) if ids.len() > MAX_LISTED_IDS => format!("{} entries, {origin}", ids.len()),
            Some(ids) => format!("{}, {origin}", ids.iter().map(format_value).collect::<Vec<_>>().join(" and ")),
            None => format!("By an operator, {origin}"),
        },
        Kind::Paused => format!("Until {}, {origin}", until("until")),
        Kind::Resumed => format!("With a grace period until {}, {origin}", until("grace_until")),
        Kind::WouldRelease => {
            format!("Would have been released, {}", describe_trigger(&format_value(&detail["trigger"])))
        }
        Kind::Observed => format!("Shadow mode found it {}", format_value(&detail["status"])),
        Kind::Swept => format!("{} released, {origin}", detail["released"]),
    }
}

fn describe_trigger(name: &str) -> String {
    match name {
        "dead_letter" => "by its dead letter".into(),
        "timer" => "by its timer".into(),
        "direct" | "misrouted" => format!("by a {name} message"),
        _ => format!("by the {}", name.replace('_', " ")),
    }
}

fn build_tables(counters: &Value) -> Vec<ItemTable> {
    let table = |(name, items): (&String, &Value)| {
        let items: Vec<&Map<_, _>> = items.as_array()?.iter().filter_map(Value::as_object).collect();
        let rows = items.iter().map(|item| item.values().map(format_value).collect()).collect();
        Some(ItemTable { name: name.clone(), columns: items.first()?.keys().cloned().collect(), rows })
    };
    counters.as_object().into_iter().flatten().filter_map(table).collect()
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
