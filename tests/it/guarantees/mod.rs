//! The guarantees of `docs/guarantees.md`, end to end.

mod checkout_contention;
mod exactly_once;
mod mysql57;
mod never_early;
mod never_forgotten;
mod never_paid;
mod on_time;
mod reopened_orders;
mod stock;
#[cfg(target_os = "linux")]
mod wrong_clock;
