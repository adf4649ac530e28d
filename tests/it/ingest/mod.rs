//! Consuming and decoding messages.

mod bodies;
mod delay_headers;
mod floods;
mod memory_bound;
mod packed_bodies;
mod producer_queues;
mod queue_ownership;
mod stalls;
