//! Splits a query at its top-level `UNION ALL`. A database filters each branch by an index, but may evaluate a union
//! in full before it applies a join condition.

use std::ops::Range;

use crate::db::Engine;
use crate::db::template::{self, Token};

const SET_OPERATORS: &[&str] = &["union", "except", "intersect", "minus"];

/// A token outside all brackets, or one of the outermost brackets.
struct OuterToken<'a> {
    token: Token<'a>,
    text: &'a str,
    range: Range<usize>,
    /// Whether it follows a period, and so is no keyword.
    is_qualified: bool,
}

impl OuterToken<'_> {
    fn is_any(&self, keywords: &[&str]) -> bool {
        !self.is_qualified && keywords.iter().any(|keyword| self.text.eq_ignore_ascii_case(keyword))
    }
}

fn list_outer_tokens(engine: Engine, sql: &str) -> Vec<OuterToken<'_>> {
    let (mut tokens, mut depth, mut end) = (Vec::<OuterToken<'_>>::new(), 0, 0);
    for (token, text) in template::tokenize(engine, sql) {
        end += text.len();
        depth -= i32::from(matches!(text, ")" | "]"));
        if depth == 0 && !matches!(token, Token::Whitespace | Token::Comment) {
            let is_qualified = tokens.last().is_some_and(|previous| previous.text == ".");
            tokens.push(OuterToken { token, text, range: end - text.len()..end, is_qualified });
        }
        depth += i32::from(matches!(text, "(" | "["));
    }
    tokens
}

/// Returns queries whose rows together are those of `sql`. Their columns correspond by position.
pub fn split_branches(engine: Engine, sql: &str) -> Vec<String> {
    let tokens = list_outer_tokens(engine, sql);
    if let [open, close] = &tokens[..]
        && (open.text, close.text) == ("(", ")")
    {
        return split_branches(engine, &sql[open.range.end..close.range.start]);
    }
    let find_token = |keywords| tokens.iter().find(|token| token.is_any(keywords));
    let operators: Vec<_> = tokens.array_windows().filter(|[token, _]| token.is_any(SET_OPERATORS)).collect();
    // Any other operator applies to all the branches before it, so those stay together.
    let separator_count =
        operators.iter().rev().take_while(|[union, all]| union.is_any(&["union"]) && all.is_any(&["all"])).count();
    let separators = &operators[operators.len() - separator_count..];
    // A limit applies to the whole union, and an executable comment may contain one.
    let is_limited = find_token(&["limit", "offset", "fetch"]).is_some() || sql.contains("/*!") || sql.contains("/*M!");
    if separators.is_empty() || is_limited {
        return vec![sql.into()];
    }
    let body_start = match find_token(&["select"]) {
        _ if !tokens[0].is_any(&["with"]) => 0,
        Some(select) if select.range.start < operators[0][0].range.start => select.range.start,
        _ => return vec![sql.into()],
    };
    let body_end = find_token(&["order"]).map_or(sql.len(), |order| order.range.start);
    let starts = [body_start].into_iter().chain(separators.iter().map(|[_, all]| all.range.end));
    let ends = separators.iter().map(|[union, _]| union.range.start).chain([body_end]);
    let Some(branches) = starts.zip(ends).map(|(start, end)| sql.get(start..end)).collect::<Option<Vec<_>>>() else {
        return vec![sql.into()];
    };
    let branches = branches.into_iter().flat_map(|branch| split_branches(engine, branch));
    branches.map(|branch| format!("{}{branch}", &sql[..body_start])).collect()
}

/// Adds an alias to each column of `branch` that has no unique name of its own, which a derived table requires.
/// `names` are the column names that the database reports for `branch`.
pub fn add_column_aliases(engine: Engine, branch: &str, names: &[&str]) -> String {
    let tokens = list_outer_tokens(engine, branch);
    let start = tokens.iter().position(|token| token.is_any(&["select"])).map_or(tokens.len(), |index| index + 1);
    let ends_list = |index: &usize| {
        let token = &tokens[*index];
        // `IS DISTINCT FROM` is an operator.
        token.is_any(&["from"]) && !tokens[index - 1].is_any(&["distinct"])
            || token.is_any(&["where"])
            || token.is_any(SET_OPERATORS)
    };
    let end = (start..tokens.len()).find(ends_list).unwrap_or(tokens.len());
    let items: Vec<_> = tokens[start..end].split(|token| token.text == ",").collect();
    let mut sql = branch.to_owned();
    if items.len() != names.len() {
        return sql;
    }
    for (index, (item, name)) in items.into_iter().zip(names).enumerate().rev() {
        let is_unique = names.iter().filter(|other| other.eq_ignore_ascii_case(name)).count() == 1;
        match item {
            [.., keyword, _] if keyword.is_any(&["as"]) => {}
            [.., OuterToken { token: Token::Word(word), .. }] if is_unique && word.eq_ignore_ascii_case(name) => {}
            [.., last] if last.text != "*" => sql.insert_str(last.range.end, &format!(" AS c{index}_")),
            _ => {}
        }
    }
    sql
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_split_only_where_its_rows_stay_the_same() {
        for (sql, expected) in [
            ("SELECT 1 union all SELECT 2 UNION /* c */ ALL SELECT 3", "SELECT 1|SELECT 2|SELECT 3"),
            ("((SELECT 1 LIMIT 1) UNION ALL (SELECT 2 UNION ALL SELECT 3))", "SELECT 1 LIMIT 1|SELECT 2|SELECT 3"),
            ("SELECT 1 UNION SELECT 2 UNION ALL SELECT 3", "SELECT 1 UNION SELECT 2|SELECT 3"),
            ("SELECT t.limit UNION ALL SELECT t.order ORDER BY 1", "SELECT t.limit|SELECT t.order"),
            (
                "WITH t AS (SELECT 1) SELECT a UNION ALL SELECT b",
                "WITH t AS (SELECT 1) SELECT a|WITH t AS (SELECT 1) SELECT b",
            ),
            ("WITH t AS (SELECT 1) (SELECT a) UNION SELECT b UNION ALL SELECT c", ""),
            ("SELECT 1 UNION ALL SELECT 2 UNION SELECT 3", ""),
            ("SELECT 1 UNION ALL SELECT 2 INTERSECT ALL SELECT 3", ""),
            ("SELECT 1 UNION ALL SELECT 2 LIMIT 1", ""),
            ("SELECT * FROM (SELECT 1 UNION ALL SELECT 2) t", ""),
            ("SELECT ' UNION ALL ' -- UNION ALL SELECT 2", ""),
            ("SELECT 1 ORDER BY 1 UNION ALL SELECT 2", ""),
        ] {
            for engine in [Engine::Postgres, Engine::MySql, Engine::Sqlite] {
                let branches = split_branches(engine, sql);
                let normalize = |branch: &String| branch.split_whitespace().collect::<Vec<_>>().join(" ");
                let actual = branches.iter().map(normalize).collect::<Vec<_>>().join("|");
                assert_eq!(actual, if expected.is_empty() { sql } else { expected }, "{engine:?}");
            }
        }
    }

    #[test]
    fn only_a_column_without_a_unique_name_gets_an_alias() {
        for (branch, names, expected) in [
            ("SELECT a.id, b.id, n q FROM a, b", "id id q", "SELECT a.id AS c0_, b.id AS c1_, n q FROM a, b"),
            ("SELECT a AS id, id, f(1, 2) -- c", "id id f", "SELECT a AS id, id AS c1_, f(1, 2) AS c2_ -- c"),
            ("SELECT a IS DISTINCT FROM b FROM t", "?column?", "SELECT a IS DISTINCT FROM b AS c0_ FROM t"),
            ("SELECT t.* FROM t", "a", "SELECT t.* FROM t"),
            ("SELECT *, 1 FROM t", "a b ?column?", "SELECT *, 1 FROM t"),
        ] {
            assert_eq!(add_column_aliases(Engine::Postgres, branch, &Vec::from_iter(names.split(' '))), expected);
        }
    }
}
