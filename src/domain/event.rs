//! The `order.released` event.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Time;

/// The event's built-in fields, whose names are reserved in `event.fields`.
pub const FIELDS: [&str; 5] = ["event_id", "order_id", "cause", "released_at", "items"];

/// Why an order was released.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
pub enum Cause {
    #[strum(serialize = "expired")]
    Expired,
    #[strum(serialize = "cancelled")]
    Cancelled,
}

#[derive(Serialize)]
pub struct Event<'a> {
    pub event_id: &'a str,
    pub order_id: &'a str,
    pub cause: Cause,
    pub released_at: &'a str,
    pub items: &'a [Object<'a>],
    /// `None` if `fields` has a field of this name, which then takes precedence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<BTreeMap<&'a str, &'a [Object<'a>]>>,
    #[serde(flatten)]
    pub fields: Object<'a>,
}

/// An event in the outbox. The field names are stored as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OutboxEvent {
    pub id: String,
    /// The JSON event. A format-1 worker sends it even if `text` is set.
    pub body: Box<RawValue>,
    /// The value of `event.body`, unless that is unset or null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<ReleaseTrace>,
}

/// The data from which the relay creates the span of a traced release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleaseTrace {
    pub context: String,
    pub order_id: String,
    pub released_at: Time,
}

/// A JSON object whose names come from the mapping.
#[derive(Debug, Clone, Default)]
pub struct Object<'a>(pub Vec<(&'a str, Field<'a>)>);

/// A value from the shop's tables. Numbers keep every digit.
#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Field<'a> {
    Text(Option<&'a str>),
    Integer(i128),
    Decimal(Box<RawValue>),
}

impl OutboxEvent {
    pub fn get_payload(&self) -> &str {
        self.text.as_deref().unwrap_or(self.body.get())
    }

    /// A bare number is text, although it is valid JSON: an order number must not change its type with its digits.
    pub fn get_content_type(&self) -> &'static str {
        let is_json =
            |text: &str| text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok();
        if self.text.as_deref().is_none_or(is_json) { "application/json" } else { "text/plain; charset=utf-8" }
    }
}

impl<'a> Field<'a> {
    pub fn from_digits(digits: &'a str) -> Self {
        let exact = || RawValue::from_string(digits.to_owned()).map_or(Self::Text(Some(digits)), Self::Decimal);
        digits.parse().map_or_else(|_| exact(), Self::Integer)
    }

    pub fn from_quantity(amount: rust_decimal::Decimal) -> Self {
        match amount.normalize() {
            whole if whole.scale() == 0 => Self::Integer(whole.mantissa()),
            exact => Self::Decimal(RawValue::from_string(exact.to_string()).expect("a decimal is a JSON number")),
        }
    }
}

impl Serialize for Object<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}
