//! An upper bound on the tables and columns that a piece of SQL reads and writes.
//!
//! Every name that matches a table counts as a read of that table, and every name as a column of each such table.

use std::collections::BTreeSet;

use super::tokens::{Token, collect_names, split_assignments, split_clause, tokenize};
use crate::db::Engine;
use crate::db::catalog::Catalog;

/// The keywords, types and built-in functions that may precede `(`. None accesses a table or session state.
const PURE_CALLS: &str = "all and any array as between by case conflict distinct else elseif elsif exists filter from \
    if in is join lateral like limit not on or over raise return row select set some then union update using value values when where \
    bigint binary char character datetime decimal float int integer interval numeric time timestamp timestamptz varchar varying \
    abs avg cast ceil ceiling char_length clock_timestamp coalesce concat concat_ws convert convert_tz count curdate \
    current_timestamp current_user date date_add date_format date_part date_sub date_trunc datediff extract floor \
    from_unixtime gen_random_uuid greatest hex ifnull iif json_array json_build_object json_extract json_object \
    json_unquote json_value jsonb_build_object julianday least left length lower lpad make_interval max min mod now \
    nullif pg_notify replace right round row_to_json str_to_date strftime substr substring substring_index sum sysdate \
    timestampadd timestampdiff timezone to_char to_json to_jsonb to_timestamp trim trunc unhex unix_timestamp unixepoch \
    upper user utc_timestamp uuid";
/// The statements whose effects are not analyzed.
const OPAQUE_STATEMENTS: &str = "alter call copy create drop execute merge truncate";
/// The keywords that make an `INSERT` depend on existing rows.
const UPSERT_KEYWORDS: &str = "conflict duplicate exception handler ignore";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Access {
    pub table: String,
    /// `None` is every column, and the existence of rows.
    pub columns: Option<BTreeSet<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Insert,
    Update,
    /// Inserts, updates or deletes.
    Any,
}

#[derive(Debug, Default)]
pub struct Effects {
    pub reads: Vec<Access>,
    pub writes: Vec<(Operation, Access)>,
}

pub struct Analyzer<'a> {
    pub engine: Engine,
    pub catalog: &'a Catalog,
}

impl Access {
    pub fn overlaps(&self, other: &Self) -> bool {
        let columns = self.columns.as_ref().zip(other.columns.as_ref());
        self.table == other.table && columns.is_none_or(|(left, right)| !left.is_disjoint(right))
    }
}

impl Analyzer<'_> {
    /// An error completes a sentence about the SQL, and says why its effects are unknown.
    pub fn find_effects(&self, tokens: &[Token]) -> Result<Effects, String> {
        let mut effects = Effects::default();
        let mut insert_targets = Vec::new();
        let mut is_upsert = tokens.iter().any(|token| token.is_keyword(UPSERT_KEYWORDS));
        for (index, token) in tokens.iter().enumerate() {
            let rest = &tokens[index + 1..];
            let is_replace = token.is_keyword("replace") && rest.first() != Some(&Token::Symbol('('));
            let is_clause = index > 0 && tokens[index - 1].is_keyword("do for key");
            if token.is_keyword("insert") || is_replace {
                is_upsert |= is_replace;
                let target = (index + 1..tokens.len()).find(|index| self.find_relation(tokens, *index).is_some());
                insert_targets.push(target.ok_or("inserts into an unknown table")?);
            } else if token.is_keyword("update") && !is_clause {
                let (targets, rest) = split_clause(rest, |token| token.is_keyword("set"));
                let (assignments, _) = split_clause(rest, |token| token.is_keyword("where"));
                let columns = Some(split_assignments(assignments).0);
                effects.writes.extend(self.find_targets(targets, Operation::Update, columns)?);
            } else if token.is_keyword("delete") {
                let (targets, _) = split_clause(rest, |token| token.is_keyword("where"));
                effects.writes.extend(self.find_targets(targets, Operation::Any, None)?);
            }
        }
        let operation = if is_upsert { Operation::Any } else { Operation::Insert };
        for table in insert_targets.iter().filter_map(|index| tokens[*index].get_name()) {
            effects.writes.push((operation, Access { table: table.into(), columns: None }));
        }
        self.add_reads(tokens, &insert_targets, &mut effects.reads)?;
        Ok(effects)
    }

    fn find_targets(
        &self,
        tokens: &[Token],
        operation: Operation,
        columns: Option<BTreeSet<String>>,
    ) -> Result<Vec<(Operation, Access)>, String> {
        let tables = (0..tokens.len()).filter_map(|index| self.find_relation(tokens, index));
        let writes: Vec<_> =
            tables.map(|table| (operation, Access { table: table.into(), columns: columns.clone() })).collect();
        if writes.is_empty() { Err("writes an unknown table".into()) } else { Ok(writes) }
    }

    /// The table or view that the token at `index` names. A qualifier refers to one that is named elsewhere.
    fn find_relation<'t>(&self, tokens: &'t [Token], index: usize) -> Option<&'t str> {
        let is_qualifier = tokens.get(index + 1) == Some(&Token::Symbol('.'));
        tokens[index].get_name().filter(|name| !is_qualifier && self.catalog.relations.contains_key(*name))
    }

    fn add_reads(&self, tokens: &[Token], insert_targets: &[usize], reads: &mut Vec<Access>) -> Result<(), String> {
        let columns = (!selects_all_columns(tokens)).then(|| collect_names(tokens));
        for index in 0..tokens.len() {
            let is_insert_target = insert_targets.contains(&index);
            self.check_token(tokens, index, is_insert_target)?;
            let Some(table) = self.find_relation(tokens, index).filter(|_| !is_insert_target) else { continue };
            // Each view is expanded once, which also ends a cycle of merged names.
            let is_expanded = reads.iter().any(|read| read.table == table);
            reads.push(Access { table: table.into(), columns: columns.clone() });
            for definition in self.catalog.relations[table].view_definitions.iter().filter(|_| !is_expanded) {
                self.add_reads(&tokenize(self.engine, definition)?, &[], reads)?;
            }
        }
        Ok(())
    }

    /// Fails if the token at `index` can have an effect that the names in `tokens` do not show.
    fn check_token(&self, tokens: &[Token], index: usize, is_insert_target: bool) -> Result<(), String> {
        let (token, next) = (&tokens[index], tokens.get(index + 1));
        if *token == Token::Symbol('@') {
            return Err("uses a session variable".into());
        }
        let Some(name) = token.get_name() else { return Ok(()) };
        if let Some(description) = self.catalog.opaque_objects.get(name) {
            return Err(format!("uses {name}, which is {description}"));
        }
        let is_qualified = index > 0 && tokens[index - 1] == Token::Symbol('.');
        match next {
            _ if token.is_keyword(OPAQUE_STATEMENTS) => Err(format!("uses {}", name.to_uppercase())),
            Some(Token::Symbol('(')) if !is_insert_target && (is_qualified || !token.is_keyword(PURE_CALLS)) => {
                Err(format!("calls {name}, whose effects are unknown"))
            }
            Some(Token::Symbol('.')) if !self.is_known_qualifier(tokens, name) => {
                Err(format!("uses the schema {name}, which was not inspected"))
            }
            Some(Token::Symbol('\'')) if self.engine == Engine::Sqlite && token.is_keyword("from join") => {
                Err("names a table with a string".into())
            }
            _ => Ok(()),
        }
    }

    fn is_known_qualifier(&self, tokens: &[Token], name: &str) -> bool {
        let is_alias = |(index, token): (usize, &Token)| {
            token.get_name() == Some(name) && tokens.get(index + 1) != Some(&Token::Symbol('.'))
        };
        matches!(name, "new" | "old" | "excluded")
            || self.catalog.schemas.contains(name)
            || self.catalog.relations.contains_key(name)
            || tokens.iter().enumerate().any(is_alias)
    }
}

/// Whether `tokens` may read columns without naming them.
fn selects_all_columns(tokens: &[Token]) -> bool {
    let is_wildcard = |window: &[Token]| match window {
        [Token::Symbol('.' | ','), Token::Symbol('*'), _] | [_, Token::Symbol('*'), Token::Symbol(',')] => true,
        [_, Token::Symbol('*'), next] => next.is_keyword("from into"),
        _ => false,
    };
    tokens.windows(3).any(is_wildcard)
        || tokens.iter().any(|token| token.is_keyword("natural table row_to_json to_json to_jsonb"))
}
