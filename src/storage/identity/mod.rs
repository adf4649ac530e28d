//! Ties the worker's tables to one mapping. A timer holds only an id, which under another mapping names another order.

pub mod change;
mod id_pairs;
mod log_transfer;
mod timer_transfer;

use std::sync::Arc;
use std::time::Duration;

use super::installation::Installation;
pub use super::installation::MappingIdentity;
use super::migrations::Plan;
use super::{Store, catalog, state};
use crate::db::template::{self, Token};
use crate::db::{Conn, Database, Params, Precondition};
use crate::mapping::Mapping;
use crate::{Error, Result};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

impl MappingIdentity {
    pub async fn resolve(conn: &mut Conn<'_>, mapping: &Mapping) -> Result<Self> {
        let table = catalog::get_canonical_name(conn, &mapping.table.sql).await?;
        let tokens = template::tokenize(conn.dialect.get_engine(), mapping.filter.as_deref().unwrap_or("()"));
        let tokens = tokens.into_iter().filter(|(token, _)| !matches!(token, Token::Whitespace | Token::Comment));
        let texts: Vec<_> = tokens.map(|(_, text)| text).collect();
        // The first and the last token are the parentheses that the mapping adds.
        Ok(Self { table, id_column: mapping.id.name.clone(), filter: texts[1..texts.len() - 1].join(" ") })
    }

    pub fn for_built_in_tables() -> Self {
        Self { table: "orders".into(), id_column: "id".into(), filter: String::new() }
    }

    /// The same check as [`Self::verify`], for the start of each transaction.
    pub fn into_precondition(self) -> Precondition {
        let error_message = format!("`migrate --accept-mapping` has replaced this process's mapping, with {self}");
        let build_query = move |params: &mut Params| {
            format!(
                "SELECT 1 FROM {} WHERE mapping_changing = 1 OR orders_table <> {} OR orders_id <> {} OR orders_filter <> {}",
                params.namespace.qualify(state::TABLE),
                params.text(&*self.table),
                params.text(&*self.id_column),
                params.text(&*self.filter)
            )
        };
        Precondition { build_query: Box::new(build_query), error_message }
    }

    /// Fails if `installation` belongs to another mapping, or its mapping is being changed.
    pub fn verify(&self, installation: &Installation) -> Result<()> {
        match &installation.identity {
            Some(recorded) if installation.is_mapping_changing => Err(Error::Config(format!(
                "a change of the mapping from {recorded} is under way or was interrupted, and this configuration has \
                 {self}. Run `order-release migrate --accept-mapping` with the intended configuration"
            ))),
            Some(recorded) if recorded != self => Err(Error::Config(format!(
                "the worker's tables belong to the mapping with {recorded}, but this configuration has {self}. \
                 Give each mapping its own `name` (docs/pipelines.md). If the change is intended, run \
                 `order-release migrate --accept-mapping` (docs/upgrading.md)"
            ))),
            _ => Ok(()),
        }
    }
}

/// Returns the error for the mapping of `plan` if the worker's tables belong to another mapping.
pub async fn find_mismatch(db: &Database, plan: &Plan) -> Result<Option<Error>> {
    let Some(installation) = &plan.installation else { return Ok(None) };
    let (_, identity) = super::check_mapping(&mut db.connect().await?, plan).await?;
    Ok(identity.verify(installation).err())
}

/// Records the migration of `plan` and, if there is none yet, `identity`, in one transaction.
/// Returns the state row, whose identity may be that of a concurrent start.
pub(super) async fn record_installation(
    db: &Database,
    plan: &Plan,
    identity: &MappingIdentity,
) -> Result<Installation> {
    if let Some(installation) = &plan.installation
        && plan.is_empty()
        && installation.identity.is_some()
        && plan.owns_shop_tables.is_none_or(|owns| installation.owns_shop_tables == Some(owns))
    {
        return Ok(installation.clone());
    }
    db.write(async |conn| write_installation(conn, plan, identity).await).await
}

async fn write_installation(conn: &mut Conn<'_>, plan: &Plan, identity: &MappingIdentity) -> Result<Installation> {
    // Running workers also lock the state row, so this needs the longer lock timeout.
    conn.execute_script(conn.dialect.get_long_lock_timeout_sql().into()).await?;
    if let Some(sql) = plan.build_record_sql(conn.dialect) {
        conn.execute_script(sql).await?;
    }
    let mut params = conn.params();
    let sql = format!(
        "UPDATE {} SET orders_table = COALESCE(orders_table, {}), \
         orders_id = COALESCE(orders_id, {}), orders_filter = COALESCE(orders_filter, {}), \
         owns_shop_tables = COALESCE({}, owns_shop_tables)",
        conn.namespace.qualify(state::TABLE),
        params.text(&*identity.table),
        params.text(&*identity.id_column),
        params.text(&*identity.filter),
        params.int(plan.owns_shop_tables.map(i64::from)),
    );
    conn.execute(sql, params).await?;
    Installation::read_migrated(conn).await
}

/// Fails once the worker's tables no longer belong to the mapping of `store`. It never returns `Ok`.
pub async fn watch_mapping(store: Arc<Store>, scale_interval: impl Fn(Duration) -> Duration) -> Result<()> {
    let mut identity = None;
    loop {
        let check = async {
            let conn = &mut store.db.connect().await?;
            let identity = match &mut identity {
                Some(identity) => identity,
                unresolved => unresolved.insert(MappingIdentity::resolve(conn, &store.mapping).await?),
            };
            // A change in progress is ignored: no transaction can start, and the resulting mapping is not known yet.
            let installation = Installation { is_mapping_changing: false, ..Installation::read_migrated(conn).await? };
            Ok::<_, Error>(identity.verify(&installation))
        };
        // The other loops report a database that cannot be read.
        if let Ok(Err(mismatch)) = check.await {
            return Err(mismatch);
        }
        tokio::time::sleep(scale_interval(WATCH_INTERVAL)).await;
    }
}
