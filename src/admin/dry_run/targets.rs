//! Finds the tables that a statement may write, and the clauses that select its rows.
//!
//! This is no full parser. A wrong result is invalid SQL or misses rows, and the dry run then reports fewer details.

use crate::db::Engine;
use crate::db::template::{Token, tokenize};

const CLAUSE_KEYWORDS: &str = "insert replace update delete set from using where order limit returning values select";
const MODIFIERS: &str = "low_priority high_priority delayed quick ignore only into or abort fail rollback";
const NON_ALIASES: &str = "inner left right full cross natural on using force use ignore partition indexed not";

type Tokens<'a> = [(Token<'a>, &'a str)];

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    /// As in `orders.table`.
    pub table: String,
    /// The name by which the statement refers to the table.
    pub qualifier: String,
    pub is_insert: bool,
}

#[derive(Debug, Default)]
pub struct Targets {
    pub tables: Vec<Target>,
    /// For an `UPDATE` or a `DELETE`, what follows `FROM` in a query for at least the rows that it changes.
    pub selection: Option<String>,
}

pub fn find_targets(engine: Engine, sql: &str) -> Targets {
    let tokens: Vec<_> = tokenize(engine, sql).into_iter().filter(|(token, _)| *token != Token::Comment).collect();
    let clauses = split_clauses(&tokens);
    let find_clause = |keyword| clauses.iter().find(|(name, _)| is_keyword(name, keyword)).map(|(_, tokens)| *tokens);
    let Some(index) = clauses.iter().position(|(name, _)| is_keyword(name, "insert replace update delete")) else {
        return Targets::default();
    };
    let (tables, other_tables) = match clauses[index] {
        (name, _) if is_keyword(name, "delete") => (find_clause("from").unwrap_or_default(), find_clause("using")),
        (_, tables) => (tables, find_clause("from")),
    };
    let is_skipped = |(token, text): &&(Token<'_>, &str)| {
        *token == Token::Whitespace || is_keyword(text, MODIFIERS) || is_keyword(text, "replace")
    };
    let tables = &tables[tables.iter().take_while(is_skipped).count()..];
    let is_insert = is_keyword(clauses[index].0, "insert replace");
    // A preceding WITH clause may write too, so it must not run in a query.
    let has_selection = !is_insert && index == 1 && join_text(clauses[0].1).is_empty();
    let selection = has_selection.then(|| {
        let other_tables = other_tables.map(|tokens| format!(", {}", join_text(tokens))).unwrap_or_default();
        let condition = find_clause("where").map(|tokens| format!(" WHERE {}", join_text(tokens))).unwrap_or_default();
        format!("{}{other_tables}{condition}", join_text(tables))
    });
    let references = split_outside_parentheses(tables, |_, text, _| is_keyword(text, ", join straight_join"));
    Targets {
        tables: references.into_iter().filter_map(|(_, tokens)| parse_target(engine, tokens, is_insert)).collect(),
        selection,
    }
}

fn split_clauses<'a>(tokens: &'a Tokens<'a>) -> Vec<(&'a str, &'a Tokens<'a>)> {
    split_outside_parentheses(tokens, |previous, text, next| {
        let is_call = is_keyword(text, "using replace insert") && next == "(";
        is_keyword(text, CLAUSE_KEYWORDS) && !is_keyword(previous, ". distinct or") && !is_call
    })
}

/// Returns each separator with the tokens after it. The first separator is empty.
/// `is_separator` gets the text of the previous token, of the token and of the next one.
fn split_outside_parentheses<'a>(
    tokens: &'a Tokens<'a>,
    is_separator: impl Fn(&str, &str, &str) -> bool,
) -> Vec<(&'a str, &'a Tokens<'a>)> {
    let (mut parts, mut separator, mut start, mut depth, mut previous) = (Vec::new(), "", 0, 0, "");
    for (index, (_, text)) in tokens.iter().enumerate().filter(|(_, (token, _))| *token != Token::Whitespace) {
        let next =
            tokens[index + 1..].iter().find(|(token, _)| *token != Token::Whitespace).map_or("", |(_, text)| text);
        depth += i32::from(*text == "(") - i32::from(*text == ")");
        if depth == 0 && is_separator(previous, text, next) {
            parts.push((separator, &tokens[start..index]));
            (separator, start) = (text, index + 1);
        }
        previous = text;
    }
    parts.push((separator, &tokens[start..]));
    parts
}

/// Parses `[schema.]table [[AS] alias]`.
fn parse_target(engine: Engine, tokens: &Tokens<'_>, is_insert: bool) -> Option<Target> {
    let tokens: Vec<_> =
        tokens.iter().copied().filter(|(token, text)| *token != Token::Whitespace && !is_keyword(text, "as")).collect();
    let (name, rest) =
        tokens.split_at_checked(if tokens.get(1).is_some_and(|(_, text)| *text == ".") { 3 } else { 1 })?;
    let to_stored_name = |(token, text): &(Token<'_>, &str)| match token {
        Token::Word(word) if engine == Engine::Postgres && word == text => Some(word.to_lowercase()),
        Token::Word(word) => Some((*word).to_owned()),
        _ => (*text == ".").then(|| ".".into()),
    };
    let qualifier = match rest.first() {
        Some((Token::Word(_), alias)) if !is_keyword(alias, NON_ALIASES) => (*alias).into(),
        _ => join_text(name),
    };
    Some(Target { table: name.iter().map(to_stored_name).collect::<Option<_>>()?, qualifier, is_insert })
}

fn is_keyword(text: &str, keywords: &str) -> bool {
    keywords.split(' ').any(|keyword| keyword.eq_ignore_ascii_case(text))
}

fn join_text(tokens: &Tokens<'_>) -> String {
    tokens.iter().map(|(_, text)| *text).collect::<String>().trim().into()
}

#[cfg(test)]
mod tests {
    use super::Engine::{MySql, Postgres, Sqlite};
    use super::*;

    #[test]
    fn the_tables_and_the_selection_of_each_form_are_found() {
        for (engine, sql, expected_tables, expected_selection) in [
            (
                MySql,
                "UPDATE IGNORE c SET a = 'where' WHERE id = :id ORDER BY id LIMIT 1",
                "c=c",
                Some("c WHERE id = :id"),
            ),
            (
                MySql,
                "UPDATE i AS x LEFT JOIN s.`p` USING (id) SET n = (SELECT 1 FROM t WHERE 1) WHERE x.o = :id",
                "i=x s.p=s.`p`",
                Some("i AS x LEFT JOIN s.`p` USING (id) WHERE x.o = :id"),
            ),
            (MySql, "DELETE a FROM a, b WHERE a.id = b.id", "a=a b=b", Some("a, b WHERE a.id = b.id")),
            (MySql, "INSERT INTO l (a, b) VALUES (1, 2) ON DUPLICATE KEY UPDATE a = 1", "l=l", None),
            (
                Postgres,
                "UPDATE Cp c SET a = a IS DISTINCT FROM 1 FROM u WHERE u.id = c.id RETURNING 1",
                "cp=c",
                Some("Cp c, u WHERE u.id = c.id"),
            ),
            (
                Postgres,
                "delete from \"Cart\" using u where u.id = :id",
                "Cart=\"Cart\"",
                Some("\"Cart\", u WHERE u.id = :id"),
            ),
            (Postgres, "WITH d AS (DELETE FROM a RETURNING 1) UPDATE b SET n = 1", "b=b", None),
            (Postgres, "SELECT refund(:id)", "", None),
            (Sqlite, "INSERT OR REPLACE INTO l SELECT * FROM m", "l=l", None),
        ] {
            let Targets { tables, selection } = find_targets(engine, sql);
            let tables: Vec<_> = tables.iter().map(|target| format!("{}={}", target.table, target.qualifier)).collect();
            assert_eq!((&*tables.join(" "), selection.as_deref()), (expected_tables, expected_selection), "{sql}");
        }
    }
}
