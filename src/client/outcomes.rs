//! The outcomes of the methods of [`Shop`](crate::Shop).

use chrono::{DateTime, Utc};
use serde::Serialize;

/// The outcome of [`Shop::place`](crate::Shop::place).
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[must_use]
pub enum Placement {
    /// The stock is reserved. Commit, then publish.
    Placed,
    /// A SKU has insufficient stock, or does not exist.
    OutOfStock {
        /// The first such SKU.
        sku: String,
    },
    /// An order has this id already.
    AlreadyExists,
}

/// The outcome of [`Shop::pay`](crate::Shop::pay).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[must_use]
pub enum Payment {
    /// The order is paid, and will never be released.
    Paid,
    /// An earlier call paid it.
    AlreadyPaid,
    /// It had been cancelled, and is now paid with its stock taken again.
    Revived,
    /// It has been cancelled. Refund the buyer.
    TooLate,
    /// No order has this id.
    NotFound,
}

/// The outcome of [`Shop::cancel`](crate::Shop::cancel).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[must_use]
pub enum Cancellation {
    /// The order is cancelled. Stock that could not be restored is logged as a shortfall, which `audit` reports.
    Cancelled,
    /// It is paid, or was cancelled before.
    NotUnpaid,
    /// No order has this id.
    NotFound,
}

/// The outcome of [`Shop::extend`](crate::Shop::extend).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[must_use]
pub enum Extension {
    /// No deadline releases the order before this time.
    Extended {
        /// The time, by the database's clock.
        until: DateTime<Utc>,
    },
    /// It is paid or cancelled.
    NotUnpaid,
    /// No order has this id.
    NotFound,
}
