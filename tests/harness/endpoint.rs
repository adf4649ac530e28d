//! A mock HTTP server. The test receives each request and chooses its response.

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::with_timeout;

pub struct Endpoint {
    pub url: String,
    requests: mpsc::UnboundedReceiver<Request>,
}

pub struct Request {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    responder: oneshot::Sender<(StatusCode, &'static str)>,
}

impl Endpoint {
    pub async fn start() -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let handler = move |uri: Uri, headers, body| async move {
            let (responder, response) = oneshot::channel();
            let _ = sender.send(Request { path: uri.path().into(), headers, body, responder });
            response.await.unwrap_or((StatusCode::SERVICE_UNAVAILABLE, ""))
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move { axum::serve(listener, axum::Router::new().fallback(handler)).await });
        Self { url, requests }
    }

    pub async fn wait_for_request(&mut self) -> Request {
        with_timeout("a request", self.requests.recv()).await.unwrap()
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn respond(self, status: u16, body: &'static str) {
        let _ = self.responder.send((StatusCode::from_u16(status).unwrap(), body));
    }
}
