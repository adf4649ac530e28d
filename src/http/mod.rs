//! The worker's HTTP server: health probes, metrics, the JSON API and the console.

mod api;
mod auth;
mod console;
mod probes;
mod server;
mod throttle;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use tokio::net::TcpListener;

use crate::error::with_timeout;
use crate::pipeline::{PipelineHandle, WorkerStatus};
use crate::storage::Store;
use crate::{Config, Error, Result};
use auth::Authenticator;

/// How long a request waits for the database.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(8);
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// The state of the handlers of one pipeline.
#[derive(Clone)]
struct AppState {
    label: String,
    config: Arc<Config>,
    status: Arc<WorkerStatus>,
    /// All pipelines of the process, this one included.
    pipelines: Arc<[PipelineHandle]>,
}

impl AppState {
    fn new(pipelines: &Arc<[PipelineHandle]>, index: usize) -> Self {
        let PipelineHandle { label, config, status, .. } = pipelines[index].clone();
        Self { label, config, status, pipelines: pipelines.clone() }
    }

    fn has_several_pipelines(&self) -> bool {
        self.pipelines.len() > 1
    }

    /// The prefix of links to this pipeline's pages.
    fn get_base_path(&self) -> String {
        if self.has_several_pipelines() { build_pipeline_path(&self.label) } else { String::new() }
    }

    /// Returns `routes` below the path of each pipeline, with that pipeline's state.
    fn nest_for_each_pipeline(&self, routes: &Router<Self>) -> Router<Self> {
        let states = (0..self.pipelines.len()).map(|index| Self::new(&self.pipelines, index));
        states.fold(Router::new(), |router, app| {
            router.nest(&build_pipeline_path(&app.label), routes.clone().with_state(app))
        })
    }

    /// Fails until the worker has connected to the database for the first time.
    fn get_store(&self) -> Result<Arc<Store>> {
        let store = self.status.get_store();
        store.ok_or_else(|| Error::Unavailable("this worker has not reached the database since it started".into()))
    }
}

fn build_pipeline_path(label: &str) -> String {
    format!("/pipelines/{label}")
}

/// Starts serving in the background, and returns the bound address. A path that names no pipeline is for the first.
pub async fn serve(pipelines: &[PipelineHandle]) -> Result<std::net::SocketAddr> {
    let app = AppState::new(&pipelines.into(), 0);
    let authenticator = app.config.http.token.as_ref().map(Authenticator::new).transpose()?;
    let protected_routes = authenticator.map(|authenticator| create_protected_routes(&app, authenticator));
    let listen = app.config.http.listen;
    let explain_bind_error = |error| {
        Error::Config(format!("http.listen: {listen}: {error}. Each worker on a machine needs a port of its own"))
    };
    let listener = TcpListener::bind(listen).await.map_err(explain_bind_error)?;
    let address = listener.local_addr().map_err(explain_bind_error)?;
    let router = probes::create_routes(&app).merge(protected_routes.unwrap_or_default()).with_state(app);
    tokio::spawn(server::accept_connections(listener, router));
    tracing::info!(%address, "listening");
    Ok(address)
}

/// Returns the routes that exist only if `http.token` is set.
fn create_protected_routes(app: &AppState, authenticator: Authenticator) -> Router<AppState> {
    console::create_routes(app, authenticator.clone())
        .nest("/api", api::create_routes(app, authenticator))
        .layer(from_fn_with_state(Arc::default(), throttle::throttle_failures))
        .layer(map_response(add_security_headers))
}

/// Forbids scripts, framing, caching, MIME sniffing and the `Referer` header.
async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Fails after [`DATABASE_TIMEOUT`], so that a request is answered even if the database is unresponsive.
async fn with_database_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    with_timeout(DATABASE_TIMEOUT, "database", work).await
}

fn get_status_code(error: &Error) -> StatusCode {
    match error {
        Error::Input(_) => StatusCode::BAD_REQUEST,
        _ if error.may_pass() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
