//! The first page of a process with several pipelines: which of them need attention.

use askama::Template;
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;

use super::format::{FormatCount, FormatUntrusted};
use super::login::CsrfToken;
use super::render_page;
use crate::admin::health::{self, PipelineHealth};
use crate::http::{AppState, build_pipeline_path};

#[derive(Template)]
#[template(path = "pipelines.html")]
struct PipelinesPage {
    csrf: String,
    /// Those that need attention are first.
    pipelines: Vec<PipelineHealth>,
    attention_count: usize,
}

pub async fn show_page(State(app): State<AppState>, csrf: Option<Extension<CsrfToken>>) -> Response {
    let mut pipelines = health::read_all(&app.pipelines).await;
    pipelines.sort_by_key(|health| health.problems.is_empty());
    let attention_count = pipelines.partition_point(|health| !health.problems.is_empty());
    let csrf = csrf.map(|Extension(CsrfToken(token))| token).unwrap_or_default();
    render_page(StatusCode::OK, &PipelinesPage { csrf, pipelines, attention_count })
}
