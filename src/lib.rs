//! Cancels orders that were not paid in time and restores their stock.
//!
//! The `order-release` program is the worker. This library is for a Rust checkout: [`Shop`] places, pays,
//! cancels and extends orders inside your own sqlx transaction, and [`Producer`] publishes their messages.
//!
//! ```no_run
//! # #[cfg(feature = "postgres")]
//! # async fn checkout(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//! use order_release::{Config, Item, OrderCreated, Placement, Producer, Shop};
//!
//! let config = Config::load(None)?;
//! let shop = Shop::open(&mut pool.acquire().await?, &config).await?;
//! let producer = Producer::new(&config)?;
//! let window = Duration::from_secs(30 * 60);
//!
//! let mut tx = pool.begin().await?;
//! if shop.place(&mut tx, "A1001", &[Item::new("TEA-1", 2)], window).await? == Placement::Placed {
//!     tx.commit().await?;
//!     producer.publish(&OrderCreated::new("A1001", window)?).await?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! For the library alone, turn off the default features and name your database: `postgres`, `mysql` or `sqlite`.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
// Without `cli`, the parts of `storage` and `amqp` that only the worker calls are unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused))]

#[cfg(not(any(feature = "postgres", feature = "mysql", feature = "sqlite")))]
compile_error!("order-release needs at least one of the features postgres, mysql and sqlite");

#[cfg(feature = "cli")]
mod admin;
mod amqp;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod client;
mod config;
mod db;
mod domain;
mod error;
#[cfg(feature = "cli")]
mod http;
#[cfg(feature = "cli")]
mod ingest;
mod mapping;
#[cfg(feature = "cli")]
mod outbox;
#[cfg(feature = "cli")]
mod payment_check;
#[cfg(feature = "cli")]
mod pipeline;
#[cfg(feature = "cli")]
mod processor;
mod release;
#[cfg(feature = "cli")]
mod reminder;
#[cfg(feature = "cli")]
mod retry;
#[cfg(feature = "cli")]
mod scheduler;
mod storage;
#[cfg(feature = "cli")]
mod telemetry;
mod text;
#[cfg(feature = "cli")]
mod webhook_client;
#[cfg(feature = "cli")]
mod worker;

pub use client::{Cancellation, Extension, Item, OrderCreated, Payment, Placement, Producer, Shop};
pub use config::Config;
pub use db::Driver;
pub use error::{Error, Fault, Result};
