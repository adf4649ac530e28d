//! Reduces SQL to the tokens that the analysis of effects needs.

use std::collections::BTreeSet;

use crate::db::{Engine, template};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Token {
    /// A keyword, a number or an unquoted name, in lowercase.
    Word(String),
    /// A quoted name, in lowercase.
    Quoted(String),
    /// One of `( ) , . ; * = @`, or `'` for a string.
    Symbol(char),
    Other,
}

impl Token {
    pub fn get_name(&self) -> Option<&str> {
        if let Self::Word(name) | Self::Quoted(name) = self { Some(name) } else { None }
    }

    /// Whether this is one of the space-separated `keywords`.
    pub fn is_keyword(&self, keywords: &str) -> bool {
        matches!(self, Self::Word(word) if keywords.split_whitespace().any(|keyword| keyword == word))
    }
}

/// Fails where the server might tokenize `sql` differently.
pub fn tokenize(engine: Engine, sql: &str) -> Result<Vec<Token>, String> {
    if engine == Engine::MySql && ["/*!", "/*M!", "\\'", "\\\""].iter().any(|text| sql.contains(text)) {
        return Err("has an executable comment or an escaped quote".into());
    }
    if !template::is_lexically_valid(engine, sql) {
        return Err("cannot be tokenized".into());
    }
    let convert = |(token, text): (template::Token<'_>, &str)| {
        use template::Token as Source;
        Some(match (token, text.chars().next()?) {
            (Source::Whitespace | Source::Comment, _) => return None,
            (Source::Word(_), '@') => Token::Symbol('@'),
            (Source::Word(name), quote) if name != text => {
                Token::Quoted(name.replace(&format!("{quote}{quote}"), &quote.to_string()).to_lowercase())
            }
            // In a view or a trigger, a colon before a name is a label's or an array slice's.
            (Source::Word(name) | Source::Parameter(name), _) => Token::Word(name.to_lowercase()),
            (Source::Other, '\'') => Token::Symbol('\''),
            (Source::Other, _) if text == ":=" => Token::Symbol('='),
            (Source::Other, symbol @ ('(' | ')' | ',' | '.' | ';' | '*' | '=' | '@')) if text.len() == 1 => {
                Token::Symbol(symbol)
            }
            (Source::Other, _) => Token::Other,
        })
    };
    Ok(template::tokenize(engine, sql).into_iter().filter_map(convert).collect())
}

pub fn collect_names(tokens: &[Token]) -> BTreeSet<String> {
    tokens.iter().filter_map(Token::get_name).map(str::to_owned).collect()
}

/// Splits `tokens` before the first token outside parentheses that matches, or at the end of the statement.
pub fn split_clause(tokens: &[Token], is_end: impl Fn(&Token) -> bool) -> (&[Token], &[Token]) {
    let mut depth = 0;
    let end = tokens.iter().position(|token| {
        depth += i32::from(*token == Token::Symbol('(')) - i32::from(*token == Token::Symbol(')'));
        depth < 0 || depth == 0 && (*token == Token::Symbol(';') || is_end(token))
    });
    tokens.split_at(end.unwrap_or(tokens.len()))
}

/// Returns the names on the left of the assignments that follow `SET`, and the names on the right.
pub fn split_assignments(mut tokens: &[Token]) -> (BTreeSet<String>, BTreeSet<String>) {
    let (mut targets, mut operands) = (BTreeSet::new(), BTreeSet::new());
    loop {
        let (assignment, rest) = split_clause(tokens, |token| *token == Token::Symbol(','));
        let (target, value) = split_clause(assignment, |token| *token == Token::Symbol('='));
        targets.extend(collect_names(target));
        operands.extend(collect_names(value));
        match rest {
            [Token::Symbol(','), rest @ ..] => tokens = rest,
            _ => return (targets, operands),
        }
    }
}
