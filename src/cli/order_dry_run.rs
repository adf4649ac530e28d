//! `order cancel --dry-run`.

use serde_json::Value;

use super::order::describe_item;
use super::output::format_count;
use super::{Context, Outcome};
use crate::admin::dry_run::{self, DryRunOutcome, DryRunReport, EventPreview, RedisPreview, RowChange, Step, Values};
use crate::storage::{OpenMode, Store};

/// A longer value is abbreviated, except in JSON.
const MAX_VALUE_CHARS: usize = 200;

pub async fn run(context: &Context, id: &str) -> Outcome {
    let store = Store::open(&context.config, OpenMode::AllowUninstalled).await?;
    let report = dry_run::preview_cancellation(&store, &context.config, id).await?;
    context.output.print_report(&report, format_report(id, &report))?;
    Ok(report.outcome == DryRunOutcome::Cancelled)
}

fn format_report(id: &str, report: &DryRunReport) -> Vec<String> {
    let mut lines = vec![match (&report.reason, report.outcome) {
        (Some(reason), DryRunOutcome::Failed) => format!("The release of order {id} would fail: {reason}"),
        (Some(reason), _) => format!("Order {id} would not be released: {reason}."),
        (None, _) => format!("Order {id} would be released."),
    }];
    let mut add_section = |heading: &str, body: Vec<String>| {
        lines.extend(
            [String::new(), heading.into()].into_iter().chain(body.into_iter().map(|line| format!("  {line}"))),
        );
    };
    for step in &report.steps {
        let shortfall = step.name.strip_prefix("restore.").and_then(|name| report.shortfall[name].as_array());
        let shortfall = shortfall.into_iter().flatten().map(|item| format!("NOT restored: {}", describe_item(item)));
        add_section(&step.name, format_step(step).into_iter().chain(shortfall).collect());
    }
    for previews in report.redis.chunk_by(|a, b| a.action == b.action) {
        add_section(
            &format!("redis.actions.{}", previews[0].action),
            previews.iter().map(format_redis_preview).collect(),
        );
    }
    if let Some(EventPreview { destinations, routing_key, body }) = &report.event {
        let destinations: Vec<_> = destinations.iter().map(|destination| destination.get_name()).collect();
        add_section(&format!("event {routing_key}, to {}", destinations.join(" and ")), vec![body.to_string()]);
    }
    lines.push(String::new());
    lines.extend(report.notes.iter().cloned());
    lines.push("This was a dry run: no row or key was changed.".into());
    lines
}

fn format_step(step: &Step) -> Vec<String> {
    let mut lines: Vec<_> = step.statement.iter().flat_map(|sql| sql.lines()).map(str::to_owned).collect();
    if !step.parameters.is_empty() {
        lines.push(format!("with {}", format_values(&step.parameters)));
    }
    lines.extend(step.row_count.map(|row_count| format!("matches {}", format_count(row_count, "row"))));
    lines.extend(step.changes.iter().flat_map(format_change));
    lines.extend(step.note.clone());
    lines
}

fn format_change(RowChange { table, key, before, after }: &RowChange) -> Vec<String> {
    let (verb, columns): (_, Vec<_>) = match (before, after) {
        (Some(before), Some(after)) => {
            let format_column =
                |(name, value)| format!("{name}: {} -> {}", format_value(value), format_value(&after[name]));
            ("update", before.iter().map(format_column).collect())
        }
        (None, _) => ("insert", after.iter().map(format_values).collect()),
        (_, None) => ("delete", before.iter().map(format_values).collect()),
    };
    let key = if key.is_empty() { String::new() } else { format!(" ({})", format_values(key)) };
    [format!("{verb} {table}{key}")].into_iter().chain(columns.into_iter().map(|line| format!("  {line}"))).collect()
}

fn format_redis_preview(RedisPreview { command, key, arguments, before, after, error, .. }: &RedisPreview) -> String {
    let effect = match (error, before) {
        (Some(error), _) => error.clone(),
        (_, Value::Null) => "NOT restored (the counter is missing)".into(),
        (_, Value::Bool(exists)) => if *exists { "present -> absent" } else { "already absent" }.into(),
        _ => format!("{} -> {}", format_value(before), format_value(after)),
    };
    format!("{}: {effect}", format!("{command} {key} {}", arguments.join(" ")).trim_end())
}

fn format_values(values: &Values) -> String {
    values.iter().map(|(name, value)| format!("{name} = {}", format_value(value))).collect::<Vec<_>>().join(", ")
}

/// Text is quoted unless it is a number, so that it differs from NULL.
fn format_value(value: &Value) -> String {
    let Some(text) = value.as_str() else { return "NULL".into() };
    match text.char_indices().nth(MAX_VALUE_CHARS) {
        Some((end, _)) => format!("'{}…'", &text[..end]),
        None if text.parse::<f64>().is_ok_and(f64::is_finite) => text.into(),
        None => format!("'{text}'"),
    }
}
