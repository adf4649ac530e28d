//! The web console: server-rendered pages without JavaScript, one module for each page.

mod chart;
mod format;
mod log_view;
mod login;
mod order;
mod overview;
mod parked;
mod pause;
mod pipelines;
mod scheduled;
mod shadow;

use std::sync::Arc;

use askama::Template;
use axum::Router;
use axum::extract::{DefaultBodyLimit, FromRequestParts};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};

use super::{AppState, Authenticator, build_pipeline_path, get_status_code, with_database_timeout};
use crate::domain::Time;
use crate::domain::pause::Pause;
use crate::pipeline::PipelineHandle;
use crate::{Error, admin};
use login::CsrfToken;

/// The only body that is read before authentication.
const MAX_LOGIN_BYTES: usize = 16 << 10;

pub fn create_routes(app: &AppState, authenticator: Authenticator) -> Router<AppState> {
    let serve_asset = |content_type, text: &'static str| get(([(header::CONTENT_TYPE, content_type)], text));
    let pipeline_routes = Router::new()
        .route("/order", get(order::show_page))
        .route("/scheduled", get(scheduled::show_page))
        .route("/parked", get(parked::show_page).post(parked::submit_form))
        .route("/pause", get(pause::show_page).post(pause::submit_form))
        .route("/shadow", get(shadow::show_page));
    app.nest_for_each_pipeline(&pipeline_routes.clone().route("/", get(overview::show_page)))
        .merge(pipeline_routes)
        .route("/", if app.has_several_pipelines() { get(pipelines::show_page) } else { get(overview::show_page) })
        .route("/logout", post(login::log_out))
        .route_layer(from_fn_with_state(authenticator.clone(), login::require_session))
        .route(
            "/login",
            get(login::show_page)
                .post(login::log_in)
                .with_state(authenticator)
                .layer(DefaultBodyLimit::max(MAX_LOGIN_BYTES)),
        )
        .route("/console.css", serve_asset("text/css; charset=utf-8", include_str!("../assets/console.css")))
        .route("/icon.svg", serve_asset("image/svg+xml", include_str!("../assets/icon.svg")))
}

type PageResult = Result<Response, ErrorPage>;

fn render_page(status: StatusCode, page: &impl Template) -> Response {
    (status, Html(page.render().expect("writing to a string succeeds"))).into_response()
}

/// The values that `layout.html` needs on every page.
struct PageContext {
    /// The prefix of links to this pipeline's pages. Empty if the process has one pipeline.
    base: String,
    /// The page's path below `base`.
    path: String,
    label: String,
    pipelines: Arc<[PipelineHandle]>,
    restores_stock: bool,
    csrf: String,
    now: Time,
    /// Set only while releasing is paused.
    pause: Option<Pause>,
    shadow_since: Option<Time>,
}

impl PageContext {
    /// Builds the link to this pipeline's page at `path`.
    fn build_link(&self, path: &str) -> String {
        if path == "/" && !self.base.is_empty() { self.base.clone() } else { format!("{}{path}", self.base) }
    }

    /// Builds the link to the same page of the pipeline with `label`.
    fn build_switch_link(&self, label: &str) -> String {
        build_pipeline_path(label) + self.path.trim_end_matches('/')
    }
}

impl FromRequestParts<AppState> for PageContext {
    type Rejection = ErrorPage;

    async fn from_request_parts(parts: &mut Parts, app: &AppState) -> Result<Self, ErrorPage> {
        let clock = with_database_timeout(admin::overview::read_clock(&*app.get_store()?)).await?;
        Ok(Self {
            base: app.get_base_path(),
            path: parts.uri.path().into(),
            label: app.label.clone(),
            pipelines: app.pipelines.clone(),
            restores_stock: app.config.restores_stock(),
            csrf: parts.extensions.remove::<CsrfToken>().unwrap_or_default().0,
            now: clock.now,
            pause: clock.pause.filter(|_| clock.is_paused()),
            shadow_since: clock.shadow_since,
        })
    }
}

/// The fields of a form or a query string. A name may occur more than once.
struct FormFields(Vec<(String, String)>);

impl FormFields {
    fn parse(encoded: impl AsRef<[u8]>) -> Self {
        Self(url::form_urlencoded::parse(encoded.as_ref()).into_owned().collect())
    }

    fn get_all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(field, _)| field == name).map(|(_, value)| value.as_str())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.get_all(name).next()
    }
}

/// Builds a URL with one query parameter.
fn build_url(path: &str, name: &str, value: &str) -> String {
    format!("{path}?{name}={}", url::form_urlencoded::byte_serialize(value.as_bytes()).collect::<String>())
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage {
    status: StatusCode,
    detail: String,
}

impl ErrorPage {
    fn is_outage(&self) -> bool {
        self.status == StatusCode::SERVICE_UNAVAILABLE
    }
}

impl From<Error> for ErrorPage {
    fn from(error: Error) -> Self {
        Self { status: get_status_code(&error), detail: error.to_string() }
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        render_page(self.status, &self)
    }
}
