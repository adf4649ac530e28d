//! Checks the payment windows that a computed `orders.deadline` gives, because valid SQL can still give a window of
//! zero.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Result;
use crate::admin::findings::{Findings, Level};
use crate::db::{Conn, Engine};
use crate::mapping::{Mapping, TimestampExpression};
use crate::scheduler::sweep::SCAN_TIMEOUT;
use crate::storage::Store;

const SUBJECT: &str = "deadline";
const SAMPLE_SIZE: usize = 200;
/// How many distinct windows and warnings are printed.
const MAX_LISTED: usize = 5;

#[derive(Default)]
struct Sample {
    window_seconds: BTreeSet<i64>,
    warnings: BTreeSet<String>,
}

pub async fn check_windows(findings: &mut Findings, store: &Store) -> Result<()> {
    let mapping = &*store.mapping;
    if !mapping.deadline.as_ref().is_some_and(|deadline| deadline.is_computed) {
        return Ok(());
    }
    let sample = store
        .db
        .read(async |conn| {
            conn.statement_timeout = SCAN_TIMEOUT;
            let mut sample = Sample::default();
            for condition in [&mapping.unpaid, mapping.get_filter()] {
                if sample.window_seconds.is_empty() {
                    sample = read_sample(conn, mapping, condition).await?;
                }
            }
            Ok(sample)
        })
        .await?;
    report_sample(findings, &sample);
    Ok(())
}

/// Evaluates the deadline of the newest orders that meet `condition`.
async fn read_sample(conn: &mut Conn<'_>, mapping: &Mapping, condition: &str) -> Result<Sample> {
    let (created, deadline) = (mapping.created.as_ref(), mapping.deadline.as_ref());
    let newest_first =
        created.map(|created| format!("AND {} ORDER BY {} DESC", conn.dialect.is_time_set(&created.sql), created.sql));
    let sql = format!(
        "SELECT 1{}{} FROM {} WHERE {condition} {} LIMIT {SAMPLE_SIZE}",
        TimestampExpression::build_columns(created, conn.dialect, "created"),
        TimestampExpression::build_columns(deadline, conn.dialect, "deadline"),
        mapping.table.sql,
        newest_first.unwrap_or_default(),
    );
    let mut sample = Sample::default();
    for row in conn.fetch(sql, conn.params()).await? {
        let start = TimestampExpression::read_time(created, &row, 1, None)?;
        let end = TimestampExpression::read_time(deadline, &row, 3, Some(start))?;
        sample.window_seconds.extend(start.zip(end).map(|(start, end)| (end - start).as_seconds_f64().ceil() as i64));
    }
    if conn.dialect.get_engine() == Engine::MySql {
        for row in conn.fetch_unprepared("SHOW WARNINGS").await? {
            sample.warnings.insert(row.text(2)?.into());
        }
    }
    Ok(sample)
}

fn report_sample(findings: &mut Findings, Sample { window_seconds, warnings }: &Sample) {
    let format_window = |seconds: &i64| {
        let sign = if *seconds < 0 { "-" } else { "" };
        format!("{sign}{}", humantime::format_duration(Duration::from_secs(seconds.unsigned_abs())))
    };
    let windows: Vec<_> = window_seconds.iter().take(MAX_LISTED).map(format_window).collect();
    let mut message = match window_seconds.len() {
        0 => "orders.deadline is computed, and no order has both orders.created and orders.deadline".into(),
        1..=MAX_LISTED => format!("orders.deadline gives the newest orders windows of {}", windows.join(", ")),
        _ => format!("orders.deadline gives the newest orders windows of {} and longer", windows.join(", ")),
    };
    for warning in warnings.iter().take(MAX_LISTED) {
        message += &format!(". The server warns: {warning}");
    }
    let fix = "correct orders.deadline, or the setting that it reads, so that it lies after orders.created";
    match window_seconds.first() {
        Some(..=0) => findings.add(Level::Problem, SUBJECT, message, fix),
        _ if !warnings.is_empty() => findings.add(Level::Note, SUBJECT, message, fix),
        _ => findings.add_ok(SUBJECT, message),
    }
}
