//! Verifies `http.token`, and signs session cookies with a key derived from it.
//!
//! Sessions are not stored, so every worker with the same token accepts them. They expire by the worker's clock, so
//! that login works while the database is down.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::http::{HeaderMap, header};
use cookie::{Cookie, CookieJar, Key};
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use crate::{Error, Result};

pub const SESSION_COOKIE: &str = "order_release_session";
pub const SESSION_LIFETIME: Duration = Duration::from_hours(12);
const MIN_TOKEN_CHARS: usize = 16;

#[derive(Clone)]
pub struct Authenticator {
    token: SecretString,
    signing_key: Key,
}

/// The signed content of a session cookie.
pub struct Session {
    /// In Unix seconds. The server enforces it, because a client can ignore `Max-Age`.
    expires_at: u64,
    /// A random value that every form of this session must submit.
    pub csrf_token: String,
}

impl Authenticator {
    pub fn new(token: &SecretString) -> Result<Self> {
        let token = token.expose_secret().trim();
        if token.chars().count() < MIN_TOKEN_CHARS {
            return Err(Error::Config(format!(
                "http.token: must have at least {MIN_TOKEN_CHARS} characters. \
                 Use the output of `openssl rand -hex 32`, or remove the key to turn the console off"
            )));
        }
        // `Key` needs 64 bytes, and a token may be shorter.
        let signing_key = Key::from(&Sha512::new_with_prefix(SESSION_COOKIE).chain_update(token).finalize());
        Ok(Self { token: token.into(), signing_key })
    }

    pub fn is_valid_token(&self, candidate: &str) -> bool {
        is_same_secret(candidate.trim(), self.token.expose_secret())
    }

    pub fn has_bearer_token(&self, headers: &HeaderMap) -> bool {
        let value = headers.get(header::AUTHORIZATION).and_then(|value| str::from_utf8(value.as_bytes()).ok());
        let credentials = value.and_then(|value| value.split_once(' '));
        credentials.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && self.is_valid_token(token))
    }

    /// Creates the signed cookie of a session that starts at `now`.
    pub fn create_session_cookie(&self, now: SystemTime) -> Cookie<'static> {
        let value = format!("{}.{}", to_unix_seconds(now + SESSION_LIFETIME), uuid::Uuid::new_v4().simple());
        let mut jar = CookieJar::new();
        jar.signed_mut(&self.signing_key).add((SESSION_COOKIE, value));
        jar.get(SESSION_COOKIE).expect("the cookie was just added").clone()
    }

    /// Returns `None` if `cookie` was not signed with this token. The session may have expired.
    pub fn verify_session_cookie(&self, cookie: Cookie<'static>) -> Option<Session> {
        let cookie = CookieJar::new().signed(&self.signing_key).verify(cookie)?;
        let (expires_at, csrf_token) = cookie.value().split_once('.')?;
        Some(Session { expires_at: expires_at.parse().ok()?, csrf_token: csrf_token.into() })
    }
}

impl Session {
    pub fn is_expired(&self, now: SystemTime) -> bool {
        to_unix_seconds(now) >= self.expires_at
    }
}

/// Compares digests in constant time, so that timing reveals neither a secret's content nor its length.
pub fn is_same_secret(a: &str, b: &str) -> bool {
    Sha256::digest(a).as_slice().ct_eq(Sha256::digest(b).as_slice()).into()
}

fn to_unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn session_expires_on_time_and_its_expiry_cannot_be_changed() {
        let authenticator = Authenticator::new(&"0123456789abcdef".into()).unwrap();
        let (cookie, expires_at) = (authenticator.create_session_cookie(UNIX_EPOCH), UNIX_EPOCH + SESSION_LIFETIME);

        let session = authenticator.verify_session_cookie(cookie.clone()).unwrap();
        assert!(!session.is_expired(expires_at - Duration::from_secs(1)));
        assert!(session.is_expired(expires_at));

        let extended = Cookie::new(SESSION_COOKIE, cookie.value().replace("43200.", "93200."));
        assert!(authenticator.verify_session_cookie(extended).is_none());
    }
}
