//! Checks that `event.url` responds. It sends a HEAD request, and no event.

use crate::Config;
use crate::admin::findings::{Findings, Level};
use crate::outbox::webhook::WebhookSink;

const SUBJECT: &str = "webhook";

pub async fn check_webhook(findings: &mut Findings, config: &Config) {
    let sink = match WebhookSink::new(config, &config.get_release_event_route()) {
        Ok(Some(sink)) => sink,
        Ok(None) => return,
        Err(error) => return findings.add(Level::Problem, SUBJECT, error.to_string(), "correct that setting"),
    };
    match sink.client.send_head_request().await {
        Ok(status) if status.is_redirection() => findings.add(
            Level::Note,
            SUBJECT,
            format!("event.url responds to HEAD with {status}. A redirect is not followed, and fails a delivery"),
            "if POST is redirected too, set event.url to the final address",
        ),
        Ok(status) => findings.add_ok(SUBJECT, format!("event.url is reachable (HEAD: {status}). No event was sent")),
        Err(error) => findings.add(
            Level::Problem,
            SUBJECT,
            format!("event.url does not respond: {error}"),
            "start the server, or correct its address in event.url",
        ),
    }
    if config.event.secret.is_none() {
        findings.add(
            Level::Note,
            SUBJECT,
            "events are not signed, so the endpoint cannot verify their sender",
            "set event.secret to the output of `echo whsec_$(openssl rand -base64 32)`",
        );
    }
}
