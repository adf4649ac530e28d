//! The pause and resume form, and the log of operator actions.

use askama::Template;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};

use super::format::{FormatTime, FormatUntrusted};
use super::log_view::LogLine;
use super::{FormFields, PageContext, PageResult, render_page};
use crate::Error;
use crate::admin::{Operator, overview, pause};
use crate::config::ConfigDuration;
use crate::domain::pause::DEFAULT_GRACE;
use crate::http::{AppState, with_database_timeout};

const MAX_ACTIONS: usize = 100;

#[derive(Template)]
#[template(path = "pause.html")]
struct PausePage {
    context: PageContext,
    grace: humantime::FormattedDuration,
    actions: Vec<LogLine>,
}

pub async fn show_page(State(app): State<AppState>, context: PageContext) -> PageResult {
    let actions = LogLine::from_entries(
        &with_database_timeout(overview::list_operator_entries(&*app.get_store()?, MAX_ACTIONS)).await?,
    );
    Ok(render_page(StatusCode::OK, &PausePage { context, grace: humantime::format_duration(DEFAULT_GRACE), actions }))
}

pub async fn submit_form(State(app): State<AppState>, form: Bytes) -> PageResult {
    let (store, form) = (&*app.get_store()?, FormFields::parse(form));
    let parse_duration = |name| {
        let text = form.get(name).filter(|text| !text.trim().is_empty());
        text.map(|text| text.parse().map(|ConfigDuration(duration)| duration).map_err(Error::Input)).transpose()
    };
    match form.get("action") {
        Some("pause") => with_database_timeout(pause::pause(store, parse_duration("for")?, Operator::Console)).await?,
        Some("resume") => {
            with_database_timeout(pause::resume(
                store,
                parse_duration("grace")?.unwrap_or(DEFAULT_GRACE),
                Operator::Console,
            ))
            .await?
        }
        action => {
            return Err(Error::Input(format!(
                "the action must be pause or resume, but is {:?}",
                action.unwrap_or_default()
            ))
            .into());
        }
    };
    Ok(Redirect::to(&format!("{}/pause", app.get_base_path())).into_response())
}
