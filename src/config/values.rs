//! Configuration value types that are validated during deserialization.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::domain::MAX_WINDOW;
use crate::domain::zone::Zone;

/// A duration, such as "30m" or "PT30M".
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ConfigDuration(pub Duration);

impl FromStr for ConfigDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = if text.trim().starts_with(['P', 'p']) {
            parse_iso_8601(text.trim())
        } else if text.contains('M') && humantime::parse_duration(text.trim()).is_ok() {
            // humantime parses "30M" as thirty months, but users usually mean minutes.
            Err("is ambiguous: write \"m\" for minutes, or \"months\"")
        } else {
            humantime::parse_duration(text.trim()).map_err(|_| NOT_A_DURATION)
        };
        match duration {
            Ok(duration) if duration <= MAX_WINDOW => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} is longer than ten years")),
            Err(reason) => Err(format!("{text:?} {reason}")),
        }
    }
}

const NOT_A_DURATION: &str = "is not a duration such as \"500ms\", \"30m\", \"2h\" or \"PT30M\"";

fn parse_iso_8601(text: &str) -> Result<Duration, &'static str> {
    let span: jiff::Span = text.parse().map_err(|_| NOT_A_DURATION)?;
    let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
    let duration = duration
        .map_err(|_| "has months or years, whose length varies: write \"PT30M\" for minutes, or \"P30D\" for days")?;
    Ok(duration.unsigned_abs())
}

impl TryFrom<String> for ConfigDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The name of an exchange, queue, routing key or header.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AmqpName(String);

impl TryFrom<String> for AmqpName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.len() {
            1..=255 => Ok(Self(text)),
            length => Err(format!("a name must have 1 to 255 bytes, but has {length}")),
        }
    }
}

impl std::ops::Deref for AmqpName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Display for AmqpName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl From<&AmqpName> for lapin::types::ShortString {
    fn from(name: &AmqpName) -> Self {
        name.0.as_str().into()
    }
}

/// The value of a header or of a queue's argument.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a string, an integer or a boolean")]
pub(crate) enum Scalar {
    Boolean(bool),
    Integer(i64),
    String(String),
}

/// Accepts only an IANA time zone name, because a fixed offset ignores daylight saving time.
pub(super) fn deserialize_zone<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Zone>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let unknown = || format!("{name:?} is not the name of a time zone, such as \"Asia/Shanghai\" or \"UTC\"");
    Zone::load(name.trim()).map(Some).ok_or_else(unknown).map_err(serde::de::Error::custom)
}
