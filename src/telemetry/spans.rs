//! Exports a span for each traced release. It is the child of the order's message and the parent of its event.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;

use crate::config::LogConfig;
use crate::domain::event::ReleaseTrace;
use crate::domain::trace;
use crate::{Error, Result};

#[derive(Default)]
pub struct Spans(Option<SdkTracerProvider>);

impl Spans {
    pub fn new(config: &LogConfig) -> Result<Self> {
        let Some(endpoint) = &config.otlp_endpoint else { return Ok(Self(None)) };
        let endpoint = format!("{}/v1/traces", endpoint.trim_end_matches('/').trim_end_matches("/v1/traces"));
        let exporter = SpanExporter::builder().with_http().with_endpoint(endpoint).build();
        let exporter = exporter.map_err(|error| Error::Config(format!("log.otlp_endpoint: {error}")))?;
        let resource = Resource::builder().with_service_name("order-release").build();
        Ok(Self(Some(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())))
    }

    /// Records the span and returns the trace context for the event. Without an exporter it returns the message's
    /// context, so that the trace has no missing parent.
    pub fn record_release(&self, traced: &ReleaseTrace) -> String {
        let Some(provider) = &self.0 else { return traced.context.clone() };
        let propagator = TraceContextPropagator::new();
        let mut headers: HashMap<String, String> =
            trace::to_headers(&traced.context).map(|(name, value)| (name.into(), value.into())).collect();
        let tracer = provider.tracer("order-release");
        let span = tracer
            .span_builder("release order")
            .with_kind(SpanKind::Consumer)
            .with_start_time(traced.released_at)
            .with_attributes([KeyValue::new("order.id", traced.order_id.clone())])
            .start_with_context(&tracer, &propagator.extract(&headers));
        propagator.inject_context(&Context::new().with_span(span), &mut headers);
        let state = headers.get(trace::STATE_HEADER).map(String::as_str).filter(|state| !state.is_empty());
        trace::pack_context(&headers[trace::PARENT_HEADER], state).unwrap_or_else(|| traced.context.clone())
    }

    pub async fn flush(self) {
        if let Some(provider) = self.0
            && let Ok(Err(error)) = tokio::task::spawn_blocking(move || provider.shutdown()).await
        {
            tracing::warn!(%error, "some spans were not exported");
        }
    }
}
