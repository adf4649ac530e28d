//! The result of a dry run. The field names are those of `--json`.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::Config;
use crate::domain::destination::Destination;
use crate::domain::event::OutboxEvent;
use crate::mapping::Mapping;

/// The text or null of each column, by name.
pub type Values = Map<String, Value>;

/// What `order cancel` would report.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DryRunOutcome {
    #[default]
    Cancelled,
    NotUnpaid,
    NotFound,
    Failed,
}

#[derive(Debug, Default, Serialize)]
pub struct DryRunReport {
    pub outcome: DryRunOutcome,
    /// Why the order would not be released.
    pub reason: Option<String>,
    pub steps: Vec<Step>,
    pub restored: Value,
    pub shortfall: Value,
    pub redis: Vec<RedisPreview>,
    /// `None` if no destination receives events.
    pub event: Option<EventPreview>,
    pub notes: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Step {
    /// The config key.
    pub name: String,
    /// The SQL of an `orders.also` statement, the values of its parameters, and how many rows it matched.
    pub statement: Option<String>,
    pub parameters: Values,
    pub row_count: Option<u64>,
    pub changes: Vec<RowChange>,
    pub note: Option<String>,
}

/// `before` is `None` for an inserted row, and `after` for a deleted one. An updated row has only its changed columns.
#[derive(Debug, Serialize)]
pub struct RowChange {
    pub table: String,
    pub key: Values,
    pub before: Option<Values>,
    pub after: Option<Values>,
}

/// `before` and `after` are a counter or null, and for `SREM` and `DEL` whether the member or the key exists.
#[derive(Debug, Serialize)]
pub struct RedisPreview {
    pub action: String,
    pub command: &'static str,
    pub key: String,
    pub arguments: Vec<String>,
    pub before: Value,
    pub after: Value,
    /// Why the values are unknown, or why the command would fail.
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct EventPreview {
    pub destinations: Vec<Destination>,
    pub routing_key: String,
    /// The JSON event, or the text of `event.body` as a string.
    pub body: Box<serde_json::value::RawValue>,
}

impl DryRunReport {
    pub(super) fn new(outcome: DryRunOutcome, reason: String) -> Self {
        Self { outcome, reason: Some(reason), ..Self::default() }
    }
}

impl Step {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

impl EventPreview {
    pub(super) fn new(config: &Config, mapping: &Mapping, event: OutboxEvent) -> Option<Self> {
        let destinations = mapping.destinations.iter().copied().filter(|destination| destination.receives_events());
        let destinations: Vec<_> = destinations.collect();
        let text = event.text.map(|text| serde_json::value::to_raw_value(&text).expect("text serializes"));
        (!destinations.is_empty()).then(|| Self {
            destinations,
            routing_key: config.get_event_routing_key().to_string(),
            body: text.unwrap_or(event.body),
        })
    }
}
