//! The comparison of shadow mode's decisions with what the shop did, as in `audit --shadow`.

use askama::Template;
use axum::extract::State;
use axum::http::StatusCode;

use super::format::{FormatCount, FormatTime, FormatUntrusted};
use super::{PageContext, PageResult, render_page};
use crate::admin::shadow::{self, Comparison, Scope};
use crate::domain::DAY;
use crate::domain::shadow::{DEFAULT_TOLERANCE, Outcome};
use crate::http::{AppState, with_database_timeout};

const SCOPE: Scope = Scope { period: Some(DAY), max_log_entries: 50_000, tolerance: DEFAULT_TOLERANCE };
/// The number of orders that are listed for each outcome.
const MAX_LISTED_ORDERS: usize = 50;

#[derive(Template)]
#[template(path = "shadow.html")]
struct ShadowPage {
    context: PageContext,
    comparison: Comparison,
}

pub async fn show_page(State(app): State<AppState>, context: PageContext) -> PageResult {
    let comparison = with_database_timeout(shadow::compare_decisions(&*app.get_store()?, SCOPE)).await?;
    Ok(render_page(StatusCode::OK, &ShadowPage { context, comparison }))
}

impl ShadowPage {
    fn count_orders(&self, outcome: Outcome) -> i64 {
        self.comparison.counts[&outcome] as i64
    }

    fn list_outcomes(&self) -> Vec<Outcome> {
        Outcome::ALL.into_iter().filter(|outcome| self.count_orders(*outcome) > 0).collect()
    }

    fn get_heading(&self, outcome: &Outcome) -> &'static str {
        shadow::describe_outcome(*outcome).0
    }

    fn get_fix(&self, outcome: &Outcome) -> Option<&'static str> {
        shadow::describe_outcome(*outcome).1
    }

    fn list_shown_orders(&self, outcome: &Outcome) -> Vec<&shadow::ComparedOrder> {
        self.comparison.list_orders(*outcome).take(MAX_LISTED_ORDERS).collect()
    }

    fn count_hidden_orders(&self, outcome: &Outcome) -> usize {
        self.comparison.counts[outcome].saturating_sub(MAX_LISTED_ORDERS)
    }
}
