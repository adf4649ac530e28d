//! Decides whether a batch provably has the same effect as releasing its orders one at a time.
//! The analysis is conservative: SQL with unknown effects is not batchable.

mod effects;
mod steps;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::BTreeSet;

use super::table::split_name;
use crate::config::{AlsoConfig, MappingConfig};
use crate::db::catalog::Catalog;
use crate::db::template::{self, Template};
use crate::db::{Engine, Namespace};
use effects::{Access, Analyzer, Effects, Operation};
use steps::{Execution, Step};
use tokens::{Token, collect_names, split_assignments, tokenize};

/// The SQL of a mapping, and the columns that the worker adds to it.
pub struct Statements<'a> {
    pub config: &'a MappingConfig,
    /// The expressions of `event.fields`.
    pub fields: Vec<&'a str>,
    /// The name of each table of the mapping as configured, with a column that its rows are found or locked by.
    pub key_columns: Vec<(&'a str, &'a str)>,
}

/// The error is the reason why orders must be released one at a time.
pub fn check_statements(engine: Engine, catalog: &Catalog, statements: &Statements<'_>) -> Result<(), String> {
    if let Some(schema) = catalog.hidden_schemas.first() {
        return Err(format!("this account lacks the TRIGGER privilege on {schema}.*, so it cannot see triggers"));
    }
    let analyzer = Analyzer { engine, catalog };
    let mut expanded = Vec::new();
    for step in list_steps(&analyzer, statements)? {
        step.expand(&analyzer, 0, &mut expanded)?;
    }
    steps::check_independence(&expanded)
}

fn list_steps(analyzer: &Analyzer<'_>, statements: &Statements<'_>) -> Result<Vec<Step>, String> {
    let MappingConfig { orders, restore, .. } = statements.config;
    let cancel = orders.cancel.as_ref().ok_or("orders.delete removes rows that the other steps read")?;
    let analyze = |key: &str, sql: &str| -> Result<(Vec<Token>, Effects), String> {
        let describe = |reason| format!("{key} {reason}");
        let filled = Template::parse(analyzer.engine, sql).fill(|_| "0".into());
        let tokens = tokenize(analyzer.engine, &filled).map_err(describe)?;
        let effects = analyzer.find_effects(&tokens).map_err(describe)?;
        Ok((tokens, effects))
    };
    let mut steps = Vec::new();

    let conditions = orders.also.iter().filter_map(|also| also.as_parts().1);
    let expressions = [("orders.unpaid", &orders.unpaid)]
        .into_iter()
        .chain(orders.filter.iter().map(|sql| ("orders.filter", sql)))
        .chain(orders.hold.iter().map(|sql| ("orders.hold", sql)))
        .chain(orders.created.iter().map(|sql| ("orders.created", sql)))
        .chain(orders.deadline.iter().map(|sql| ("orders.deadline", sql)))
        .chain(conditions.map(|sql| ("a condition of orders.also", sql)))
        .map(|(key, sql)| (key, sql.as_str()))
        .chain(statements.fields.iter().map(|sql| ("event.fields", *sql)));
    let mut order_columns = BTreeSet::new();
    for (key, sql) in expressions {
        let (tokens, effects) = analyze(key, sql)?;
        order_columns.extend(collect_names(&tokens));
        steps.push(Step::new(key, Execution::SetBased, effects));
    }
    let reads = statements.key_columns.iter().map(|(table, column)| create_access(table, [column.to_lowercase()]));
    steps.push(Step::new(
        "the lookup by key",
        Execution::SetBased,
        Effects { reads: reads.collect(), writes: Vec::new() },
    ));

    let mut also = Effects::default();
    for (sql, _) in orders.also.iter().map(AlsoConfig::as_parts) {
        let (tokens, effects) = analyze("orders.also", sql)?;
        if !tokens.first().is_some_and(|token| token.is_keyword("insert replace update delete select with")) {
            return Err("orders.also has a statement that is not INSERT, UPDATE, DELETE or SELECT".into());
        }
        order_columns.extend(template::list_parameters(analyzer.engine, sql).map(str::to_lowercase));
        also.reads.extend(effects.reads);
        also.writes.extend(effects.writes);
    }
    steps.push(Step::new("orders.also", Execution::Sequential, also));

    let (tokens, mut cancel) = analyze("orders.cancel", cancel)?;
    let (targets, operands) = split_assignments(&tokens);
    cancel.writes.push((Operation::Update, create_access(&orders.table, targets)));
    let own_row_reads = vec![create_access(&orders.table, order_columns.into_iter().chain(operands))];
    steps.push(Step { own_row_reads, ..Step::new("orders.cancel", Execution::SetBased, cancel) });

    for (key, sql) in statements.config.list_lines_queries() {
        steps.push(Step::new(&key, Execution::SetBased, analyze(&key, sql)?.1));
    }
    for (name, restore) in restore {
        let key = format!("restore.{name}");
        let (tokens, mut effects) = analyze(&format!("{key}.set"), restore.set.as_deref().unwrap_or_default())?;
        let (targets, operands) = split_assignments(&tokens);
        let counters = restore.list_counters().map(|column| split_name(column).1.to_lowercase());
        effects.reads.push(create_access(&restore.table, operands));
        effects.writes.push((Operation::Update, create_access(&restore.table, counters.chain(targets))));
        steps.push(Step::new(key, Execution::Aggregated, effects));
    }

    let own_tables = analyzer.catalog.relations.keys().filter(|table| Namespace::is_worker_table(table));
    let writes = own_tables.map(|table| (Operation::Any, Access { table: table.clone(), columns: None })).collect();
    steps.push(Step::new("the worker", Execution::SetBased, Effects { reads: Vec::new(), writes }));
    Ok(steps)
}

fn create_access(table: &str, columns: impl IntoIterator<Item = String>) -> Access {
    Access { table: split_name(table).1.to_lowercase(), columns: Some(columns.into_iter().collect()) }
}
