//! Checks `database.time_zone` by comparing the newest order's creation time with the database's clock.

use chrono::TimeDelta;

use crate::Result;
use crate::admin::findings::{Findings, Level};
use crate::db::SqlType;
use crate::domain::zone::Zone;
use crate::domain::{Time, format_rfc3339, zone};
use crate::mapping::{Mapping, TimestampExpression};
use crate::scheduler::sweep::SCAN_TIMEOUT;
use crate::storage::Store;

/// How far the clock of the shop's servers may run ahead of the database's.
const MAX_CLOCK_SKEW: TimeDelta = TimeDelta::minutes(2);
const SUBJECT: &str = "time zone";

pub async fn check_time_zone(findings: &mut Findings, store: &Store) -> Result<()> {
    let mapping = &*store.mapping;
    let Some(created) = &mapping.created else {
        report_missing_created(findings, mapping);
        return Ok(());
    };
    let row = store
        .db
        .read(async |conn| {
            conn.statement_timeout = SCAN_TIMEOUT;
            let sql = format!(
                "SELECT {}{} FROM {} WHERE {} AND {} ORDER BY {} DESC LIMIT 1",
                conn.dialect.get_now_micros(),
                TimestampExpression::build_columns(Some(created), conn.dialect, "created"),
                mapping.table.sql,
                mapping.get_filter(),
                conn.dialect.is_time_set(&created.sql),
                created.sql,
            );
            let params = conn.params();
            Ok(conn.fetch(sql, params).await?.pop())
        })
        .await?;
    let newest = match row {
        Some(row) => TimestampExpression::read_time(Some(created), &row, 1, None)?.zip(row.get_optional_time(0)?),
        None => None,
    };
    evaluate_newest_order(
        findings,
        newest,
        (created.kind == SqlType::Timestamp && !mapping.is_built_in).then_some(mapping.zone),
    );
    Ok(())
}

/// `newest` is the latest creation time and the database's current time. `zone` is the configured time zone, or `None`
/// if the creation time does not depend on it.
fn evaluate_newest_order(findings: &mut Findings, newest: Option<(Time, Time)>, zone: Option<Zone>) {
    let retry_fix =
        "place an order, and run doctor again. If that order's age is wrong too, correct database.time_zone";
    let Some((created, now)) = newest else {
        return match zone {
            Some(zone) => findings.add(
                Level::Note,
                SUBJECT,
                format!("{zone} was not verified: no order has a creation time"),
                retry_fix,
            ),
            None => findings.add_ok(SUBJECT, "no order has a creation time yet"),
        };
    };
    let (age, read_as) = (now - created, zone.map(|zone| format!("read as {zone}, ")).unwrap_or_default());
    let age_text = humantime::format_duration(std::time::Duration::from_secs(age.num_seconds().unsigned_abs()));
    let newest = format!("{read_as}the newest order was created at {}", format_rfc3339(created));
    if age < -MAX_CLOCK_SKEW {
        let fix = match zone {
            Some(_) => "set database.time_zone to the zone in which the shop writes its times",
            None => "correct the clock or the zone of the service that writes orders",
        };
        findings.add(
            Level::Problem,
            SUBJECT,
            format!("{newest}, {age_text} in the future, so releases would be late"),
            fix,
        );
    } else if zone.is_some() && age > TimeDelta::hours(1) - MAX_CLOCK_SKEW {
        let message =
            format!("{newest}, {age_text} ago. If it is really newer, the zone is wrong and releases would be early");
        findings.add(Level::Note, SUBJECT, message, retry_fix);
    } else {
        findings.add_ok(SUBJECT, format!("{newest}, {age_text} ago"));
    }
}

fn report_missing_created(findings: &mut Findings, mapping: &Mapping) {
    let mut note = |message: String| {
        findings.add(Level::Note, SUBJECT, message, "set orders.created to the column with an order's creation time");
    };
    note(
        "without orders.created, a dead letter cannot be checked against its order's age. An order with no deadline \
         in the database, placed while no worker ran, therefore waits one more window"
            .into(),
    );
    let Some(deadline) = mapping.deadline.as_ref().filter(|deadline| deadline.kind == SqlType::Timestamp) else {
        return;
    };
    note(format!("orders.deadline is read as {}, which cannot be verified without orders.created", mapping.zone));
    if deadline.is_computed && has_daylight_saving(mapping.zone) {
        note(format!(
            "orders.deadline is computed, and {} has daylight saving: \
             for a week after the clocks go forward, releases are an hour late",
            mapping.zone
        ));
    }
}

fn has_daylight_saving(zone: Zone) -> bool {
    let now = Time::from(std::time::SystemTime::now());
    (1..53).any(|weeks| zone::get_offset(zone, now + TimeDelta::weeks(weeks)) != zone::get_offset(zone, now))
}
