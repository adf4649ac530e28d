//! Pure logic: when an order is due, the decision of an evaluation, and how much stock is restored.
//! Nothing here does I/O or reads a clock.

pub mod contention;
pub mod deadline;
pub mod destination;
pub mod event;
pub mod order;
pub mod order_id;
pub mod pause;
pub mod policy;
pub mod redis;
pub mod reminder;
pub mod shadow;
pub mod signal;
#[cfg(test)]
mod simulation;
pub mod stock;
#[cfg(test)]
mod stored_format_tests;
pub mod timer;
pub mod trace;
pub mod trigger;
pub mod zone;

use std::time::Duration;

pub use order_id::OrderId;

/// An instant, always by the database's clock.
pub type Time = chrono::DateTime<chrono::Utc>;

/// The largest TTL that RabbitMQ accepts: ten years.
pub const MAX_WINDOW: Duration = Duration::from_millis(315_360_000_000);

/// The window of a message without a TTL, unless `release.default_window` gives another.
pub const DEFAULT_WINDOW: Duration = Duration::from_mins(30);

/// The interval between evaluations of an order that has no deadline.
pub const DAY: Duration = Duration::from_hours(24);

/// The time from `from` to `to`, or zero if `to` is earlier.
pub fn get_duration_between(from: Time, to: Time) -> Duration {
    (to - from).to_std().unwrap_or_default()
}

/// Formats `time` as in events and reports: UTC, with milliseconds.
pub fn format_rfc3339(time: Time) -> String {
    time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}

#[cfg(test)]
fn at(seconds: i64) -> Time {
    Time::from_timestamp(seconds, 0).unwrap()
}
