//! Checks the connection, the tables and the mapping, and counts the unpaid orders that the sweep skips.

use super::{dry_run, indexes, privileges, server, time_zone, windows};
use crate::admin::findings::{Findings, Level};
use crate::admin::probe::probe_release;
use crate::db::{Conn, Engine};
use crate::domain::Time;
use crate::mapping::Mapping;
use crate::scheduler::sweep::{ExcludedOrders, count_excluded_orders};
use crate::storage::{self, OpenMode, Store, migrations, state, timers};
use crate::{Config, Error, Fault, Result};

const MIGRATE_FIX: &str = "run `order-release migrate`, or let `run` do it";

pub async fn check_database(findings: &mut Findings, config: &Config) -> Result<()> {
    let db = storage::configure_database(config, OpenMode::AllowUninstalled)?;
    if config.uses_built_in_tables() && db.is_file_missing() {
        findings.add(Level::Note, "database", "the SQLite file does not exist yet", MIGRATE_FIX);
        return Ok(());
    }
    let mut conn = db.connect().await?;
    let version = storage::check_server_version(&mut conn).await?;
    let product = match db.dialect.get_engine() {
        Engine::Postgres => "PostgreSQL",
        Engine::MySql if version.contains("MariaDB") => "MariaDB",
        Engine::MySql => "MySQL",
        Engine::Sqlite => "SQLite",
    };
    findings.add_ok("database", format!("connected to {product} {version}"));
    server::check_tls(findings, &mut conn, &db, config).await?;
    server::check_durability(findings, &mut conn).await?;

    let (is_installed, has_shop_tables) = check_tables(findings, &mut conn, config).await?;
    if !has_shop_tables {
        return Ok(());
    }
    let mapping = match Mapping::validate(&mut conn, config).await {
        Err(Error::Config(message)) => {
            let fix = "correct that setting (docs/mapping.md), or grant what is denied (docs/permissions.md). \
                       Then run doctor again, for the checks that need the mapping";
            findings.add(Level::Problem, "mapping", message, fix);
            return Ok(());
        }
        mapping => mapping?,
    };
    findings.add_ok("mapping", format!("it matches {} and every table that it references", mapping.table.sql));
    let (clock, installed) = state::read_clock_and_install_time(&mut conn, is_installed).await?;
    privileges::check_write_privileges(findings, &mut conn, &mapping, is_installed).await?;
    if clock.is_paused() {
        findings.add(Level::Note, "orders", "releasing is paused", "run `order-release resume`");
    }
    if is_installed {
        check_implausible_deadlines(findings, &mut conn, clock.now).await?;
    }
    drop(conn);

    let store = Store { db, mapping: mapping.into() };
    // A missing privilege has been reported already.
    if is_installed
        && let Err(failure) = probe_release(&store).await
        && (failure.error.fault() != Fault::Forbidden || !findings.has_problem())
    {
        let fix = "remove that cause, or name the primary server in database.url (DATABASE_URL)";
        findings.add(Level::Problem, "database", format!("releasing is stopped: {failure}"), fix);
        return Ok(());
    }
    indexes::check_indexes(findings, &store, config).await?;
    dry_run::check_sample_orders(findings, &store).await?;
    time_zone::check_time_zone(findings, &store).await?;
    windows::check_windows(findings, &store).await?;
    match count_excluded_orders(&store, config, installed, clock.now).await {
        // A missing privilege has been reported already.
        Err(error) if error.fault() == Fault::Forbidden && findings.has_problem() => {}
        counts => report_skipped_orders(findings, counts?, config),
    }
    Ok(())
}

/// Returns whether the worker's tables are installed, and whether there are shop tables to check.
async fn check_tables(findings: &mut Findings, conn: &mut Conn<'_>, config: &Config) -> Result<(bool, bool)> {
    const ADMINISTRATOR_FIX: &str = "have an administrator run the SQL from `order-release migrate --print`, \
                                    and grant this account its privileges (docs/permissions.md)";
    let plan = match migrations::plan(conn, config).await {
        Ok(plan) => plan,
        Err(error) => {
            let (message, fix) = match error {
                Error::Config(message) => {
                    (message, "apply that fix, or set another database in database.url (DATABASE_URL)")
                }
                // MySQL reports a missing table as denied if the account has no privilege on it.
                _ if error.fault() == Fault::Forbidden => (
                    format!("the worker's tables are missing, or this account may not read them ({error})"),
                    ADMINISTRATOR_FIX,
                ),
                _ => return Err(error),
            };
            findings.add(Level::Problem, "tables", message, fix);
            return Ok((false, !config.uses_built_in_tables()));
        }
    };
    if plan.is_empty() {
        findings.add_ok("tables", "the worker's tables are installed");
    } else if privileges::may_create_tables(conn).await? {
        findings.add(Level::Note, "tables", "the worker's tables are not installed yet", MIGRATE_FIX);
    } else {
        let message = "the worker's tables are not installed yet, and this account may not create them";
        findings.add(Level::Problem, "tables", message, ADMINISTRATOR_FIX);
    }
    Ok((plan.is_empty(), !plan.creates_shop_tables()))
}

async fn check_implausible_deadlines(findings: &mut Findings, conn: &mut Conn<'_>, now: Time) -> Result<()> {
    let counts = match timers::count_by_state(conn, now).await {
        // A missing privilege has been reported already.
        Err(error) if error.fault() == Fault::Forbidden => return Ok(()),
        counts => counts?,
    };
    let order_count: i64 = counts.iter().map(|counts| counts.implausible_count).sum();
    if order_count > 0 {
        findings.add(
            Level::Problem,
            "time zone",
            format!("unpaid orders with an implausible deadline, which passed before they existed: {order_count}"),
            "set database.time_zone to the zone in which the shop writes its times, or correct orders.deadline",
        );
    }
    Ok(())
}

fn report_skipped_orders(
    findings: &mut Findings,
    ExcludedOrders { old, unannounced }: ExcludedOrders,
    config: &Config,
) {
    if old > 0 {
        findings.add(
            Level::Note,
            "orders",
            format!("unpaid orders that were overdue before the worker was installed, and that it skips: {old}"),
            "`order-release sweep --dry-run` lists them, and `sweep --all` releases them",
        );
    }
    if unannounced > 0 {
        let missing_key = if config.get_mapping().orders.created.is_none() { "orders.created and " } else { "" };
        findings.add(
            Level::Note,
            "orders",
            format!("unpaid orders with no deadline and no message so far, which the worker skips: {unannounced}"),
            format!(
                "to release them by age, set {missing_key}sweep.unannounced_after above the shop's longest window. \
                 `order-release sweep --dry-run` then lists them"
            ),
        );
    }
    if old + unannounced == 0 {
        findings.add_ok("orders", "no unpaid order is skipped");
    }
}
