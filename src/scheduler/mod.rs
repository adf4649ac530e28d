//! Decides when an order is evaluated: due timers, and the sweep that creates timers from the shop's table.

pub mod due_timers;
pub mod heartbeat;
pub mod order_source;
pub mod poller;
pub mod sweep;
