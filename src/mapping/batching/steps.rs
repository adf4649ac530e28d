//! The steps of a release, with the triggers and foreign key actions that they cause, and the conflicts between them.

use std::collections::BTreeSet;

use super::effects::{Access, Analyzer, Effects, Operation};
use super::tokens::{Token, collect_names, tokenize};
use crate::db::catalog::Trigger;

const MAX_TRIGGER_DEPTH: usize = 8;

/// How a batch executes a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Execution {
    /// Once per order, in id order.
    Sequential,
    /// In one statement, which affects one row per order.
    SetBased,
    /// In one statement, which affects a row once however many orders share it.
    Aggregated,
    /// Once per affected row, in an order that the database chooses.
    Triggered,
}

#[derive(Debug)]
pub struct Step {
    /// The config key or the trigger, for messages.
    pub name: String,
    pub execution: Execution,
    pub effects: Effects,
    /// Reads of the row that is being written, which this step's writes for other orders cannot change.
    pub own_row_reads: Vec<Access>,
}

impl Step {
    pub fn new(name: impl Into<String>, execution: Execution, effects: Effects) -> Self {
        Self { name: name.into(), execution, effects, own_row_reads: Vec::new() }
    }

    /// Appends this step to `steps`, with its indirect writes, and a step for each trigger that it fires.
    pub fn expand(mut self, analyzer: &Analyzer<'_>, depth: usize, steps: &mut Vec<Step>) -> Result<(), String> {
        if depth > MAX_TRIGGER_DEPTH {
            return Err(format!("{} is nested more than {MAX_TRIGGER_DEPTH} triggers deep", self.name));
        }
        let mut fired_triggers = BTreeSet::new();
        let mut pending = std::mem::take(&mut self.effects.writes);
        while let Some((operation, mut access)) = pending.pop() {
            let table = access.table.clone();
            if let Some(description) = analyzer.catalog.opaque_objects.get(&table) {
                return Err(format!("{} writes {table}, which is {description}", self.name));
            }
            let relation =
                analyzer.catalog.relations.get(&table).filter(|relation| relation.view_definitions.is_empty());
            let relation =
                relation.ok_or_else(|| format!("{} writes {table}, which is not a plain table", self.name))?;
            access.columns.iter_mut().for_each(|columns| columns.extend(relation.generated_columns.iter().cloned()));
            for (index, trigger) in relation.triggers.iter().enumerate() {
                let name = format!("trigger {} on {table}", trigger.name);
                let describe = |reason: String| format!("{name} {reason}");
                let (header, body) = split_trigger(analyzer, trigger).map_err(describe)?;
                let has_keyword = |keywords| header.iter().any(|token| token.is_keyword(keywords));
                let events = match operation {
                    Operation::Insert => "insert",
                    Operation::Update => "update",
                    Operation::Any => "insert update delete",
                };
                if !has_keyword(events) {
                    continue;
                }
                if self.execution == Execution::Aggregated || has_keyword("statement") {
                    return Err(describe("would fire once for several orders".into()));
                }
                if let Some(columns) = access.columns.as_mut().filter(|_| !has_keyword("after")) {
                    // A BEFORE trigger may assign any column that it names.
                    columns.extend(collect_names(&body));
                }
                if fired_triggers.insert((table.clone(), index)) {
                    let effects = analyzer.find_effects(&body).map_err(describe)?;
                    // NEW and OLD show what other steps have written to the row.
                    let row_reads = Access { table: table.clone(), columns: Some(collect_names(&body)) };
                    self.own_row_reads.push(row_reads);
                    Self::new(&name, Execution::Triggered, effects).expand(analyzer, depth + 1, steps)?;
                }
            }
            let write = (operation, access);
            if self.effects.writes.contains(&write) {
                continue;
            }
            for cascade in &relation.cascades {
                let is_caused = match (&write, &cascade.updated_column) {
                    ((Operation::Any, _), _) => true,
                    ((Operation::Update, Access { columns: Some(columns), .. }), Some(column)) => {
                        columns.contains(column)
                    }
                    _ => false,
                };
                pending.extend(
                    is_caused.then(|| (Operation::Any, Access { table: cascade.child_table.clone(), columns: None })),
                );
            }
            self.effects.writes.push(write);
        }
        steps.push(self);
        Ok(())
    }
}

/// Returns the tokens before `ON`, and those after the table's name.
fn split_trigger(analyzer: &Analyzer<'_>, trigger: &Trigger) -> Result<(Vec<Token>, Vec<Token>), String> {
    let mut header = tokenize(analyzer.engine, &trigger.definition)?;
    let index = header.iter().position(|token| token.is_keyword("on")).ok_or("has no visible definition")?;
    let body = header.drain(index..).skip(2).collect();
    Ok((header, body))
}

/// A batch runs each step for all orders before the next step, which changes nothing if no step accesses what
/// another writes. Only a sequential step may depend on its own writes.
pub fn check_independence(steps: &[Step]) -> Result<(), String> {
    for (writer_index, writer) in steps.iter().enumerate() {
        for (operation, write) in &writer.effects.writes {
            let (name, table) = (&writer.name, &write.table);
            if writer.execution == Execution::Triggered && *operation != Operation::Insert {
                return Err(format!("{name} changes rows of {table}, so the order of its executions matters"));
            }
            for (index, step) in steps.iter().enumerate() {
                let mut reads = step.effects.reads.iter();
                if index == writer_index {
                    if step.execution != Execution::Sequential && reads.any(|read| read.overlaps(write)) {
                        return Err(format!("{name} reads what it writes in {table}"));
                    }
                } else if reads.chain(&step.own_row_reads).any(|read| read.overlaps(write)) {
                    return Err(format!("{} reads what {name} writes in {table}", step.name));
                } else if step.effects.writes.iter().any(|(_, other)| other.overlaps(write)) {
                    return Err(format!("{name} and {} both write {table}", step.name));
                }
            }
        }
    }
    Ok(())
}
