//! `status`.

use super::{Context, Outcome};
use crate::admin::status;
use crate::domain::format_rfc3339;
use crate::storage::outbox::backlog::Backlog;

pub async fn run(context: Context) -> Outcome {
    let status = status::read(&context.open_store().await?).await?;
    let pause = status.paused_since.map(|since| match status.resumes_at {
        None => format!("paused since {}", format_rfc3339(since)),
        Some(until) => format!("paused from {} until {}", format_rfc3339(since), format_rfc3339(until)),
    });
    let failure = status.stopped_reason.as_ref().map(|reason| format!("stopped: {reason}"));
    let shadow = status.shadow_since.map(|since| format!("off: in shadow mode since {}", format_rfc3339(since)));
    let releasing = shadow.into_iter().chain(pause).chain(failure).reduce(|text, next| format!("{text}, and {next}"));
    let oldest = format_seconds(status.oldest_overdue_seconds);
    let lines = [
        ("releasing", releasing.unwrap_or_else(|| "on".into())),
        (
            "waiting",
            format!("{} with a timer. `order list` also shows deadlines that are only in a row", status.waiting),
        ),
        (
            "overdue",
            if status.overdue == 0 { "0".into() } else { format!("{}, the oldest by {oldest}", status.overdue) },
        ),
        ("parked", status.parked.to_string()),
        ("unsent events", status.unsent_events.to_string()),
    ];
    let implausible = (status.implausible_deadlines > 0)
        .then(|| format!("{} deadlines. Check database.time_zone and orders.deadline", status.implausible_deadlines));
    let grace = status
        .grace_until
        .map(|until| format!("until {}, for orders that fell due in an outage or a pause", format_rfc3339(until)));
    let shadowed =
        status.shadow_since.map(|_| format!("{} due, and left to the shop. See `audit --shadow`", status.shadowed));
    let conditions = [
        ("shadowed", shadowed),
        ("event error", status.event_error.clone()),
        ("implausible", implausible),
        ("grace", grace),
    ];
    let destinations =
        status.destinations.iter().map(|(destination, backlog)| (destination.get_name(), describe_backlog(backlog)));
    let lines = lines
        .into_iter()
        .chain(destinations)
        .chain(conditions.into_iter().filter_map(|(name, value)| Some((name, value?))));
    context.output.print_report(&status, lines.map(|(name, value)| format!("{name:14} {value}"))).map(|()| true)
}

fn describe_backlog(backlog: &Backlog) -> String {
    let mut text = format!("{} pending", backlog.pending);
    if backlog.pending > 0 {
        text += &format!(", the oldest for {}", format_seconds(backlog.oldest_pending_seconds));
    }
    if backlog.parked > 0 {
        text += &format!(", {} parked", backlog.parked);
    }
    if let Some(error) = &backlog.last_error {
        text += &format!(". Last error: {error}");
    }
    text
}

fn format_seconds(seconds: f64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds as u64)).to_string()
}
