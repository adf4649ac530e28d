//! Finds mistakes in a mapping's SQL that the database would accept, or report with an unclear error.

use crate::config::{AlsoConfig, MappingConfig};
use crate::db::Engine;
use crate::db::template::{self, Token};
use crate::{Error, Result};

/// The kind of SQL that a config key holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SqlKind {
    Expression,
    Assignments,
    Lines,
    Statement,
}

pub fn check_mapping(engine: Engine, config: &MappingConfig) -> Result<()> {
    let MappingConfig { orders, restore, .. } = config;
    let mut keys = vec![
        ("orders.unpaid".to_owned(), SqlKind::Expression, Some(&orders.unpaid)),
        ("orders.filter".into(), SqlKind::Expression, orders.filter.as_ref()),
        ("orders.hold".into(), SqlKind::Expression, orders.hold.as_ref()),
        ("orders.paid".into(), SqlKind::Expression, orders.paid.as_ref()),
        ("orders.created".into(), SqlKind::Expression, orders.created.as_ref()),
        ("orders.deadline".into(), SqlKind::Expression, orders.deadline.as_ref()),
        ("orders.cancel".into(), SqlKind::Assignments, orders.cancel.as_ref()),
    ];
    for (index, (sql, when)) in orders.also.iter().map(AlsoConfig::as_parts).enumerate() {
        keys.push((format!("orders.also[{index}]"), SqlKind::Statement, Some(sql)));
        keys.push((format!("orders.also[{index}].when"), SqlKind::Expression, when));
    }
    keys.extend(config.list_lines_queries().map(|(key, sql)| (key, SqlKind::Lines, Some(sql))));
    for (name, restore) in restore {
        keys.push((format!("restore.{name}.set"), SqlKind::Assignments, restore.set.as_ref()));
    }
    match keys.into_iter().find_map(|(key, kind, sql)| Some(format!("{key}: {}", find_lint_error(engine, kind, sql?)?)))
    {
        Some(message) => Err(Error::Config(message)),
        None => Ok(()),
    }
}

fn find_lint_error(engine: Engine, kind: SqlKind, sql: &str) -> Option<String> {
    let hint = match kind {
        SqlKind::Expression => "Name the order's columns directly",
        SqlKind::Assignments => "The worker selects the rows, and binds only :now",
        SqlKind::Lines => "Select the lines of all orders, and the worker filters them by order_id",
        SqlKind::Statement => "Write :name for a column of the order",
    };
    let first_word = template::list_words(engine, sql).next().unwrap_or_default().to_uppercase();
    match (kind, first_word.as_str()) {
        (SqlKind::Expression, "WHERE") => return Some("leave out the word WHERE".into()),
        (SqlKind::Assignments, "SET" | "UPDATE") => {
            return Some("write only what follows SET, as in \"state = 3\"".into());
        }
        _ => {}
    }
    template::tokenize(engine, sql).into_iter().find_map(|(token, text)| {
        // On PostgreSQL, `?` is an operator.
        let is_placeholder = text.strip_prefix('$').is_some_and(|number| number.parse::<u8>().is_ok())
            || text.starts_with('?') && engine != Engine::Postgres;
        let quoted = text.strip_prefix("':").and_then(|text| text.strip_suffix('\''));
        match (token, quoted) {
            (Token::Parameter(_), _) if kind == SqlKind::Statement => None,
            (Token::Parameter("now"), _) if kind == SqlKind::Assignments => None,
            (Token::Parameter(_), _) => Some(format!("{text} has no value here. {hint}")),
            _ if is_placeholder => Some(format!("{text} has no value here. {hint}")),
            (_, Some(name))
                if template::list_parameters(engine, &text[1..]).eq([name]) && kind != SqlKind::Expression =>
            {
                Some(format!("{text} is a string. To bind its value, write :{name} without quotes"))
            }
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_reported_and_valid_sql_passes() {
        for (engine, kind, sql, expected) in [
            (Engine::MySql, SqlKind::Expression, "where state = 1", "WHERE"),
            (Engine::MySql, SqlKind::Expression, "ends < :now", ":now has no value"),
            (Engine::MySql, SqlKind::Assignments, "SET state = 3", "what follows SET"),
            (Engine::MySql, SqlKind::Assignments, "ended = ':now'", "without quotes"),
            (Engine::MySql, SqlKind::Lines, "SELECT * FROM line WHERE sale = :id", "all orders"),
            (Engine::Sqlite, SqlKind::Statement, "DELETE FROM hold WHERE sale = ?", "? has no value"),
            (Engine::Postgres, SqlKind::Statement, "DELETE FROM hold WHERE sale = $1", "$1 has no value"),
            (Engine::Postgres, SqlKind::Expression, "meta ? 'open' AND note <> '$1 ?'", ""),
            (Engine::MySql, SqlKind::Assignments, "ended = :now, note = ':-) why?'", ""),
            (Engine::MySql, SqlKind::Statement, "UPDATE coupon SET used = 0 WHERE id = :coupon", ""),
        ] {
            let message = find_lint_error(engine, kind, sql).unwrap_or_default();
            assert!(message.contains(expected) && message.is_empty() == expected.is_empty(), "{sql}: {message}");
        }
    }
}
