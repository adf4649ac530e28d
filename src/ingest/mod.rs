//! The first stage: AMQP deliveries in, stored deadlines and evaluation requests out.

mod acknowledgements;
mod consumer;
pub mod decode;
mod handler;
mod handover;
mod headers;
pub mod installation;
mod orders;
mod parking;
mod progress;
mod route;
pub mod session;
