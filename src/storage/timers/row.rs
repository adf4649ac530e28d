//! Converts between a timer and its row. Times and durations are stored as microseconds.

use std::time::Duration;

use crate::Result;
use crate::db::{Cells, Row};
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::deadline::{DeadlineFacts, DeadlineSource, Expiry, MessageDeadline};
use crate::domain::timer::{Schedule, State, Timer};
use crate::storage::parse_stored_name;

/// The columns after `order_id`, in the order of `to_cells` and `read_timer`.
#[rustfmt::skip]
pub const COLUMNS: [&str; 22] = [
    "state", "lane", "next_look_at", "since", "tries", "reason",
    "answer", "answered_at", "trace", "version",
    "due_at", "earliest_due_at", "due_source", "longest_window", "announcement_count", "announced_at",
    "expired_at", "expired_ttl", "missing_at", "found_at", "not_before", "published_after",
];

/// The ids, then `COLUMNS`, with each version incremented.
pub fn to_cells(timers: &[(&OrderId, &Timer)]) -> Vec<Cells> {
    let iter_timers = || timers.iter().map(|(_, timer)| timer);
    let (schedules, facts) =
        (|| iter_timers().map(|timer| &timer.schedule), || iter_timers().map(|timer| &timer.facts));
    let deadlines = || facts().map(|facts| facts.deadline);
    let to_micros = |duration: Duration| duration.as_micros() as i64;
    vec![
        Cells::keys(timers.iter().map(|(id, _)| id.as_str())),
        Cells::Keys(schedules().map(|schedule| <&str>::from(schedule.state).to_owned()).collect()),
        Cells::int(schedules().map(|schedule| schedule.state.get_lane() as i64)),
        Cells::time(schedules().map(|schedule| schedule.next_run_at)),
        Cells::time(schedules().map(|schedule| schedule.since)),
        Cells::int(schedules().map(|schedule| i64::from(schedule.attempt_count))),
        Cells::text(schedules().map(|schedule| schedule.reason.clone())),
        Cells::text(iter_timers().map(|timer| timer.answer.map(|(answer, _)| <&str>::from(answer).to_owned()))),
        Cells::time(iter_timers().map(|timer| timer.answer.map(|(_, requested_at)| requested_at))),
        Cells::text(iter_timers().map(|timer| timer.trace.clone())),
        Cells::int(iter_timers().map(|timer| timer.version + 1)),
        Cells::time(deadlines().map(|deadline| Some(deadline?.latest))),
        Cells::time(deadlines().map(|deadline| Some(deadline?.earliest))),
        Cells::int(deadlines().map(|deadline| Some(deadline?.source as i64))),
        Cells::int(deadlines().map(|deadline| deadline?.window.map(to_micros))),
        Cells::int(facts().map(|facts| i64::from(facts.announcement_count))),
        Cells::time(facts().map(|facts| facts.announced_at)),
        Cells::time(facts().map(|facts| Some(facts.expiry?.received_at))),
        Cells::int(facts().map(|facts| Some(to_micros(facts.expiry?.window)))),
        Cells::time(facts().map(|facts| facts.missing_at)),
        Cells::time(facts().map(|facts| facts.found_at)),
        Cells::time(facts().map(|facts| facts.not_before)),
        Cells::time(facts().map(|facts| facts.published_after)),
    ]
}

/// Reads `COLUMNS` from a row that has one other column first.
pub fn read_timer(row: &Row) -> Result<Timer> {
    let read_text = |column| Ok::<_, crate::Error>(row.get_optional_text(column)?.map(str::to_owned));
    let schedule = Schedule {
        state: parse_stored_name("state", row.text(1)?)?,
        next_run_at: row.time(3)?,
        since: row.get_optional_time(4)?,
        attempt_count: row.int(5)? as u32,
        reason: read_text(6)?,
    };
    Ok(Timer {
        facts: read_facts(row, &schedule)?,
        schedule,
        answer: row
            .get_optional_text(7)?
            .map(|name| parse_stored_name("answer", name))
            .transpose()?
            .zip(row.get_optional_time(8)?),
        trace: read_text(9)?,
        version: row.int(10)?,
    })
}

/// Format 1 has only `due_at` and `longest_window`, which count as one announcement, and records a missing order
/// only in the state.
fn read_facts(row: &Row, schedule: &Schedule) -> Result<DeadlineFacts> {
    let read_duration = |column| {
        Ok::<_, crate::Error>(row.get_optional_int(column)?.map(|micros| Duration::from_micros(micros as u64)))
    };
    let (due, earliest, window) = (row.get_optional_time(11)?, row.get_optional_time(12)?, read_duration(14)?);
    let source = row.get_optional_int(13)?.and_then(DeadlineSource::from_repr);
    let format_1_due = due.filter(|_| source.is_none());
    let to_deadline = |due: Time| {
        let earliest = earliest.unwrap_or(due);
        // A format-1 worker lowers `due_at`, which must not take it below the known interval.
        MessageDeadline {
            source: source.unwrap_or(DeadlineSource::Announcement),
            earliest,
            latest: due.max(earliest),
            window,
        }
    };
    let is_missing = matches!(schedule.state, State::Missing | State::Orphaned);
    Ok(DeadlineFacts {
        deadline: due.map(to_deadline),
        announcement_count: (row.int(15)? as u32).max(format_1_due.is_some().into()),
        announced_at: row.get_optional_time(16)?.max(format_1_due.map(|due| due - window.unwrap_or_default())),
        expiry: row
            .get_optional_time(17)?
            .zip(read_duration(18)?)
            .map(|(received_at, window)| Expiry { window, received_at }),
        missing_at: row.get_optional_time(19)?.or(schedule.since.filter(|_| is_missing)),
        found_at: row.get_optional_time(20)?,
        not_before: row.get_optional_time(21)?,
        published_after: row.get_optional_time(22)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::timer::PaymentCheckResult;

    /// The row of `make_timer` as SQL literals. No two columns have the same value.
    #[rustfmt::skip]
    const STORED_ROW: [(&str, &str); 23] = [
        ("order_id", "'A1'"), ("state", "'stray'"), ("lane", "4"), ("next_look_at", "10"), ("since", "11"),
        ("tries", "12"), ("reason", "'no row'"), ("answer", "'paid'"), ("answered_at", "13"), ("trace", "'00-ab'"),
        ("version", "14"), ("due_at", "16"), ("earliest_due_at", "15"), ("due_source", "1"), ("longest_window", "17"),
        ("announcement_count", "18"), ("announced_at", "19"), ("expired_at", "20"), ("expired_ttl", "21"),
        ("missing_at", "22"), ("found_at", "23"), ("not_before", "24"), ("published_after", "25"),
    ];

    fn make_timer(version: i64) -> Timer {
        let at = |micros| Time::from_timestamp_micros(micros).unwrap();
        let (source, window) = (DeadlineSource::DeadLetter, Some(Duration::from_micros(17)));
        let facts = DeadlineFacts {
            deadline: Some(MessageDeadline { source, earliest: at(15), latest: at(16), window }),
            announcement_count: 18,
            announced_at: Some(at(19)),
            expiry: Some(Expiry { received_at: at(20), window: Duration::from_micros(21) }),
            missing_at: Some(at(22)),
            found_at: Some(at(23)),
            not_before: Some(at(24)),
            published_after: Some(at(25)),
        };
        let schedule =
            Schedule { attempt_count: 12, ..Schedule::new(State::Orphaned, at(10), Some(at(11)), Some("no row")) };
        Timer {
            facts,
            schedule,
            answer: Some((PaymentCheckResult::Paid, at(13))),
            trace: Some("00-ab".into()),
            version,
        }
    }

    #[test]
    fn each_field_is_written_to_its_column() {
        let cells = to_cells(&[(&OrderId::from_stored("A1"), &make_timer(13))]);
        let to_literal = |cells: &Cells| match cells {
            Cells::Keys(keys) => format!("'{}'", keys[0]),
            Cells::Text(texts) => format!("'{}'", texts[0].as_ref().unwrap()),
            Cells::Int(numbers) => numbers[0].unwrap().to_string(),
        };
        assert_eq!(COLUMNS, STORED_ROW.map(|(column, _)| column)[1..]);
        assert_eq!(Vec::from_iter(cells.iter().map(to_literal)), STORED_ROW.map(|(_, literal)| literal));
    }

    #[cfg(feature = "sqlite")]
    #[tokio::test]
    async fn each_field_is_read_from_its_column() {
        use sqlx::Connection;
        let mut connection = sqlx::SqliteConnection::connect("sqlite::memory:").await.unwrap();
        let sql = format!("SELECT {}", STORED_ROW.map(|(_, literal)| literal).join(", "));
        let row = sqlx::query(sqlx::AssertSqlSafe(sql)).fetch_one(&mut connection).await.unwrap();
        assert_eq!(read_timer(&Row::Sqlite(row)).unwrap(), make_timer(14));
    }
}
