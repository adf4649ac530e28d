//! The order search page, and the timeline of one order.

use askama::Template;
use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};

use super::format::{FormatTime, FormatUntrusted};
use super::log_view::LogLine;
use super::{FormFields, PageContext, PageResult, render_page};
use crate::Config;
use crate::admin::overview;
use crate::admin::timeline::{self, Timeline};
use crate::domain::timer::State as TimerState;
use crate::http::{AppState, with_database_timeout};
use crate::storage::log::Kind;

const RECENT_ENTRY_COUNT: usize = 30;

#[derive(Template)]
#[template(path = "orders.html")]
struct SearchPage {
    context: PageContext,
    latest: Vec<LogLine>,
}

#[derive(Template)]
#[template(path = "order.html")]
struct OrderPage {
    context: PageContext,
    order_state: &'static str,
    lines: Vec<LogLine>,
    order: Timeline,
}

pub async fn show_page(State(app): State<AppState>, context: PageContext, RawQuery(query): RawQuery) -> PageResult {
    let (store, query) = (&*app.get_store()?, FormFields::parse(query.unwrap_or_default()));
    let Some(id) = query.get("id").filter(|id| !id.is_empty()) else {
        let latest = LogLine::from_entries(
            &with_database_timeout(overview::list_order_entries(store, RECENT_ENTRY_COUNT)).await?,
        );
        return Ok(render_page(StatusCode::OK, &SearchPage { context, latest }));
    };
    let order = with_database_timeout(timeline::read(store, &app.config, id)).await;
    // A pasted id often has surrounding spaces. They can be part of an id, so trim only if it is unknown.
    if id != id.trim() && !order.as_ref().is_ok_and(Timeline::is_known) {
        return Ok(Redirect::to(&context.build_link(&id.trim().to_order_url())).into_response());
    }
    let order = order?;
    let status = if order.is_known() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    Ok(render_page(
        status,
        &OrderPage {
            order_state: get_order_state(&order, &app.config, &context),
            lines: build_timeline(&order),
            context,
            order,
        },
    ))
}

/// Returns the order's state as one word, which is also a CSS class.
fn get_order_state(order: &Timeline, config: &Config, context: &PageContext) -> &'static str {
    let is_released = order.log.iter().any(|entry| entry.kind == Kind::Released);
    let is_open = order.unpaid || !order.found;
    match order.timer.as_ref().map(|timer| timer.schedule.state) {
        Some(TimerState::Parked | TimerState::Orphaned) if is_open => "parked",
        Some(TimerState::Dropped) if is_open => "dropped",
        Some(TimerState::Shadowed) if order.unpaid => "shadowed",
        _ if !order.found && !is_released => "missing",
        _ if order.due_at.is_some_and(|due| due < context.now) => "overdue",
        _ if order.unpaid => "waiting",
        _ if order.paid == Some(true) && (config.detects_late_payments() || !is_released) => "paid",
        _ if is_released => "released",
        _ => "settled",
    }
}

/// Merges the log entries with the creation time, the due time and the timer's next run, in time order.
fn build_timeline(order: &Timeline) -> Vec<LogLine> {
    let next_run_at =
        order.timer.as_ref().map(|timer| timer.schedule.next_run_at).filter(|time| Some(*time) != order.due_at);
    let mut lines = Vec::from_iter(order.created_at.map(|at| LogLine::new(at, "created", "The order was placed")));
    lines.extend(LogLine::from_entries(&order.log));
    lines.extend(order.reminders.iter().map(|reminder| LogLine::new(reminder.at, "reminder", reminder.to_string())));
    lines.extend(order.due_at.map(|at| LogLine::new(at, "due", "Its deadline, with any grace period")));
    lines.extend(next_run_at.map(|at| LogLine::new(at, "next evaluation", "A worker evaluates it again")));
    lines.extend(order.pending_deliveries.iter().map(|delivery| {
        LogLine::new(delivery.released_at, if delivery.parked { "parked" } else { "pending" }, delivery.to_string())
    }));
    lines.sort_by_key(|line| line.at);
    lines
}
