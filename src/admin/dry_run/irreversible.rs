//! Finds the writes that a rollback would not undo. Only MySQL has them: a table may have no transactions, and a
//! statement may commit.

use std::collections::{BTreeMap, BTreeSet};

use crate::db::catalog::Catalog;
use crate::db::{Conn, Engine, Transaction, template};
use crate::mapping::Mapping;
use crate::{Error, Result};

const TRANSACTIONAL_STATEMENTS: [&str; 7] = ["insert", "replace", "update", "delete", "with", "select", "do"];
/// ER_WARNING_NOT_COMPLETE_ROLLBACK has this text in every version.
const INCOMPLETE_ROLLBACK: &str = "couldn't be rolled back";

/// Returns the reason for each statement that must not run, by its config key.
pub async fn find_irreversible_steps(conn: &mut Conn<'_>, mapping: &Mapping) -> Result<BTreeMap<String, String>> {
    if conn.dialect.get_engine() != Engine::MySql {
        return Ok(BTreeMap::new());
    }
    let statements = mapping.list_write_statements(conn, None);
    let words: BTreeSet<_> = statements.iter().flat_map(|(_, sql, _)| list_words(sql)).collect();
    let mut schemas = list_names(conn, "schema_name FROM information_schema.schemata").await?;
    schemas.retain(|schema| words.contains(&schema.to_lowercase()));
    let catalog = Catalog::read(conn, schemas.iter().map(String::as_str).collect()).await?;
    let routines =
        list_names(conn, "LOWER(routine_name) FROM information_schema.routines WHERE routine_schema <> 'sys'").await?;
    let find_step = |(key, sql, _)| Some((key, find_reason(&catalog, &routines, String::as_str(&sql))?));
    Ok(statements.into_iter().filter_map(find_step).collect())
}

/// Follows every word of `sql` that names a table or a view through their triggers and definitions.
fn find_reason(catalog: &Catalog, routines: &BTreeSet<String>, sql: &str) -> Option<String> {
    let mut pending = list_words(sql);
    let first_word = pending.first()?;
    if !TRANSACTIONAL_STATEMENTS.contains(&first_word.as_str()) {
        return Some(format!("{} may commit the transaction", first_word.to_uppercase()));
    }
    let (first_table, _) = catalog.opaque_objects.first_key_value()?;
    let mut names = BTreeSet::new();
    while let Some(name) = pending.pop() {
        if let Some(description) = catalog.opaque_objects.get(&name) {
            return Some(format!("it may write {name}, which is {description}"));
        }
        if let Some(relation) = catalog.relations.get(&name).filter(|_| !names.contains(&name)) {
            let definitions =
                relation.triggers.iter().map(|trigger| &trigger.definition).chain(&relation.view_definitions);
            pending.extend(definitions.flat_map(|sql| list_words(sql)));
        }
        names.insert(name);
    }
    let writer = match names.intersection(routines).next() {
        Some(routine) => format!("the routine {routine}"),
        None => format!(
            "a trigger that this account cannot see without GRANT TRIGGER ON {}.*",
            catalog.hidden_schemas.first()?
        ),
    };
    Some(format!("{writer} may write {first_table}, which may have no transactions"))
}

/// Fails if the server reports that a change remains, as from a table that the account cannot see.
pub async fn roll_back_completely(mut transaction: Transaction) -> Result<()> {
    if transaction.dialect.get_engine() == Engine::MySql {
        transaction.execute_script("ROLLBACK".into()).await?;
        for warning in transaction.fetch_unprepared("SHOW WARNINGS").await? {
            if warning.text(2)?.contains(INCOMPLETE_ROLLBACK) {
                return Err(Error::Data(
                    "a trigger or a routine wrote a table without transactions, and that change remains after the dry run. \
                     All others were rolled back. Convert that table to InnoDB"
                        .into(),
                ));
            }
        }
    }
    transaction.roll_back().await
}

fn list_words(sql: &str) -> Vec<String> {
    template::list_words(Engine::MySql, sql).map(str::to_lowercase).collect()
}

async fn list_names(conn: &mut Conn<'_>, query: &str) -> Result<BTreeSet<String>> {
    conn.fetch(format!("SELECT {query}"), conn.params()).await?.iter().map(|row| Ok(row.text(0)?.into())).collect()
}
