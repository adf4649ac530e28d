//! A client for the worker's endpoints and RabbitMQ's management API.

use std::sync::LazyLock;

use reqwest::{Client, redirect};

use super::TIMEOUT;

/// Follows no redirect and uses no proxy.
pub fn http_client() -> Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .tls_certs_only([])
            // A pooled connection would be closed with the runtime of the test that opened it.
            .pool_max_idle_per_host(0)
            .timeout(TIMEOUT)
            .build()
            .unwrap()
    });
    CLIENT.clone()
}
