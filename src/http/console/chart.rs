//! The geometry of a bar chart. Heights are percentages, and CSS scales the SVG.

use std::time::Duration;

use super::format::{self, FormatCount};
use crate::domain::Time;

/// Keeps the bar of any nonzero value visible.
const MIN_BAR_HEIGHT: f64 = 1.5;

#[derive(Clone, Copy)]
pub enum Unit {
    Orders,
    Milliseconds,
}

/// The values of one time bucket.
pub struct DataPoint {
    pub value: i64,
    /// Drawn as a lighter bar behind `value`. Zero draws none.
    pub peak: i64,
    pub description: String,
}

pub struct Chart {
    pub bars: Vec<Bar>,
    /// The labels of the y axis, from top to bottom.
    pub scale: [String; 3],
    /// The labels of the x axis: start, middle and end.
    pub times: [String; 3],
}

pub struct Bar {
    pub height: f64,
    pub peak: f64,
    pub tooltip: String,
}

impl Chart {
    pub fn new(unit: Unit, start: Time, step: Duration, points: impl Iterator<Item = DataPoint>) -> Self {
        let points: Vec<_> = points.collect();
        let axis_max = unit.compute_axis_max(points.iter().map(|point| point.value.max(point.peak)).max().unwrap_or(0));
        let height =
            |value: i64| if value == 0 { 0.0 } else { (value as f64 * 100.0 / axis_max as f64).max(MIN_BAR_HEIGHT) };
        let time = |index: usize| (start + step * index as u32).format("%H:%M").to_string();
        let bar = |(index, point): (usize, &DataPoint)| Bar {
            height: height(point.value),
            peak: height(point.peak),
            tooltip: format!("{}: {}", time(index), point.description),
        };
        Self {
            bars: points.iter().enumerate().map(bar).collect(),
            scale: [axis_max, axis_max / 2, 0].map(|value| unit.format_label(value)),
            times: [0, points.len() / 2, points.len()].map(time),
        }
    }
}

impl Unit {
    /// Returns the smallest round number that is at least `max_value` and whose half is also round.
    fn compute_axis_max(self, max_value: i64) -> i64 {
        let sizes: &[i64] = match self {
            Self::Orders => &[],
            Self::Milliseconds => &[86_400_000, 3_600_000, 60_000],
        };
        let size = sizes.iter().copied().find(|size| max_value > *size).unwrap_or(1);
        let round = (0..10).flat_map(|power| [2, 4, 6, 10].map(|digit| digit * 10i64.pow(power) * size));
        round.into_iter().find(|axis_max| *axis_max >= max_value).unwrap_or(max_value)
    }

    fn format_label(self, value: i64) -> String {
        match self {
            Self::Milliseconds if value > 0 => format::format_duration(Duration::from_millis(value as u64)),
            _ => value.format_grouped(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axis_ends_at_the_next_round_number() {
        assert_eq!(
            [0, 2, 3, 61, 1000, 1001].map(|max_value| Unit::Orders.compute_axis_max(max_value)),
            [2, 2, 4, 100, 1000, 2000]
        );
        let axis_max = |max_value| Unit::Milliseconds.format_label(Unit::Milliseconds.compute_axis_max(max_value));
        assert_eq!([130, 45_000, 200_000].map(axis_max), ["200 ms", "1 min", "4 min"]);
    }
}
