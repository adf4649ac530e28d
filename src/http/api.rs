//! The JSON API. It accepts only the bearer token and never the session cookie, so it is not open to CSRF.

use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::throttle::WrongToken;
use super::{AppState, Authenticator, get_status_code, with_database_timeout};
use crate::Error;
use crate::admin::parked::{self, Action};
use crate::admin::{Operator, health, order_list, pause, status, timeline};
use crate::config::ConfigDuration;
use crate::domain::pause::DEFAULT_GRACE;

const DEFAULT_LIMIT: u16 = 1000;
/// How many bytes of an unreadable body are listed. The `parked` command prints all stored bytes.
const MAX_LISTED_BODY_BYTES: usize = 3 << 10;

pub fn create_routes(app: &AppState, authenticator: Authenticator) -> Router<AppState> {
    let pipeline_routes = Router::new()
        .route("/status", get(get_status))
        .route("/order", get(get_order))
        .route("/orders", get(list_orders))
        .route("/parked", get(list_parked))
        .route("/parked/replay", post(|app, body| apply_parked_action(app, Action::Replay, body)))
        .route("/parked/drop", post(|app, body| apply_parked_action(app, Action::Drop, body)))
        .route("/pause", post(pause_releases))
        .route("/resume", post(resume_releases));
    app.nest_for_each_pipeline(&pipeline_routes)
        .merge(pipeline_routes)
        .route("/pipelines", get(list_pipelines))
        .fallback(async || ApiError(StatusCode::NOT_FOUND, "the API has no such path".into()))
        .layer(from_fn_with_state(authenticator, require_bearer_token))
}

async fn require_bearer_token(State(authenticator): State<Authenticator>, request: Request, next: Next) -> Response {
    if authenticator.has_bearer_token(request.headers()) {
        return next.run(request).await;
    }
    let failure = ApiError(StatusCode::UNAUTHORIZED, "send http.token as `Authorization: Bearer TOKEN`".into());
    let wrong_token = request.headers().contains_key(header::AUTHORIZATION).then_some(Extension(WrongToken));
    (wrong_token, [(header::WWW_AUTHENTICATE, "Bearer")], failure).into_response()
}

type ApiResult = Result<Response, ApiError>;

struct ApiError(StatusCode, String);

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self(get_status_code(&error), error.to_string())
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

/// Parses `body` as JSON, ignoring the content type. An empty body counts as `{}`.
fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let json = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(json).map_err(|error| Error::Input(format!("invalid request body: {error}")))
}

async fn list_pipelines(State(app): State<AppState>) -> Response {
    Json(health::read_all(&app.pipelines).await).into_response()
}

async fn get_status(State(app): State<AppState>) -> ApiResult {
    Ok(Json(with_database_timeout(status::read(&*app.get_store()?)).await?).into_response())
}

#[derive(Deserialize)]
struct OrderListQuery {
    state: Option<String>,
    limit: Option<u16>,
}

async fn list_orders(State(app): State<AppState>, query: Result<Query<OrderListQuery>, QueryRejection>) -> ApiResult {
    let Query(OrderListQuery { state, limit }) = query?;
    let (state, limit) =
        (state.as_deref().map(order_list::parse_state).transpose()?, limit.unwrap_or(order_list::DEFAULT_LIMIT));
    Ok(Json(with_database_timeout(order_list::read(&app.get_store()?, &app.config, state, limit.into())).await?)
        .into_response())
}

/// The id is a query parameter, because clients and proxies normalize `..` and slashes in a path.
#[derive(Deserialize)]
struct OrderQuery {
    id: String,
}

async fn get_order(State(app): State<AppState>, query: Result<Query<OrderQuery>, QueryRejection>) -> ApiResult {
    let timeline = with_database_timeout(timeline::read(&*app.get_store()?, &app.config, &query?.id)).await?;
    Ok((if timeline.is_known() { StatusCode::OK } else { StatusCode::NOT_FOUND }, Json(timeline)).into_response())
}

#[derive(Deserialize)]
struct ListQuery {
    limit: Option<u16>,
}

async fn list_parked(State(app): State<AppState>, query: Result<Query<ListQuery>, QueryRejection>) -> ApiResult {
    let limit = query?.limit.unwrap_or(DEFAULT_LIMIT).into();
    Ok(Json(with_database_timeout(parked::list(&*app.get_store()?, limit, MAX_LISTED_BODY_BYTES)).await?)
        .into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ParkedActionRequest {
    ids: Vec<String>,
}

async fn apply_parked_action(State(app): State<AppState>, action: Action, body: Bytes) -> ApiResult {
    let ParkedActionRequest { ids } = parse_body(&body)?;
    let handled =
        with_database_timeout(parked::apply_action(&*app.get_store()?, &app.config, action, &ids, Operator::Api))
            .await?;
    Ok((if handled.refused.is_empty() { StatusCode::OK } else { StatusCode::CONFLICT }, Json(handled)).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PauseRequest {
    r#for: Option<ConfigDuration>,
}

async fn pause_releases(State(app): State<AppState>, body: Bytes) -> ApiResult {
    let duration = parse_body::<PauseRequest>(&body)?.r#for.map(|duration| duration.0);
    let until = with_database_timeout(pause::pause(&*app.get_store()?, duration, Operator::Api)).await?;
    Ok(Json(json!({ "paused": true, "resumes_at": until })).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResumeRequest {
    grace: Option<ConfigDuration>,
}

async fn resume_releases(State(app): State<AppState>, body: Bytes) -> ApiResult {
    let grace = parse_body::<ResumeRequest>(&body)?.grace.map_or(DEFAULT_GRACE, |duration| duration.0);
    let until = with_database_timeout(pause::resume(&*app.get_store()?, grace, Operator::Api)).await?;
    Ok(Json(json!({ "paused": false, "grace_until": until })).into_response())
}
