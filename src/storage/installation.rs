//! What the state row records about the installation: its format, its migration and its mapping.

use super::{catalog, state};
use crate::db::Conn;
use crate::{Error, Fault, Result};

/// The oldest format that a program must know to open the tables. It is stored in `order_release_state.version`.
/// Only a migration that older programs cannot work with raises it.
pub const FORMAT: i64 = 1;

/// `orders.table`, `orders.id` and `orders.filter`, in their canonical spelling.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MappingIdentity {
    pub table: String,
    pub id_column: String,
    /// Empty if there is none.
    pub filter: String,
}

impl std::fmt::Display for MappingIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "orders.table = {:?} and orders.id = {:?}", self.table, self.id_column)?;
        if self.filter.is_empty() { Ok(()) } else { write!(f, " and orders.filter = {:?}", self.filter) }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Installation {
    /// The number of the last migration that was completed.
    pub migration: i64,
    /// Whether the worker created the built-in tables. `None` until `run` or `migrate` has used them.
    pub owns_shop_tables: Option<bool>,
    /// `None` until `run` or `migrate` has used the tables.
    pub identity: Option<MappingIdentity>,
    pub is_mapping_changing: bool,
}

impl Installation {
    /// Returns `None` if there is no state row. Fails if the tables have a format above [`FORMAT`].
    pub async fn read(conn: &mut Conn<'_>) -> Result<Option<Self>> {
        let state_table = conn.namespace.qualify(state::TABLE);
        let rows = match conn.fetch(format!("SELECT version FROM {state_table}"), conn.params()).await {
            Err(error) if error.fault() == Fault::Absent => return Ok(None),
            rows => rows?,
        };
        let Some(format) = rows.first().map(|row| row.int(0)).transpose()? else { return Ok(None) };
        if format > FORMAT {
            return Err(Error::Config(format!(
                "the worker's tables have format {format}, which is newer than this program's {FORMAT}: \
                 upgrade order-release"
            )));
        }
        if !catalog::list_columns(conn, &state_table).await?.iter().any(|name| name == "migration") {
            return Ok(Some(Self { migration: 1, ..Self::default() }));
        }
        Self::read_migrated(conn).await.map(Some)
    }

    /// Reads a state row that is known to exist, with the columns of migration 2.
    pub async fn read_migrated(conn: &mut Conn<'_>) -> Result<Self> {
        let state_table = conn.namespace.qualify(state::TABLE);
        let sql = format!(
            "SELECT migration, owns_shop_tables, orders_table, orders_id, mapping_changing, orders_filter \
                   FROM {state_table}"
        );
        let row = conn.fetch_one(sql, conn.params()).await?;
        let filter = row.text(5)?.into();
        let names = row.get_optional_text(2)?.zip(row.get_optional_text(3)?);
        Ok(Self {
            migration: row.get_optional_int(0)?.unwrap_or(1),
            owns_shop_tables: row.get_optional_int(1)?.map(|flag| flag != 0),
            identity: names.map(|(table, id)| MappingIdentity { table: table.into(), id_column: id.into(), filter }),
            is_mapping_changing: row.flag(4)?,
        })
    }
}
