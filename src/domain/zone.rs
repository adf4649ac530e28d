//! Converts between instants and the local times of columns without a time zone. A local time that daylight saving
//! makes ambiguous resolves to the later instant.

use std::fmt;

use chrono::{FixedOffset, NaiveDateTime, TimeDelta};
use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone, TimeZoneDatabase};

use super::Time;

/// The window that is assumed where an order's creation time is unknown.
const MAX_ASSUMED_WINDOW: TimeDelta = TimeDelta::days(7);

/// An IANA time zone, with the rules that it had when the configuration was loaded.
#[derive(Debug, Clone, Copy)]
pub struct Zone(&'static TimeZone);

impl Zone {
    /// Reads the rules from the system's zoneinfo, or from the bundled copy if the system lacks `name`.
    pub fn load(name: &str) -> Option<Self> {
        let rules = jiff::tz::db().get(name).or_else(|_| TimeZoneDatabase::bundled().get(name)).ok()?;
        // Leaking one handle per loaded configuration makes `Zone` `Copy`.
        rules.iana_name().is_some().then(|| Self(Box::leak(Box::new(rules))))
    }

    pub fn get_name(self) -> &'static str {
        self.0.iana_name().unwrap_or("UTC")
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_name())
    }
}

pub fn get_utc() -> Zone {
    static UTC: TimeZone = TimeZone::UTC;
    Zone(&UTC)
}

pub fn get_offset(zone: Zone, time: Time) -> FixedOffset {
    to_fixed_offset(zone.0.to_offset(to_timestamp(time)))
}

pub fn to_local_time(zone: Zone, time: Time) -> NaiveDateTime {
    time.naive_utc() + get_offset(zone, time)
}

/// Returns the instant of `local_time` in `zone`.
pub fn to_instant(zone: Zone, local_time: NaiveDateTime) -> Time {
    let civil = Offset::UTC.to_datetime(to_timestamp(local_time.and_utc()));
    let offset = match zone.0.to_ambiguous_timestamp(civil).offset() {
        AmbiguousOffset::Unambiguous { offset } => offset,
        // The smaller offset gives the later instant.
        AmbiguousOffset::Gap { before, after } | AmbiguousOffset::Fold { before, after } => before.min(after),
    };
    (local_time - to_fixed_offset(offset)).and_utc()
}

/// Clamps `time` to jiff's range, which ends before the common deadline 9999-12-31. It is only used to find an offset.
fn to_timestamp(time: Time) -> Timestamp {
    let limit = if time < Time::UNIX_EPOCH { Timestamp::MIN } else { Timestamp::MAX };
    Timestamp::from_second(time.timestamp()).unwrap_or(limit)
}

fn to_fixed_offset(offset: Offset) -> FixedOffset {
    FixedOffset::east_opt(offset.seconds()).expect("an IANA offset is less than a day")
}

/// Resolves a deadline that SQL computed by adding a window to a local time. If daylight saving began within the
/// window, `local_time` is an hour early, so the offset at `created` applies.
pub fn resolve_computed_deadline(zone: Zone, local_time: NaiveDateTime, created: Option<Time>) -> Time {
    let instant = to_instant(zone, local_time);
    let start = created.unwrap_or(instant - MAX_ASSUMED_WINDOW);
    instant.max((local_time - get_offset(zone, start)).and_utc())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_new_york() -> Zone {
        Zone::load("America/New_York").unwrap()
    }

    fn parse_utc(text: &str) -> Time {
        text.parse::<NaiveDateTime>().unwrap().and_utc()
    }

    #[test]
    fn an_ambiguous_local_time_is_the_later_instant() {
        for (local_time, expected) in [
            ("2027-01-02T10:00:00", "2027-01-02T15:00:00"),
            ("2026-11-01T01:30:00", "2026-11-01T06:30:00"),
            ("2027-03-14T02:20:00", "2027-03-14T07:20:00"),
        ] {
            assert_eq!(to_instant(load_new_york(), local_time.parse().unwrap()), parse_utc(expected));
        }
    }

    #[test]
    fn a_two_hour_window_across_a_skipped_hour_lasts_two_hours() {
        let created = to_instant(load_new_york(), "2027-03-14T01:50:00".parse().unwrap());
        for known_creation in [Some(created), None] {
            let deadline =
                resolve_computed_deadline(load_new_york(), "2027-03-14T03:50:00".parse().unwrap(), known_creation);
            assert_eq!(deadline - created, TimeDelta::hours(2));
        }
    }
}
