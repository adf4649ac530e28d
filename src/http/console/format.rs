//! Formats numbers, times and untrusted text for the templates.

use std::time::Duration;

use crate::domain::Time;

pub trait FormatCount {
    /// Formats with thousands separators, such as "1,234,567".
    fn format_grouped(&self) -> String;
}

impl FormatCount for i64 {
    fn format_grouped(&self) -> String {
        let digits = self.to_string();
        let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
        groups.join(",")
    }
}

pub trait FormatTime {
    fn format_exact(&self) -> String;
    /// Formats to the second, with the date only if it differs from that of `now`.
    fn format_short(&self, now: &Time) -> String;
    /// Formats relative to `now`, such as "3 min ago" or "in 2 h".
    fn format_relative(&self, now: &Time) -> String;
}

impl FormatTime for Time {
    fn format_exact(&self) -> String {
        self.format("%F %T%.3f UTC").to_string()
    }

    fn format_short(&self, now: &Time) -> String {
        self.format(if self.date_naive() == now.date_naive() { "%T UTC" } else { "%F %T UTC" }).to_string()
    }

    fn format_relative(&self, now: &Time) -> String {
        let seconds = (*self - *now).num_seconds();
        let (amount, unit) = to_largest_unit(Duration::from_secs(seconds.unsigned_abs()));
        match seconds {
            0 => "just now".into(),
            ..0 => format!("{amount:.0} {unit} ago"),
            1.. => format!("in {amount:.0} {unit}"),
        }
    }
}

pub trait FormatUntrusted {
    /// Escapes the control characters that could hide or reorder text.
    fn escape_control_chars(&self) -> String;
    fn to_order_url(&self) -> String;
}

impl FormatUntrusted for str {
    fn escape_control_chars(&self) -> String {
        crate::text::escape_control_chars(self)
    }

    fn to_order_url(&self) -> String {
        super::build_url("/order", "id", self)
    }
}

/// Formats `duration` in its largest unit, with one decimal below 10.
pub fn format_duration(duration: Duration) -> String {
    let (amount, unit) = to_largest_unit(duration);
    let rounded = if amount < 10.0 { (amount * 10.0).round() / 10.0 } else { amount.round() };
    format!("{rounded} {unit}")
}

fn to_largest_unit(duration: Duration) -> (f64, &'static str) {
    let millis = duration.as_millis() as f64;
    let units = [(86_400_000.0, "d"), (3_600_000.0, "h"), (60_000.0, "min"), (1000.0, "s")];
    units.into_iter().find(|(size, _)| millis >= *size).map_or((millis, "ms"), |(size, unit)| (millis / size, unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_grouped_and_durations_use_the_largest_unit() {
        assert_eq!([0, 999, 1000, 1_234_567].map(|n| n.format_grouped()), ["0", "999", "1,000", "1,234,567"]);
        let durations =
            [0, 12, 1500, 45_000, 1_800_000, 86_400_000].map(|ms| format_duration(Duration::from_millis(ms)));
        assert_eq!(durations, ["0 ms", "12 ms", "1.5 s", "45 s", "30 min", "1 d"]);
    }
}
