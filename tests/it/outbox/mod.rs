//! Publishing release events.

mod event_body;
mod event_delivery;
mod events;
mod monitoring;
mod reminders;
mod traces;
pub mod webhook;
