//! SQL from the mapping, with a `:name` parameter wherever a value is bound.

#[cfg(test)]
mod tests;
mod tokenizer;

use super::Engine;
pub use tokenizer::{Token, is_lexically_valid, tokenize};

/// SQL that is split at its parameters, so that filling it needs no tokenizer.
#[derive(Debug)]
pub struct Template {
    /// The text before the first parameter.
    prefix: String,
    /// The name of each parameter, and the text between it and the next.
    parameters: Vec<(String, String)>,
}

impl Template {
    pub fn parse(engine: Engine, sql: &str) -> Self {
        let mut template = Self { prefix: String::new(), parameters: Vec::new() };
        for (token, text) in tokenize(engine, sql) {
            match (token, template.parameters.last_mut()) {
                (Token::Parameter(name), _) => template.parameters.push((name.into(), String::new())),
                (_, Some((_, suffix))) => suffix.push_str(text),
                (_, None) => template.prefix.push_str(text),
            }
        }
        template
    }

    pub fn has_parameters(&self) -> bool {
        !self.parameters.is_empty()
    }

    /// Replaces each `:name`, from left to right, with `bind(name)`. All other text is copied byte for byte.
    pub fn fill(&self, mut bind: impl FnMut(&str) -> String) -> String {
        self.parameters.iter().fold(self.prefix.clone(), |sql, (name, suffix)| sql + &bind(name) + suffix)
    }
}

/// The keywords, numbers and identifiers of `sql`, without quotes.
pub fn list_words(engine: Engine, sql: &str) -> impl Iterator<Item = &str> {
    let tokens = tokenize(engine, sql).into_iter();
    tokens.filter_map(|(token, _)| if let Token::Word(word) = token { Some(word) } else { None })
}

pub fn list_parameters(engine: Engine, sql: &str) -> impl Iterator<Item = &str> {
    let tokens = tokenize(engine, sql).into_iter();
    tokens.filter_map(|(token, _)| if let Token::Parameter(name) = token { Some(name) } else { None })
}

/// Whether `sql` provably has no subquery and no function call, which could contain one.
pub fn is_row_local(engine: Engine, sql: &str) -> bool {
    let is_any = |word: &str, keywords: &[&str]| keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword));
    let mut previous = None;
    // The server may tokenize escapes, dollar quotes and comments differently, and PostgreSQL calls `row.function`.
    !sql.contains(['\\', '.', '$', '#'])
        && !sql.contains("/*")
        && tokenize(engine, sql).into_iter().filter(|(token, _)| *token != Token::Whitespace).all(
            |(token, text)| match (previous.replace(token), token) {
                (_, Token::Word(word)) => !is_any(word, &["select", "table", "values"]),
                (Some(Token::Word(word)), _) if text == "(" => is_any(word, &["in", "and", "or", "not"]),
                _ => token != Token::Comment,
            },
        )
}

/// Strips trailing semicolons and ends a trailing line comment, so that more SQL can be appended to `sql`.
pub fn to_fragment(sql: &str) -> String {
    format!("{}\n", sql.trim().trim_end_matches(';'))
}
