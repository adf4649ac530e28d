//! Test harness: runs the `order-release` binary against real servers, with clients that share no code with it.
//!
//! Most tests start from a [`TestContext`], which owns a database and a virtual host.
#![allow(
    dead_code,
    unused_imports,
    unused_macros,
    reason = "each test or benchmark that includes the harness uses a part of it"
)]

mod broker;
mod context;
mod database;
mod endpoint;
mod engine;
mod http;
mod message;
mod orders;
mod program;
mod proxy;
mod raw_amqp;
mod redis;
mod server;
mod session;
#[cfg(target_os = "linux")]
mod shifted_clock;
mod wait;
mod worker;

pub use broker::{Broker, CREATE_KEY, DELAY_QUEUE, EXCHANGE, RELEASE_KEY, RELEASE_QUEUE, WATCH_QUEUE};
pub use context::TestContext;
pub use database::Database;
pub use endpoint::Endpoint;
pub use engine::Engine;
pub(crate) use engine::{on_engines, on_every_engine, on_servers};
pub use http::http_client;
pub use message::Message;
pub use program::{Output, Program};
pub use proxy::{Direction, Proxy, Traffic};
pub use raw_amqp::RawMessage;
pub use redis::Redis;
pub use server::Server;
pub use session::Session;
pub use wait::{TIMEOUT, wait_for_value, wait_until, wait_until_equal, with_timeout};
pub use worker::Worker;

/// Timestamps and durations are in milliseconds. A negative offset is in the past.
pub const SECOND: i64 = 1000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;

/// Returns a random identifier that is valid for a database, a role or a virtual host.
pub fn unique_name() -> String {
    format!("t{:016x}", fastrand::u64(..))
}

/// Returns `url` with `user` as both the user name and the password.
pub fn with_credentials(url: &str, user: &str) -> String {
    let mut url = url::Url::parse(url).unwrap();
    url.set_username(user).unwrap();
    url.set_password(Some(user)).unwrap();
    url.into()
}
