//! The tables that are used when there is no mapping: whether they exist, and who created them.

use crate::db::{Conn, SqlType};
use crate::storage::catalog;
use crate::storage::installation::Installation;
use crate::{Error, Fault, Result};

/// Each table with its text columns and its other columns, in the order of their paragraphs in the schema files.
const TABLES: [(&str, &[&str], &[&str]); 3] = [
    ("inventory", &["sku"], &["available", "reserved"]),
    ("orders", &["id", "status"], &["created_at", "expires_at"]),
    ("order_items", &["order_id", "sku"], &["quantity"]),
];
const ORDERS_INDEX: usize = 1;

#[derive(Debug)]
pub struct ShopTables {
    /// In the order of [`TABLES`].
    pub is_missing: [bool; 3],
    has_built_in_definition: bool,
    has_orders: bool,
}

impl ShopTables {
    /// Fails if a table has a built-in name, but not the built-in columns.
    pub async fn read(conn: &mut Conn<'_>) -> Result<Self> {
        let mut is_missing = [false; 3];
        for (is_missing, table) in is_missing.iter_mut().zip(TABLES) {
            *is_missing = !exists_with_columns(conn, table).await?;
        }
        let has_built_in_definition = catalog::has_built_in_definition(conn).await?;
        let has_orders = has_built_in_definition
            && !conn.fetch("SELECT 1 FROM orders LIMIT 1".into(), conn.params()).await?.is_empty();
        Ok(Self { is_missing, has_built_in_definition, has_orders })
    }

    /// Whether the worker created `orders`, or is about to.
    ///
    /// Format 1 and printed SQL leave no record, so the definition decides. Without a state row, an empty table is
    /// from an interrupted or concurrent installation, while one with orders is a shop's copy of the definition.
    pub fn is_owned_by_worker(&self, installation: Option<&Installation>) -> bool {
        match installation {
            _ if self.is_missing[ORDERS_INDEX] => true,
            Some(installation) => installation.owns_shop_tables.unwrap_or(self.has_built_in_definition),
            None => self.has_built_in_definition && !self.has_orders,
        }
    }
}

async fn exists_with_columns(
    conn: &mut Conn<'_>,
    (table, text_columns, other_columns): (&str, &[&str], &[&str]),
) -> Result<bool> {
    let columns = match conn.describe(&format!("SELECT * FROM {table}")).await {
        Err(error) if error.fault() == Fault::Absent => return Ok(false),
        columns => columns?,
    };
    for expected in text_columns.iter().chain(other_columns) {
        let difference = match columns.iter().find(|(name, _)| name == expected) {
            None => "has no column",
            Some((_, ty))
                if text_columns.contains(expected) && conn.dialect.resolve_type(ty, "").kind != SqlType::Text =>
            {
                "does not hold text in"
            }
            Some(_) => continue,
        };
        return Err(Error::Config(format!(
            "a table named {table} exists but is not the built-in one: it {difference} {expected}. \
             To use your own tables, describe them in a mapping ([orders], see docs/mapping.md)"
        )));
    }
    Ok(true)
}
