//! Splits SQL into slices of the original text with sqlparser's tokenizer.

use sqlparser::dialect::{Dialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::tokenizer::{Location, Token as ParserToken, TokenWithSpan, Tokenizer, Whitespace};

use crate::db::Engine;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token<'a> {
    /// A keyword, a number or an identifier, without its quotes.
    Word(&'a str),
    /// A `:name`, without its colon.
    Parameter(&'a str),
    Whitespace,
    /// Any comment, including MySQL's executable `/*! */`.
    Comment,
    /// A string literal, an operator or punctuation.
    Other,
}

fn get_parser_dialect(engine: Engine) -> &'static dyn Dialect {
    match engine {
        Engine::Postgres => &PostgreSqlDialect {},
        Engine::MySql => &MySqlDialect {},
        Engine::Sqlite => &SQLiteDialect {},
    }
}

/// Whether [`tokenize`] reads all of `sql` by the engine's default rules, without recovering from an error.
pub fn is_lexically_valid(engine: Engine, sql: &str) -> bool {
    scan_tokens(&LexicalDialect { base: get_parser_dialect(engine), has_escapes: true }, sql).1
}

/// Returns each token with its text. The texts concatenate to `sql`, even if it is invalid: the server reports that.
pub fn tokenize(engine: Engine, sql: &str) -> Vec<(Token<'_>, &str)> {
    let scan_with = |has_escapes| scan_tokens(&LexicalDialect { base: get_parser_dialect(engine), has_escapes }, sql);
    // `'\'` is a complete string under MySQL's NO_BACKSLASH_ESCAPES, and sqlparser rejects PostgreSQL's `E'\xc3\xa9'`.
    let (mut scanned, is_valid) = scan_with(true);
    if !is_valid && let (without_escapes, true) = scan_with(false) {
        scanned = without_escapes;
    }
    let is_name = |text: &str| text.starts_with(|c: char| c.is_alphabetic() || c == '_');
    let (mut scanned, mut tokens, mut start) = (scanned.into_iter().peekable(), Vec::new(), 0);
    while let Some((token, mut end)) = scanned.next() {
        let token = match token {
            ParserToken::Colon if is_name(&sql[end..]) && matches!(scanned.peek(), Some((ParserToken::Word(_), _))) => {
                end = scanned.next().map_or(end, |(_, name_end)| name_end);
                Token::Parameter(&sql[start + 1..end])
            }
            ParserToken::Word(word) if word.quote_style.is_some() => Token::Word(&sql[start + 1..end - 1]),
            // An identifier under MySQL's ANSI_QUOTES.
            ParserToken::DoubleQuotedString(_) => Token::Word(&sql[start + 1..end - 1]),
            ParserToken::Word(_) | ParserToken::Number(..) => Token::Word(&sql[start..end]),
            ParserToken::Whitespace(Whitespace::Space | Whitespace::Tab | Whitespace::Newline) => Token::Whitespace,
            ParserToken::Whitespace(_) => Token::Comment,
            _ => Token::Other,
        };
        tokens.push((token, &sql[start..end]));
        start = end;
    }
    tokens
}

/// Returns each token with the byte offset of its end, and whether all of `sql` is lexically valid.
/// After an error, it emits one character as a token and resumes.
fn scan_tokens(dialect: &dyn Dialect, sql: &str) -> (Vec<(ParserToken, usize)>, bool) {
    let (mut tokens, mut offset, mut is_valid) = (Vec::new(), 0, true);
    loop {
        let (mut spanned, mut chars, mut location) = (Vec::new(), sql[offset..].chars(), Location::new(1, 1));
        let result = Tokenizer::new(dialect, &sql[offset..]).tokenize_with_location_into_buf(&mut spanned);
        for TokenWithSpan { token, span } in spanned {
            // A span counts lines and characters, not bytes.
            while location < span.end
                && let Some(c) = chars.next()
            {
                offset += c.len_utf8();
                location = match c {
                    '\n' => Location::new(location.line + 1, 1),
                    _ => Location::new(location.line, location.column + 1),
                };
            }
            is_valid &= token != ParserToken::Backslash;
            tokens.push((token, offset));
        }
        is_valid &= result.is_ok();
        let Some(invalid_char) = chars.next() else { return (tokens, is_valid) };
        offset += invalid_char.len_utf8();
        tokens.push((ParserToken::Char(invalid_char), offset));
    }
}

/// The rules of `base` for identifiers, strings and comments, without two of its features. It expands MySQL's
/// executable comments into tokens with wrong spans, and takes the `--` of PostgreSQL's `||-- text` for an operator.
#[derive(Debug)]
struct LexicalDialect {
    base: &'static dyn Dialect,
    /// Whether a backslash is an escape in the string literals in which `base` treats it as one.
    has_escapes: bool,
}

impl Dialect for LexicalDialect {
    fn dialect(&self) -> std::any::TypeId {
        self.base.dialect()
    }
    fn is_identifier_start(&self, c: char) -> bool {
        self.base.is_identifier_start(c)
    }
    fn is_identifier_part(&self, c: char) -> bool {
        self.base.is_identifier_part(c)
    }
    fn is_delimited_identifier_start(&self, c: char) -> bool {
        self.base.is_delimited_identifier_start(c)
    }
    fn supports_numeric_prefix(&self) -> bool {
        self.base.supports_numeric_prefix()
    }
    fn supports_dollar_placeholder(&self) -> bool {
        self.base.supports_dollar_placeholder()
    }
    fn supports_string_literal_backslash_escape(&self) -> bool {
        self.has_escapes && self.base.supports_string_literal_backslash_escape()
    }
    fn supports_string_escape_constant(&self) -> bool {
        self.has_escapes && self.base.supports_string_escape_constant()
    }
    fn supports_hash_comment(&self) -> bool {
        self.base.supports_hash_comment()
    }
    fn supports_nested_comments(&self) -> bool {
        self.base.supports_nested_comments()
    }
    fn supports_unterminated_block_comments(&self) -> bool {
        self.base.supports_unterminated_block_comments()
    }
    fn requires_single_line_comment_whitespace(&self) -> bool {
        self.base.requires_single_line_comment_whitespace()
    }
}
