//! Health and metrics.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::join_all;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::AppState;
use crate::admin::status;
use crate::domain::destination::Destination;
use crate::error::with_timeout;
use crate::pipeline::{PipelineHandle, WorkerStatus};
use crate::storage::outbox::backlog::Backlog;
use crate::storage::state;
use crate::telemetry::metrics::encode_registries;
use crate::text::escape_control_chars;

pub fn create_routes(app: &AppState) -> Router<AppState> {
    app.nest_for_each_pipeline(&Router::new().route("/readyz", get(get_pipeline_readiness)))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(get_readiness))
        .route("/metrics", get(get_metrics))
}

/// The process is ready if all of its pipelines are.
async fn get_readiness(State(app): State<AppState>) -> (StatusCode, String) {
    let causes = join_all(app.pipelines.iter().map(async |pipeline| {
        let prefix = if app.has_several_pipelines() { format!("{}: ", pipeline.label) } else { String::new() };
        list_unready_causes(&pipeline.status).await.into_iter().map(move |cause| format!("{prefix}{cause}"))
    }));
    format_readiness(causes.await.into_iter().flatten())
}

async fn get_pipeline_readiness(State(app): State<AppState>) -> (StatusCode, String) {
    format_readiness(list_unready_causes(&app.status).await)
}

async fn list_unready_causes(status: &WorkerStatus) -> Vec<String> {
    let is_database_up = match status.get_store() {
        Some(store) => {
            let clock = async { state::read_clock(&mut store.db.connect().await?).await };
            with_timeout(Duration::from_secs(2), "database", clock).await.is_ok()
        }
        None => false,
    };
    status.list_unready_causes(is_database_up)
}

/// The body of a 503 response lists one cause on each line.
fn format_readiness(causes: impl IntoIterator<Item = String>) -> (StatusCode, String) {
    let body: String = causes.into_iter().map(|cause| escape_control_chars(&cause) + "\n").collect();
    if body.is_empty() { (StatusCode::OK, "ready\n".into()) } else { (StatusCode::SERVICE_UNAVAILABLE, body) }
}

async fn get_metrics(State(app): State<AppState>) -> impl IntoResponse {
    let text = encode_registries(&join_all(app.pipelines.iter().map(read_metrics)).await);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

/// While the database is unreachable its gauges are omitted, so that stale values are never reported.
async fn read_metrics(pipeline: &PipelineHandle) -> Registry {
    let status = match pipeline.status.get_store() {
        Some(store) => with_timeout(Duration::from_secs(5), "database", status::read_counts(&store)).await.ok(),
        None => None,
    };
    let mut registry = pipeline.status.metrics.create_registry(pipeline.is_labeled.then(|| pipeline.label.clone()));
    let mut register_gauge = |name, help, value: f64| registry.register(name, help, ConstGauge::new(value));
    register_gauge("database_up", "1 while the database answers", status.is_some().into());
    register_gauge(
        "subscribed",
        "1 while this worker consumes messages, or needs no broker",
        pipeline.status.is_subscribed().into(),
    );
    let is_stopped = !pipeline.status.list_stopped_reasons().is_empty();
    register_gauge(
        "releasing_stopped",
        "1 while a failure stops this worker's releases. /readyz names it",
        is_stopped.into(),
    );
    if let Some(status) = status {
        register_gauge("waiting", "Orders that have a timer and are not parked", status.waiting as f64);
        register_gauge("overdue", "Orders that are due and not yet released", status.overdue as f64);
        register_gauge(
            "oldest_overdue_seconds",
            "How long the oldest overdue order has been due",
            status.oldest_overdue_seconds,
        );
        register_gauge("parked", "Orders and messages that need an operator", status.parked as f64);
        register_gauge("unsent_events", "Events that the broker has not confirmed", status.unsent_events as f64);
        register_gauge(
            "events_failing",
            "1 while the broker does not accept unsent events",
            status.event_error.is_some().into(),
        );
        register_gauge(
            "implausible_deadlines",
            "Orders whose row deadline is ignored as implausible",
            status.implausible_deadlines as f64,
        );
        register_gauge(
            "shadow",
            "1 while the workers only record what they would release",
            status.shadow_since.is_some().into(),
        );
        register_gauge(
            "shadowed",
            "Orders that shadow mode would have released, and that are still unpaid",
            status.shadowed as f64,
        );
        register_gauge("paused", "1 while releasing is paused", status.paused.into());
        register_backlogs(&mut registry, &status.destinations);
    }
    registry
}

fn register_backlogs(registry: &mut Registry, backlogs: &BTreeMap<Destination, Backlog>) {
    let mut register_family = |name, help, get_value: fn(&Backlog) -> f64| {
        let family = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (destination, backlog) in backlogs {
            family.get_or_create(&[("destination", destination.get_name())]).set(get_value(backlog));
        }
        registry.register(name, help, family);
    };
    register_family("outbox_pending", "Entries that wait for delivery", |backlog| backlog.pending as f64);
    register_family("outbox_oldest_pending_seconds", "The age of the oldest pending entry", |backlog| {
        backlog.oldest_pending_seconds
    });
    register_family("outbox_parked", "Entries that need an operator", |backlog| backlog.parked as f64);
    register_family("outbox_failing", "1 while a pending entry has failed", |backlog| {
        backlog.last_error.is_some().into()
    });
}
