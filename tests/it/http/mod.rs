//! The HTTP server: the console, its API and its limits.

pub mod console;
mod http_limits;
