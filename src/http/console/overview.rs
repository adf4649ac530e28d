//! The overview page: current counts, three charts and the latest log entries.

use std::time::Duration;

use askama::Template;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::Deserialize;

use super::chart::{Chart, DataPoint, Unit};
use super::format::{FormatCount, FormatTime, FormatUntrusted, format_duration};
use super::log_view::LogLine;
use super::{PageContext, PageResult, render_page};
use crate::admin::overview::{self, Overview, Range};
use crate::admin::status::Status;
use crate::http::{AppState, with_database_timeout};
use crate::storage::outbox::backlog::Backlog;
use crate::storage::tallies::ReleaseStats;

const LOG_LINE_COUNT: usize = 6;

#[derive(Deserialize)]
pub struct RangeQuery {
    #[serde(default)]
    range: Range,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    context: PageContext,
    range: Range,
    status: Status,
    is_subscribed: bool,
    total: ReleaseStats,
    due: i64,
    releases: Chart,
    lateness: Chart,
    deadlines: Chart,
    latest: Vec<LogLine>,
    actions: Vec<LogLine>,
}

impl OverviewPage {
    fn format_period(&self) -> &str {
        if self.range == Range::Hour { "hour" } else { "24 hours" }
    }

    fn format_step(&self) -> String {
        format_duration(self.range.get_steps().0)
    }

    fn format_oldest_overdue(&self) -> String {
        format_duration(Duration::from_secs_f64(self.status.oldest_overdue_seconds))
    }

    fn count_pending_entries(&self) -> i64 {
        self.status.destinations.values().map(|backlog| backlog.pending).sum()
    }

    fn describe_backlog(&self, backlog: &Backlog) -> String {
        let age = format_duration(Duration::from_secs_f64(backlog.oldest_pending_seconds));
        match backlog.pending {
            0 => "none".into(),
            entry_count => format!("{}, the oldest for {age}", entry_count.format_grouped()),
        }
    }

    fn format_mean_lateness(&self) -> String {
        format_duration(self.total.get_mean_lateness())
    }

    fn format_max_lateness(&self) -> String {
        format_duration(self.total.lateness_max)
    }
}

pub async fn show_page(
    State(app): State<AppState>,
    context: PageContext,
    Query(RangeQuery { range }): Query<RangeQuery>,
) -> PageResult {
    let store = &*app.get_store()?;
    let Overview { status, start, past, upcoming } = with_database_timeout(overview::read(store, range)).await?;
    let (step, mut total) = (range.get_steps().0, ReleaseStats::default());
    past.iter().for_each(|stats| total.merge(*stats));
    let make_count_point =
        |value: i64, label| DataPoint { value, peak: 0, description: format!("{} {label}", value.format_grouped()) };
    let view = OverviewPage {
        releases: Chart::new(
            Unit::Orders,
            start,
            step,
            past.iter().map(|stats| make_count_point(stats.released, "released")),
        ),
        lateness: Chart::new(Unit::Milliseconds, start, step, past.iter().map(to_lateness_point)),
        deadlines: Chart::new(
            Unit::Orders,
            status.now,
            step,
            upcoming.iter().map(|count| make_count_point(*count, "due")),
        ),
        latest: LogLine::from_entries(
            &with_database_timeout(overview::list_order_entries(store, LOG_LINE_COUNT)).await?,
        ),
        actions: LogLine::from_entries(
            &with_database_timeout(overview::list_operator_entries(store, LOG_LINE_COUNT)).await?,
        ),
        is_subscribed: app.status.is_subscribed(),
        due: upcoming.iter().sum(),
        context,
        range,
        status,
        total,
    };
    Ok(render_page(StatusCode::OK, &view))
}

fn to_lateness_point(stats: &ReleaseStats) -> DataPoint {
    let (mean, max) = (stats.get_mean_lateness(), stats.lateness_max);
    let description = match stats.released {
        0 => "none released".into(),
        _ => format!("{} on average, {} at worst", format_duration(mean), format_duration(max)),
    };
    DataPoint { value: mean.as_millis() as i64, peak: max.as_millis() as i64, description }
}
