//! The crate's public Rust API.

mod library;
mod producer;
