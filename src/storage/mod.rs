//! The worker's own tables, and [`Store`], which pairs a database with its validated mapping.

mod catalog;
pub mod clock;
pub mod identity;
mod installation;
pub mod log;
pub mod migrations;
pub mod outbox;
pub mod reminders;
pub mod shadow;
pub mod state;
pub mod tallies;
pub mod timers;
pub mod unreadable;

use crate::db::{Conn, Database, Namespace};
use crate::mapping::Mapping;
use crate::{Config, Error, Fault, Result};
pub use catalog::locate_tables;
use identity::MappingIdentity;
use installation::Installation;
use migrations::Plan;

/// A database whose schema has been validated against the mapping.
pub struct Store {
    pub db: Database,
    pub mapping: std::sync::Arc<Mapping>,
}

/// How [`Store::open`] treats missing tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OpenMode {
    /// Create or migrate them.
    Install,
    RequireInstalled,
    /// Open without the worker's tables, to read a shop's orders before installation.
    AllowUninstalled,
}

impl Store {
    /// Fails if the mapping does not match the schema, or the worker's tables belong to another mapping.
    pub async fn open(config: &Config, mode: OpenMode) -> Result<Self> {
        let (setup_db, plan) = open_database(config, mode).await?;
        let (mapping, identity) = if mode == OpenMode::Install {
            let verify = |identity: &MappingIdentity| plan.installation.iter().try_for_each(|row| identity.verify(row));
            let (mapping, identity, installation) = install(&setup_db, &plan, verify).await?;
            identity.verify(&installation)?;
            (mapping, identity)
        } else {
            check_installed(&mut setup_db.connect().await?, &plan, mode).await?
        };
        // Migrations change session settings, and the time zone depends on who created the shop's tables.
        let is_installed = mode == OpenMode::Install || plan.installation.is_some();
        let db = configure_database(&plan.config, mode)?
            .with_precondition(is_installed.then(|| identity.into_precondition()));
        Ok(Self { db, mapping: mapping.into() })
    }
}

/// Checks the mapping and the worker's tables on a caller's connection, as [`Store::open`] does. It writes nothing.
pub async fn open_mapping(conn: &mut Conn<'_>, config: &Config) -> Result<Mapping> {
    check_server_version(conn).await?;
    let plan = Plan::read(conn, config).await?;
    Ok(check_installed(conn, &plan, OpenMode::RequireInstalled).await?.0)
}

/// Connects, checks the server's version, and plans the pending migrations.
pub async fn open_database(config: &Config, mode: OpenMode) -> Result<(Database, Plan)> {
    let db = configure_database(config, mode)?;
    let mut conn = db.connect().await.map_err(|error| match error.fault() {
        Fault::Setup | Fault::Forbidden => Error::Config(format!("database.url (DATABASE_URL): {error}")),
        _ => error,
    })?;
    check_server_version(&mut conn).await?;
    Ok((db, Plan::read(&mut conn, config).await?))
}

async fn check_installed(conn: &mut Conn<'_>, plan: &Plan, mode: OpenMode) -> Result<(Mapping, MappingIdentity)> {
    plan.require_no_upgrade()?;
    let (mapping, identity) = check_mapping(conn, plan).await?;
    plan.installation.iter().try_for_each(|installation| identity.verify(installation))?;
    let mapping = mapping.filter(|_| plan.is_empty() || mode == OpenMode::AllowUninstalled);
    Ok((mapping.ok_or_else(migrations::make_not_installed_error)?, identity))
}

/// Applies and records `plan`. Nothing is created unless the mapping is valid and `verify` accepts its identity.
async fn install(
    db: &Database,
    plan: &Plan,
    verify: impl Fn(&MappingIdentity) -> Result<()>,
) -> Result<(Mapping, MappingIdentity, Installation)> {
    let (mapping, identity) = check_mapping(&mut db.connect().await?, plan).await?;
    verify(&identity)?;
    plan.apply_steps(db).await?;
    let mapping = match mapping {
        Some(mapping) => mapping,
        None => Mapping::validate(&mut db.connect().await?, &plan.config).await?,
    };
    let installation = identity::record_installation(db, plan, &identity).await?;
    Ok((mapping, identity, installation))
}

/// The mapping is `None` if `plan` has yet to create its built-in tables.
async fn check_mapping(conn: &mut Conn<'_>, plan: &Plan) -> Result<(Option<Mapping>, MappingIdentity)> {
    if plan.creates_shop_tables() {
        return Ok((None, MappingIdentity::for_built_in_tables()));
    }
    let mapping = Mapping::validate(conn, &plan.config).await?;
    let identity = MappingIdentity::resolve(conn, &mapping).await?;
    Ok((Some(mapping), identity))
}

/// Returns the configured connection pool, without connecting.
pub fn configure_database(config: &Config, mode: OpenMode) -> Result<Database> {
    Database::new(
        &config.database,
        Namespace::from_config(config),
        crate::mapping::get_zone(config),
        mode == OpenMode::Install,
    )
}

/// Returns the server's version, or fails if it is below the supported minimum. Sets the dialect of `conn` to match.
pub async fn check_server_version(conn: &mut Conn<'_>) -> Result<String> {
    let row = conn.fetch_one(conn.dialect.get_version_query().into(), conn.params()).await?;
    let version = row.text(0)?;
    conn.dialect = conn.dialect.get_version_dialect(version).unwrap_or(conn.dialect);
    match conn.dialect.get_unmet_min_version(version) {
        Some(oldest) => {
            Err(Error::Config(format!("the database server is version {version}, and {oldest} or newer is needed")))
        }
        None => Ok(version.into()),
    }
}

/// Parses `name`, an enum's stored value, from `column` of one of the worker's tables.
fn parse_stored_name<T: std::str::FromStr>(column: &str, name: &str) -> Result<T> {
    name.parse().map_err(|_| {
        Error::Data(format!(
            "the worker's tables hold the unknown {column} {name:?}: upgrade order-release, or correct that row"
        ))
    })
}
