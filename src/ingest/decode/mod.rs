//! Extracts order ids from message bodies, without I/O. Add a new body format in [`body::extract_order_id`].

pub mod body;
mod compression;
mod java;
pub mod message;
