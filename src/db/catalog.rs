//! The schema objects that decide what a statement reads and writes.
//!
//! Each engine's queries return rows of a kind, a name and two details. Names are lowercase and have no schema,
//! so objects that share a name are merged, which can only overstate a statement's effects.

use std::collections::{BTreeMap, BTreeSet};

use super::Conn;
use super::template::Template;
use crate::Result;

#[derive(Debug, Default)]
pub struct Catalog {
    /// The schemas that were read.
    pub schemas: BTreeSet<String>,
    /// The schemas whose triggers MySQL may hide, because the account lacks the TRIGGER privilege.
    pub hidden_schemas: Vec<String>,
    pub relations: BTreeMap<String, Relation>,
    /// The objects whose effects are unknown, each with a description.
    pub opaque_objects: BTreeMap<String, String>,
}

/// A table or a view.
#[derive(Debug, Default)]
pub struct Relation {
    /// Empty for a table.
    pub view_definitions: Vec<String>,
    pub triggers: Vec<Trigger>,
    /// The columns that any update of a row may change.
    pub generated_columns: Vec<String>,
    pub cascades: Vec<Cascade>,
    /// The number of fractional digits of each decimal column that declares one.
    pub scales: BTreeMap<String, i64>,
}

#[derive(Debug)]
pub struct Trigger {
    pub name: String,
    /// The timing and the events, then `ON`, a table name and the body.
    pub definition: String,
}

/// A foreign key action that changes rows of `child_table`.
#[derive(Debug)]
pub struct Cascade {
    /// The referenced column for `ON UPDATE`, and `None` for `ON DELETE`.
    pub updated_column: Option<String>,
    pub child_table: String,
}

impl Catalog {
    /// Reads the whole database. On MySQL, that is the current schema and `other_schemas`.
    pub async fn read(conn: &mut Conn<'_>, other_schemas: BTreeSet<&str>) -> Result<Self> {
        let parse_query = |sql| Template::parse(conn.dialect.get_engine(), sql);
        let queries: Vec<_> = conn.dialect.get_catalog_queries().split(';').map(parse_query).collect();
        let is_per_schema = queries.iter().any(Template::has_parameters);
        let other_schemas = other_schemas.into_iter().filter(|_| is_per_schema);
        let mut catalog = Self::default();
        for schema in [None].into_iter().chain(other_schemas.map(Some)) {
            for query in &queries {
                let mut params = conn.params();
                let sql = query.fill(|_| format!("COALESCE({}, DATABASE())", params.text(schema)));
                for row in conn.fetch(sql, params).await? {
                    catalog.add_row([row.text(0)?, row.text(1)?, row.text(2)?, row.text(3)?]);
                }
            }
        }
        Ok(catalog)
    }

    pub fn add_row(&mut self, [kind, name, detail, value]: [&str; 4]) {
        match kind {
            "schema" => drop(self.schemas.insert(name.to_lowercase())),
            "hidden" => self.hidden_schemas.push(name.into()),
            "opaque" => drop(self.opaque_objects.insert(name.to_lowercase(), detail.into())),
            _ => self.relations.entry(name.to_lowercase()).or_default().add_detail(kind, detail, value),
        }
    }
}

impl Relation {
    fn add_detail(&mut self, kind: &str, detail: &str, value: &str) {
        match kind {
            "view" => self.view_definitions.push(detail.into()),
            "trigger" => self.triggers.push(Trigger { name: detail.into(), definition: value.into() }),
            "generated" => self.generated_columns.push(detail.to_lowercase()),
            "cascade" => self.cascades.push(Cascade {
                updated_column: (!detail.is_empty()).then(|| detail.to_lowercase()),
                child_table: value.to_lowercase(),
            }),
            "scale" => {
                let scale = value.parse().unwrap_or(0);
                let min_scale = self.scales.entry(detail.to_lowercase()).or_insert(scale);
                *min_scale = scale.min(*min_scale);
            }
            _ => {}
        }
    }
}
