//! The statements that bring one database to the latest migration.

use super::added_tables::ADDED_TABLES;
use super::ddl::{DdlRetry, DdlStep};
use super::shop_tables::ShopTables;
use super::{ADDED_COLUMNS, AddedColumns, FORMAT, LATEST_MIGRATION};
use crate::db::{Conn, Database, Dialect, Engine, Namespace};
use crate::domain::shadow::Mode;
use crate::storage::installation::Installation;
use crate::storage::{catalog, state};
use crate::{Config, Error, Fault, Result};

/// It is derived from the catalog, so it also completes a migration that was interrupted.
#[derive(Debug)]
pub struct Plan {
    /// The given configuration. If it has no mapping and the tables are a shop's own, the mapping is made explicit.
    /// If it has no mode, it gets that of the tables.
    pub config: Config,
    pub installation: Option<Installation>,
    /// Whether the worker created the built-in tables, or is about to. `None` if a mapping was given.
    pub owns_shop_tables: Option<bool>,
    creates_shop_tables: bool,
    namespace: Namespace,
    steps: Vec<DdlStep>,
}

impl Plan {
    pub async fn read(conn: &mut Conn<'_>, config: &Config) -> Result<Self> {
        // The state row is read second: if it is still absent, the orders found cannot come from a concurrent
        // installation.
        let shop_tables = if config.uses_built_in_tables() { Some(ShopTables::read(conn).await?) } else { None };
        let installation = Installation::read(conn).await?;
        let owns_shop_tables = shop_tables.as_ref().map(|tables| tables.is_owned_by_worker(installation.as_ref()));
        let is_missing = shop_tables.filter(|_| owns_shop_tables == Some(true)).map(|tables| tables.is_missing);
        let is_missing = is_missing.unwrap_or_default();

        let (engine, namespace) = (conn.dialect.get_engine(), conn.namespace.clone());
        // The schema files create the state table last.
        let lacks_worker_tables = catalog::list_columns(conn, &namespace.qualify(state::TABLE)).await?.is_empty();
        let mut steps = Vec::from_iter(build_create_step(conn.dialect, &namespace, is_missing, lacks_worker_tables));
        let applied_migration = installation.as_ref().map_or(0, |installation| installation.migration);
        for added in ADDED_COLUMNS.iter().filter(|added| added.migration > applied_migration) {
            let columns = catalog::list_columns(conn, &namespace.qualify(added.table)).await?;
            steps.extend(build_alter_step(engine, &namespace, added, &columns));
        }
        for added in ADDED_TABLES.iter().filter(|added| added.migration > applied_migration) {
            if catalog::list_columns(conn, &namespace.qualify(added.table)).await?.is_empty() {
                steps.push(added.build_step(engine, &namespace));
            }
        }
        let mut config = if owns_shop_tables == Some(false) { config.with_explicit_mapping() } else { config.clone() };
        if config.mode.is_none() && applied_migration >= LATEST_MIGRATION {
            config.mode = state::read_clock(conn).await?.shadow_since.and(Some(Mode::Shadow));
        }
        Ok(Self {
            config,
            installation,
            owns_shop_tables,
            creates_shop_tables: is_missing.contains(&true),
            namespace,
            steps,
        })
    }

    pub fn for_empty_database(db: &Database, config: &Config) -> Self {
        let (engine, namespace) = (db.dialect.get_engine(), db.namespace.clone());
        let creates_shop_tables = config.uses_built_in_tables();
        let create_step = build_create_step(db.dialect, &namespace, [creates_shop_tables; 3], true);
        let alter_steps = ADDED_COLUMNS.iter().filter_map(|added| build_alter_step(engine, &namespace, added, &[]));
        let table_steps = ADDED_TABLES.iter().map(|added| added.build_step(engine, &namespace));
        let steps = create_step.into_iter().chain(alter_steps).chain(table_steps).collect();
        Self {
            config: config.clone(),
            installation: None,
            owns_shop_tables: None,
            creates_shop_tables,
            namespace,
            steps,
        }
    }

    pub fn creates_shop_tables(&self) -> bool {
        self.creates_shop_tables
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.is_recorded()
    }

    /// Fails if the worker's tables exist, but lack a migration.
    pub fn require_no_upgrade(&self) -> Result<()> {
        self.installation.as_ref().map_or(Ok(()), super::require_latest)
    }

    fn is_recorded(&self) -> bool {
        self.installation.as_ref().is_some_and(|installation| installation.migration >= LATEST_MIGRATION)
    }

    /// The statement that records the migration. It must follow all steps.
    pub fn build_record_sql(&self, dialect: &dyn Dialect) -> Option<String> {
        let table = self.namespace.qualify(state::TABLE);
        let assignment = format!("migration = {LATEST_MIGRATION}");
        (!self.is_recorded()).then(|| match self.installation {
            Some(_) => {
                format!("UPDATE {table} SET {assignment} WHERE COALESCE(migration, 1) < {LATEST_MIGRATION};")
            }
            None => format!(
                "INSERT INTO {table} (id, version, migration, installed_at) \
                 VALUES (1, {FORMAT}, {LATEST_MIGRATION}, {}) {};",
                dialect.get_now_micros(),
                dialect.build_on_conflict("id", &assignment)
            ),
        })
    }

    /// The whole plan as a script for an administrator.
    pub fn build_script(&self, dialect: &dyn Dialect) -> String {
        if self.is_empty() {
            return format!("-- The tables are at migration {LATEST_MIGRATION}. Nothing is pending.");
        }
        // Only existing tables, which may be in use, need a lock timeout.
        let lock_timeout = self.installation.as_ref().and(match dialect.get_engine() {
            Engine::Postgres => Some("SET lock_timeout = '1s';".to_owned()),
            Engine::MySql => Some("SET SESSION lock_wait_timeout = 1;".to_owned()),
            Engine::Sqlite => None,
        });
        let steps = self.steps.iter().map(|step| format!("-- {}\n{}", step.description, step.sql));
        lock_timeout.into_iter().chain(steps).chain(self.build_record_sql(dialect)).collect::<Vec<_>>().join("\n\n")
    }

    /// Runs the steps, but does not record the migration.
    ///
    /// After a failure the catalog is read again: if the step is no longer pending, another process has run it.
    pub async fn apply_steps(&self, db: &Database) -> Result<()> {
        let (mut steps, retry) = (self.steps.clone(), DdlRetry::start());
        while !steps.is_empty() {
            let step = steps.remove(0);
            let Err(error) = step.execute(db).await else { continue };
            steps = Self::read(&mut db.connect().await?, &self.config).await?.steps;
            if steps.contains(&step) {
                retry.back_off(&step, error).await.map_err(explain_forbidden)?;
            }
        }
        Ok(())
    }
}

fn explain_forbidden(error: Error) -> Error {
    match error.fault() {
        Fault::Forbidden => Error::Config(format!(
            "tables or columns are missing, and this account may not create them ({error}). \
             Have an administrator run the SQL from `order-release migrate --print --pending`"
        )),
        _ => error,
    }
}

fn build_create_step(
    dialect: &dyn Dialect,
    namespace: &Namespace,
    is_shop_table_missing: [bool; 3],
    lacks_worker_tables: bool,
) -> Option<DdlStep> {
    let (shop_sql, worker_sql) = match dialect.get_engine() {
        Engine::Postgres => (include_str!("schema/postgres-shop.sql"), include_str!("schema/postgres-worker.sql")),
        Engine::MySql => (include_str!("schema/mysql-shop.sql"), include_str!("schema/mysql-worker.sql")),
        Engine::Sqlite => (include_str!("schema/sqlite-shop.sql"), include_str!("schema/sqlite-worker.sql")),
    };
    let (shop_sql, worker_sql) = (dialect.adapt_schema(shop_sql), namespace.qualify_schema(worker_sql));
    let parts =
        shop_sql.trim().split("\n\n").zip(is_shop_table_missing).chain([(worker_sql.trim(), lacks_worker_tables)]);
    let sql = parts.filter_map(|(sql, is_missing)| is_missing.then_some(sql)).collect::<Vec<_>>().join("\n\n");
    (!sql.is_empty()).then(|| DdlStep { description: "migration 1: create the tables".into(), sql })
}

fn build_alter_step(
    engine: Engine,
    namespace: &Namespace,
    added: &AddedColumns,
    existing_columns: &[String],
) -> Option<DdlStep> {
    let AddedColumns { migration, table, columns } = added;
    let table = namespace.qualify(table);
    let missing_columns = columns.iter().filter(|(name, _)| !existing_columns.iter().any(|column| column == name));
    let condition = if engine == Engine::Postgres { " IF NOT EXISTS" } else { "" };
    let clauses: Vec<_> = missing_columns.map(|(name, ty)| format!("ADD COLUMN{condition} {name} {ty}")).collect();
    let sql = match engine {
        Engine::Sqlite => format!("ALTER TABLE {table} {};", clauses.join(&format!(";\nALTER TABLE {table} "))),
        _ => format!("ALTER TABLE {table}\n    {};", clauses.join(",\n    ")),
    };
    (!clauses.is_empty())
        .then(|| DdlStep { description: format!("migration {migration}: add columns to {table}"), sql })
}
