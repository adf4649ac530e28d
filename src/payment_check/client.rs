//! The HTTP client for `payment_check.url`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::config::PaymentCheckConfig;
use crate::domain::{MAX_WINDOW, Time};
use crate::webhook_client::{WebhookClient, format_error};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "decision", rename_all = "lowercase")]
pub enum PaymentDecision {
    Release,
    Wait { seconds: f64 },
    Paid,
}

#[derive(Clone)]
pub struct PaymentCheck {
    client: WebhookClient,
}

impl PaymentCheck {
    pub fn new(config: &PaymentCheckConfig) -> Result<Option<Self>> {
        let Some(url) = &config.url else { return Ok(None) };
        Ok(Some(Self { client: WebhookClient::new("payment_check", url, config.secret.as_ref(), config.timeout.0)? }))
    }

    /// Posts `body`, and returns the shop's decision or a description of the failure.
    pub async fn request_decision(&self, body: String, now: Time) -> Result<PaymentDecision, String> {
        let id = format!("msg_{}", uuid::Uuid::new_v4().simple());
        let request = self.client.build_request(&id, now, "application/json", &body);
        let mut response = request.send().await.map_err(format_error)?;
        if response.status() != 200 {
            return Err(format!("the response status is {}, expected 200", response.status()));
        }
        let mut response_body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(format_error)? {
            response_body.extend(chunk);
            if response_body.len() > MAX_RESPONSE_BYTES {
                return Err("the response body is over 64 KiB".into());
            }
        }
        match serde_json::from_slice(response_body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&response_body)) {
            Ok(PaymentDecision::Wait { seconds }) if !(0.0..=MAX_WINDOW.as_secs_f64()).contains(&seconds) => {
                Err(format!("the response requests a wait of {seconds} seconds, expected 0 to ten years"))
            }
            Ok(decision) => Ok(decision),
            Err(_) => Err(r#"the response body is not a decision such as {"decision": "release"}"#.into()),
        }
    }
}

impl PaymentDecision {
    /// Returns at least one second for `Wait`, so that a wait of zero cannot cause a busy loop.
    pub fn get_wait_duration(self) -> Option<Duration> {
        if let Self::Wait { seconds } = self { Some(Duration::from_secs_f64(seconds.max(1.0))) } else { None }
    }
}
