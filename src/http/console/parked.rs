//! The list of parked orders and messages, with the replay and drop actions.

use askama::Template;
use axum::body::Bytes;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use serde::Deserialize;

use super::format::{FormatTime, FormatUntrusted};
use super::{FormFields, PageContext, PageResult, render_page};
use crate::Error;
use crate::admin::Operator;
use crate::admin::parked::{self, Action, ParkedEntry, ParkedKind};
use crate::http::{AppState, with_database_timeout};

const MAX_ENTRIES: usize = 100;
const MAX_PREVIEW_BYTES: usize = 600;

/// The result of the previous form submission. It comes from the URL, so it has only counts and no free text.
#[derive(Default, Deserialize)]
pub struct ActionCounts {
    replayed: Option<usize>,
    dropped: Option<usize>,
}

#[derive(Template)]
#[template(path = "parked.html")]
struct ParkedPage {
    context: PageContext,
    entries: Vec<ParkedEntry>,
    has_more: bool,
    counts: ActionCounts,
    refused: Vec<(String, String)>,
}

pub async fn show_page(
    State(app): State<AppState>,
    context: PageContext,
    Query(counts): Query<ActionCounts>,
) -> PageResult {
    render_list(&app, context, counts, Vec::new()).await
}

pub async fn submit_form(State(app): State<AppState>, context: PageContext, form: Bytes) -> PageResult {
    let form = FormFields::parse(form);
    let (action, verb) = match form.get("action") {
        Some("replay") => (Action::Replay, "replayed"),
        Some("drop") => (Action::Drop, "dropped"),
        action => {
            return Err(Error::Input(format!(
                "the action must be replay or drop, but is {:?}",
                action.unwrap_or_default()
            ))
            .into());
        }
    };
    let ids: Vec<_> = form.get_all("id").map(str::to_owned).collect();
    let handled =
        with_database_timeout(parked::apply_action(&*app.get_store()?, &app.config, action, &ids, Operator::Console))
            .await?;
    if handled.refused.is_empty() {
        return Ok(Redirect::to(&format!("{}/parked?{verb}={}", context.base, handled.done)).into_response());
    }
    let count = |expected| Some(handled.done).filter(|count| action == expected && *count > 0);
    render_list(
        &app,
        context,
        ActionCounts { replayed: count(Action::Replay), dropped: count(Action::Drop) },
        handled.refused,
    )
    .await
}

async fn render_list(
    app: &AppState,
    context: PageContext,
    counts: ActionCounts,
    refused: Vec<(String, String)>,
) -> PageResult {
    let mut entries =
        with_database_timeout(parked::list(&*app.get_store()?, MAX_ENTRIES + 1, MAX_PREVIEW_BYTES)).await?;
    let has_more = entries.len() > MAX_ENTRIES;
    entries.truncate(MAX_ENTRIES);
    let status = if refused.is_empty() { StatusCode::OK } else { StatusCode::CONFLICT };
    Ok(render_page(status, &ParkedPage { context, entries, has_more, counts, refused }))
}

/// Formats `body` as one line of text, with `\xNN` for each byte that is not UTF-8.
fn format_body_preview(body: &[u8]) -> String {
    body.utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid().escape_control_chars(), chunk.invalid().escape_ascii()))
        .collect()
}
