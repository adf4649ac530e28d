//! Builds requests to an endpoint of the shop's, signed according to Standard Webhooks.

use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, RequestBuilder, StatusCode, Url, redirect};
use secrecy::{ExposeSecret, SecretString};

use crate::domain::Time;
use crate::{Error, Result};

type SigningKey = Hmac<sha2::Sha256>;

/// It follows no redirect, and none of its errors contains the URL or the secret.
#[derive(Clone)]
pub struct WebhookClient {
    client: Client,
    url: Url,
    signing_key: Option<SigningKey>,
}

impl WebhookClient {
    /// `section` is the configuration section of `url` and `secret`.
    pub fn new(section: &str, url: &SecretString, secret: Option<&SecretString>, timeout: Duration) -> Result<Self> {
        let url = url.expose_secret().parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"));
        let url =
            url.ok_or_else(|| Error::Config(format!("{section}.url: expected an http:// or https:// address")))?;
        let signing_key = secret.map(|secret| parse_signing_key(section, secret.expose_secret())).transpose()?;
        let client = Client::builder().timeout(timeout).redirect(redirect::Policy::none());
        let client = client.user_agent(concat!("order-release/", env!("CARGO_PKG_VERSION"))).build();
        let client = client.map_err(|error| Error::Config(format!("{section}.url: {}", format_error(error))))?;
        Ok(Self { client, url, signing_key })
    }

    /// Tests the connection, including TLS, with a request that must change nothing.
    pub async fn send_head_request(&self) -> Result<StatusCode, String> {
        Ok(self.client.head(self.url.clone()).send().await.map_err(format_error)?.status())
    }

    /// Builds a POST request. `id` and `now` become `webhook-id` and `webhook-timestamp`.
    pub fn build_request(&self, id: &str, now: Time, content_type: &str, body: &str) -> RequestBuilder {
        let timestamp = now.timestamp();
        let request = (self.client.post(self.url.clone()).body(body.to_owned()))
            .header("content-type", content_type)
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        let Some(signing_key) = &self.signing_key else { return request };
        let digest = signing_key.clone().chain_update(format!("{id}.{timestamp}.{body}")).finalize().into_bytes();
        request.header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(digest)))
    }
}

/// Omits the URL, which may contain a secret.
pub fn format_error(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}

fn parse_signing_key(section: &str, secret: &str) -> Result<SigningKey> {
    let bytes = BASE64_STANDARD.decode(secret.trim_start_matches("whsec_")).ok().filter(|bytes| !bytes.is_empty());
    bytes.and_then(|bytes| Hmac::new_from_slice(&bytes).ok()).ok_or_else(|| {
        Error::Config(format!(
            "{section}.secret: expected \"whsec_\" and then base64, such as `openssl rand -base64 32` gives"
        ))
    })
}
