//! Scheduling, evaluating and releasing orders.

mod backlog;
mod outages;
mod parking;
mod pause;
mod payment_check;
mod single_machine;
mod stalls;
