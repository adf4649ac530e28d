//! An HTTP client for the console, acting as a browser or as an API client.

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use url::form_urlencoded::Serializer;

use crate::harness::{Worker, http_client};

pub const TOKEN: &str = "0123456789abcdef";
pub const TOKEN_CONFIG: &str = "http.token = '0123456789abcdef'";

#[derive(Clone)]
pub struct ConsoleClient {
    pub address: String,
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl ConsoleClient {
    pub async fn anonymous(worker: &Worker) -> Self {
        Self { address: worker.wait_for_address().await.into(), headers: Vec::new() }
    }

    pub async fn with_bearer_token(worker: &Worker) -> Self {
        Self::anonymous(worker).await.with_header("authorization", &format!("Bearer {TOKEN}"))
    }

    pub async fn log_in(worker: &Worker) -> Self {
        let anonymous = Self::anonymous(worker).await;
        anonymous.with_header("cookie", anonymous.post("/login", &[("token", TOKEN)]).await.get_cookie())
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name, value.into()));
        client
    }

    pub async fn get(&self, path: &str) -> Response {
        self.send(Method::GET, path, |request| request).await
    }

    pub async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Response {
        let form = "application/x-www-form-urlencoded";
        self.send(Method::POST, path, |request| request.header("content-type", form).body(encode_form(fields))).await
    }

    /// Loads the page at `path` and submits its form with the page's CSRF token.
    pub async fn submit_form(&self, path: &str, fields: &[(&str, &str)]) -> Response {
        let page = self.get(path).await;
        self.post(path, &[&[("csrf", page.get_csrf())], fields].concat()).await
    }

    pub async fn post_json(&self, path: &str, body: Value) -> Response {
        self.send(Method::POST, path, |request| request.json(&body)).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        build_request: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Response {
        let request = build_request(http_client().request(method, format!("http://{}{path}", self.address)));
        let request =
            self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value.as_bytes()));
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Response { status, headers, text: response.text().await.unwrap() }
    }
}

impl Response {
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn expect_redirect(&self) -> &str {
        assert_eq!(self.status, 303, "{self:?}");
        self.get_header("location")
    }

    pub fn get_cookie(&self) -> &str {
        self.get_header("set-cookie").split(';').next().unwrap()
    }

    pub fn get_csrf(&self) -> &str {
        self.find_text_between("name=\"csrf\" value=\"", '"')
    }

    /// The text of the element with this id.
    pub fn get_element_text(&self, id: &str) -> &str {
        self.find_text_between(&format!("id=\"{id}\">"), '<')
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub fn assert_contains(&self, status: u16, expected_text: &str) {
        assert!(
            self.status == status && self.text.contains(expected_text),
            "expected {status} and {expected_text:?}: {self:?}"
        );
    }

    fn find_text_between(&self, start: &str, end: char) -> &str {
        let (_, rest) = self.text.split_once(start).unwrap_or_else(|| panic!("expected {start:?}: {self:?}"));
        rest.split(end).next().unwrap()
    }
}

pub fn encode_form(fields: &[(&str, &str)]) -> String {
    Serializer::new(String::new()).extend_pairs(fields).finish()
}
