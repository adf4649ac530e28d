//! Finds the table and column that a `restore.NAME.lines` query selects as `order_id`.

use crate::db::Engine;
use crate::db::template::{Token, tokenize};

/// Returns `None` for a query with a subquery or a union, or whose column `alias` is not a plain column.
pub fn find_column_source<'a>(engine: Engine, query: &'a str, alias: &str) -> Option<(String, &'a str)> {
    let words = tokenize(engine, query)
        .into_iter()
        .filter(|(token, _)| !matches!(token, Token::Whitespace | Token::Comment))
        .map(|(token, text)| match token {
            Token::Word(word) => word,
            _ => text,
        });
    let words: Vec<_> = words.filter(|word| !is_same_word(word, "AS")).collect();
    let [_, select] = words.split(|word| is_same_word(word, "SELECT")).collect::<Vec<_>>()[..] else { return None };
    let [list, from] = select.split(|word| is_same_word(word, "FROM")).collect::<Vec<_>>()[..] else { return None };

    let mut items = list.split(|word| *word == ",");
    let (qualifier, column) = match items.find(|item| item.last().is_some_and(|name| is_same_word(name, alias)))? {
        [column] | [column, _] => (None, *column),
        [qualifier, ".", column] | [qualifier, ".", column, _] => (Some(*qualifier), *column),
        _ => return None,
    };
    let from = from.split(|word| is_same_word(word, "WHERE") || is_same_word(word, "GROUP")).next()?;
    let tables = from.split(|word| *word == "," || is_same_word(word, "JOIN")).filter_map(|words| {
        let (name, rest) = words.split_at_checked(if words.get(1) == Some(&".") { 3 } else { 1 })?;
        let mut names = name.last().into_iter().chain(rest.first());
        qualifier.is_none_or(|qualifier| names.any(|name| is_same_word(name, qualifier))).then(|| name.concat())
    });
    let [table] = <[_; 1]>::try_from(tables.collect::<Vec<_>>()).ok()?;
    Some((table, column))
}

fn is_same_word(word: &str, expected: &str) -> bool {
    word.eq_ignore_ascii_case(expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn source_is_found_only_for_a_plain_column_of_one_table() {
        for (query, expected) in [
            ("SELECT order_id, sku FROM items", Some("items order_id")),
            ("select sku, `no` as order_id -- c\n from shop.`line` where a in (1, 2)", Some("shop.line no")),
            ("SELECT l.sale order_id, p.sku FROM product p JOIN line AS l ON l.p = p.id", Some("line sale")),
            ("SELECT line.sale AS order_id FROM line, product", Some("line sale")),
            ("SELECT sale AS order_id FROM line JOIN product USING (p)", None),
            ("SELECT trim(sale) AS order_id FROM line", None),
            ("SELECT order_id FROM a UNION ALL SELECT order_id FROM b", None),
            ("SELECT * FROM line", None),
        ] {
            let query = format!("({query}\n) AS l_");
            let found = find_column_source(Engine::MySql, &query, "order_id")
                .map(|(table, column)| format!("{table} {column}"));
            assert_eq!(found.as_deref(), expected, "{query}");
        }
    }
}
