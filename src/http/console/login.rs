//! Console authentication: the login form, the session cookie and the CSRF check.

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::Extension;
use axum::body::{Bytes, to_bytes};
use axum::extract::{RawQuery, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use cookie::{Cookie, CookieBuilder, SameSite};

use super::{ErrorPage, FormFields, PageResult, build_url, render_page};
use crate::Error;
use crate::http::auth::{Authenticator, SESSION_COOKIE, SESSION_LIFETIME, is_same_secret};
use crate::http::throttle::WrongToken;

const MAX_FORM_BYTES: usize = 1 << 20;

/// The value that a page's forms must submit in their `csrf` field.
#[derive(Clone, Default)]
pub struct CsrfToken(pub String);

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage<'a> {
    next: &'a str,
    is_token_wrong: bool,
}

/// Requires the bearer token, or a session cookie and, for a form, its CSRF token. `?token=` starts a session.
pub async fn require_session(State(authenticator): State<Authenticator>, request: Request, next: Next) -> PageResult {
    let (mut parts, mut body) = request.into_parts();
    let is_safe_method = parts.method.is_safe();
    let query = FormFields::parse(parts.uri.query().unwrap_or_default());
    if is_safe_method && let Some(token) = query.get("token") {
        return Ok(start_session(&authenticator, &parts.headers, token, parts.uri.path()));
    }
    if !authenticator.has_bearer_token(&parts.headers) {
        let sessions: Vec<_> =
            parse_session_cookies(&parts.headers).map(|cookie| authenticator.verify_session_cookie(cookie)).collect();
        let Some(session) = sessions.iter().flatten().find(|session| !session.is_expired(SystemTime::now())) else {
            let login_url = match parts.uri.path_and_query().map(|target| target.as_str()) {
                Some(target) if is_safe_method && target != "/" => build_url("/login", "next", target),
                _ => "/login".into(),
            };
            let is_wrong = parts.headers.contains_key(header::AUTHORIZATION) || sessions.iter().any(Option::is_none);
            return Ok((is_wrong.then_some(Extension(WrongToken)), Redirect::to(&login_url)).into_response());
        };
        if !is_safe_method {
            let form = to_bytes(body, MAX_FORM_BYTES).await;
            let form = form.map_err(|error| Error::Input(format!("cannot read the form: {error}")))?;
            if !FormFields::parse(&form).get("csrf").is_some_and(|token| is_same_secret(token, &session.csrf_token)) {
                let detail = "The form is from another site or an earlier login. Load its page again.".into();
                return Err(ErrorPage { status: StatusCode::FORBIDDEN, detail });
            }
            body = form.into();
        }
        parts.extensions.insert(CsrfToken(session.csrf_token.clone()));
    }
    Ok(next.run(Request::from_parts(parts, body)).await)
}

pub async fn show_page(RawQuery(query): RawQuery) -> Response {
    let query = FormFields::parse(query.unwrap_or_default());
    render_page(StatusCode::OK, &LoginPage { next: query.get("next").unwrap_or("/"), is_token_wrong: false })
}

pub async fn log_in(State(authenticator): State<Authenticator>, headers: HeaderMap, form: Bytes) -> Response {
    let form = FormFields::parse(form);
    start_session(&authenticator, &headers, form.get("token").unwrap_or_default(), form.get("next").unwrap_or("/"))
}

pub async fn log_out(headers: HeaderMap) -> Response {
    redirect_with_cookie("/login", Cookie::from(SESSION_COOKIE), Duration::ZERO, &headers)
}

/// Sets a session cookie and redirects to `next`, or shows the login form again if `token` is wrong.
fn start_session(authenticator: &Authenticator, headers: &HeaderMap, token: &str, next: &str) -> Response {
    if !authenticator.is_valid_token(token) {
        let page = render_page(StatusCode::UNAUTHORIZED, &LoginPage { next, is_token_wrong: true });
        return (Extension(WrongToken), page).into_response();
    }
    let next = if is_local_path(next) { next } else { "/" };
    redirect_with_cookie(next, authenticator.create_session_cookie(SystemTime::now()), SESSION_LIFETIME, headers)
}

/// Prevents an open redirect. Browsers resolve `//host` and `/\host` to another site, and ignore tabs in a URL.
fn is_local_path(target: &str) -> bool {
    target.starts_with('/')
        && !target[1..].starts_with(['/', '\\'])
        && target.bytes().all(|byte| byte.is_ascii_graphic())
}

/// With `SameSite=Lax` a link in an alert opens a page, but a cross-site POST has no cookie.
fn redirect_with_cookie(target: &str, cookie: Cookie<'_>, max_age: Duration, headers: &HeaderMap) -> Response {
    let is_https = headers.get("x-forwarded-proto").is_some_and(|proto| proto.as_bytes().starts_with(b"https"));
    let cookie = CookieBuilder::from(cookie)
        .path("/")
        .max_age(max_age.try_into().expect("the session lifetime is in range"))
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(is_https);
    ([(header::SET_COOKIE, cookie.to_string())], Redirect::to(target)).into_response()
}

/// Decodes lossily, because another application on the same host may have set a cookie that is not UTF-8.
fn parse_session_cookies(headers: &HeaderMap) -> impl Iterator<Item = Cookie<'static>> {
    let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let cookies = lines.flat_map(Cookie::split_parse).flatten();
    cookies.filter(|cookie| cookie.name() == SESSION_COOKIE).map(Cookie::into_owned)
}
