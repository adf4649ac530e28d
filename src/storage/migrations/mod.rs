//! The numbered migrations of the worker's tables. No migration alters a table of the shop's.
//!
//! Migration 1 is the files in `schema/`. A later one adds nullable columns or tables, which older programs ignore.

mod added_tables;
pub mod ddl;
mod plan;
mod shop_tables;

pub use super::installation::FORMAT;
use super::installation::Installation;
use super::{outbox, state, timers};
use crate::db::Conn;
use crate::domain::destination::Destination;
use crate::{Config, Error, Result};
pub use plan::Plan;

/// It is stored in `order_release_state.migration`, after all of its statements.
pub const LATEST_MIGRATION: i64 = 3;

/// The columns that one migration adds to one table, each as its name and type.
struct AddedColumns {
    migration: i64,
    table: &'static str,
    columns: &'static [(&'static str, &'static str)],
}

const ADDED_COLUMNS: &[AddedColumns] = &[
    AddedColumns {
        migration: 2,
        table: timers::TABLE,
        columns: &[
            ("due_source", "bigint"),
            ("earliest_due_at", "bigint"),
            ("announced_at", "bigint"),
            ("announcement_count", "bigint"),
            ("expired_at", "bigint"),
            ("expired_ttl", "bigint"),
            ("missing_at", "bigint"),
            ("found_at", "bigint"),
            ("published_after", "bigint"),
        ],
    },
    AddedColumns {
        migration: 2,
        table: outbox::get_table(Destination::Amqp),
        columns: &[("attempt_count", "bigint"), ("last_error", "text")],
    },
    AddedColumns {
        migration: 2,
        table: state::TABLE,
        columns: &[
            ("heartbeat_at", "bigint"),
            ("grace_due_before", "bigint"),
            ("grace_ends_at", "bigint"),
            ("swept_deadline", "bigint"),
            ("swept_created", "bigint"),
            ("orders_table", "text"),
            ("orders_id", "text"),
            ("orders_filter", "text"),
            ("owns_shop_tables", "bigint"),
            ("mapping_changing", "bigint"),
            // Last, so that its presence implies that of the others.
            ("migration", "bigint"),
        ],
    },
    AddedColumns { migration: 3, table: state::TABLE, columns: &[("shadow_since", "bigint")] },
];

/// Returns the pending steps, for a caller that will not apply them. Fails if existing tables need a migration.
pub async fn plan(conn: &mut Conn<'_>, config: &Config) -> Result<Plan> {
    let plan = Plan::read(conn, config).await?;
    plan.require_no_upgrade().map(|()| plan)
}

/// Whether the worker's tables exist. Tables that need a migration, or have a newer format, are refused.
pub async fn is_installed(conn: &mut Conn<'_>) -> Result<bool> {
    let installation = Installation::read(conn).await?;
    installation.as_ref().map_or(Ok(false), |installation| require_latest(installation).map(|()| true))
}

fn require_latest(&Installation { migration, .. }: &Installation) -> Result<()> {
    if migration >= LATEST_MIGRATION {
        return Ok(());
    }
    Err(Error::Config(format!(
        "the worker's tables are at migration {migration}, and this program needs {LATEST_MIGRATION}: \
         run `order-release migrate` (docs/upgrading.md)"
    )))
}

pub fn make_not_installed_error() -> Error {
    Error::Config("this database lacks the worker's tables: run `order-release migrate`".into())
}
