//! Merges the defaults, a file and the environment. No error message contains a secret.

use std::ffi::OsString;
use std::path::Path;

use toml::{Table, Value};

use super::Config;
use crate::{Error, Result};

pub const ENV_PREFIX: &str = "ORDER_RELEASE__";
const SECRET_KEYS: [(&str, &str); 8] = [
    ("database", "url"),
    ("broker", "url"),
    ("http", "token"),
    ("event", "url"),
    ("event", "secret"),
    ("redis", "url"),
    ("payment_check", "url"),
    ("payment_check", "secret"),
];

pub fn build_config(layers: impl IntoIterator<Item = Table>) -> Result<Config> {
    let mut merged = load_defaults();
    for mut layer in layers {
        read_secrets(&mut layer)?;
        merge_tables(&mut merged, layer);
    }
    let mut config: Config = serde_path_to_error::deserialize(merged)
        .map_err(|error| Error::Config(format!("{}: {}", error.path(), error.inner().message())))?;
    config.redis.resolve_optional_actions()?;
    config.validate()?;
    config.validate_reminders()?;
    Ok(config)
}

pub fn read_file(path: &Path) -> Result<Table> {
    let name = path.display().to_string();
    let text = std::fs::read(path).and_then(|bytes| crate::text::decode(&bytes));
    parse_toml(&text.map_err(|error| Error::Config(format!("{name}: {error}")))?, &name)
}

pub fn parse_toml(text: &str, name: &str) -> Result<Table> {
    text.parse().map_err(|error: toml::de::Error| {
        // The parser's `Display` output quotes the line, which may contain a password.
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = before.split(|byte| *byte == b'\n').count();
        let is_lookalike = |c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’＝，".contains(*c));
        let lookalike = text.lines().nth(line - 1).and_then(|line| line.chars().find(is_lookalike));
        let hint = lookalike.map(|c| format!(". The line has {c:?}, which may need to be its ASCII form"));
        Error::Config(format!("{name}, line {line}: {}{}", error.message(), hint.unwrap_or_default()))
    })
}

/// Returns two layers: `DATABASE_URL`, `AMQP_URL` and `REDIS_URL`, then the prefixed variables, which override them.
pub fn read_environment(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<[Table; 2]> {
    let defaults = load_defaults();
    let mut variables: Vec<_> = variables.filter(|(_, value)| !value.is_empty()).collect();
    // Sorted, a table's variable is merged before the variables of its keys, which override it.
    variables.sort();
    let (mut unprefixed, mut prefixed) = (Table::new(), Table::new());
    for (name, value) in variables {
        let name = name.to_string_lossy();
        let (layer, path) = match (&*name, name.strip_prefix(ENV_PREFIX)) {
            ("DATABASE_URL", _) => (&mut unprefixed, "database__url".to_owned()),
            ("AMQP_URL", _) => (&mut unprefixed, "broker__url".to_owned()),
            ("REDIS_URL", _) => (&mut unprefixed, "redis__url".to_owned()),
            (_, Some(path)) => (&mut prefixed, path.to_lowercase()),
            _ => continue,
        };
        let text = value.to_str().ok_or_else(|| Error::Config(format!("{name} is not UTF-8")))?;
        if path == "name" {
            layer.insert(path, text.trim().into());
            continue;
        }
        let (section, keys) =
            path.split_once("__").ok_or_else(|| Error::Config(format!("{name}: expected {ENV_PREFIX}SECTION__KEY")))?;
        let value = parse_variable(text.trim(), defaults.get(section).and_then(|section| section.get(keys)));
        let keys: Vec<_> = keys.split("__").collect();
        let nest = |value, key: &&str| Value::Table(Table::from_iter([(key.to_string(), value)]));
        merge_tables(layer, Table::from_iter([(section.to_owned(), keys.iter().rev().fold(value, nest))]));
    }
    Ok([unprefixed, prefixed])
}

/// Parses `text` as TOML if `default` is not a string, or if `text` starts with `[` or `{`. Otherwise it is a string.
fn parse_variable(text: &str, default: Option<&Value>) -> Value {
    let is_structured = default.is_some_and(|value| !value.is_str()) || text.starts_with(['[', '{']);
    let parsed = is_structured.then(|| text.parse().or_else(|_| text.to_lowercase().parse()).ok());
    parsed.flatten().unwrap_or_else(|| text.into())
}

fn load_defaults() -> Table {
    include_str!("../../config/default.toml").parse().expect("the defaults are valid")
}

/// Replaces each `KEY_file` in `layer` with `KEY`, set to the contents of that file.
pub fn read_secrets(layer: &mut Table) -> Result<()> {
    for (name, key) in SECRET_KEYS {
        let Some(Value::Table(section)) = layer.get_mut(name) else { continue };
        let make_error = |suffix: &str| Error::Config(format!("{name}.{key}{suffix}"));
        if let Some(path) = section.remove(&format!("{key}_file")) {
            let path = path.as_str().ok_or_else(|| make_error("_file: expected a path"))?;
            let text = std::fs::read(path).and_then(|bytes| crate::text::decode(&bytes));
            let text = text.map_err(|error| make_error(&format!("_file: {path}: {error}")))?;
            if section.insert(key.into(), text.trim().into()).is_some() {
                return Err(make_error(&format!(": set either it or {key}_file, not both")));
            }
        }
        if section.get(key).is_some_and(|secret| secret.as_str().is_none_or(str::is_empty)) {
            return Err(make_error(": expected a string that is not empty"));
        }
    }
    Ok(())
}

fn merge_tables(base: &mut Table, layer: Table) {
    for (key, value) in layer {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(layer)) => merge_tables(base, layer),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn load_config(file: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
        build_config([parse_toml(file, "shop.toml")?].into_iter().chain(read_environment(variables)?))
    }

    #[test]
    fn environment_overrides_the_file_and_keeps_each_key_type() {
        let config = load_config(
            "\u{feff}[release]\r\ngrace = '5s'\r\npark_after = '1m'",
            &[
                ("ORDER_RELEASE__RELEASE__GRACE", "7s"),
                ("ORDER_RELEASE__BROKER__ENABLED", "False"),
                ("ORDER_RELEASE__HTTP__TOKEN", "12345"),
                ("ORDER_RELEASE__HTTP__LISTEN", "[::1]:80"),
                ("ORDER_RELEASE__EVENT__FIELDS", "{ orderSn = 'order_sn' }"),
                ("ORDER_RELEASE__DATABASE__URL", "sqlite://b"),
                ("DATABASE_URL", "sqlite://a"),
                ("AMQP_URL", ""),
            ],
        )
        .unwrap();
        assert_eq!((config.release.grace.0.as_secs(), config.release.park_after.0.as_secs()), (7, 60));
        assert!(!config.broker.enabled);
        assert_eq!(config.http.token.unwrap().expose_secret(), "12345");
        assert_eq!(config.http.listen.port(), 80);
        assert_eq!(config.event.fields["orderSn"], "order_sn");
        assert_eq!(config.database.url.unwrap().expose_secret(), "sqlite://b");
    }

    #[test]
    fn an_error_names_the_key_and_shows_no_secret() {
        for (file, expected) in [
            ("[release]\ngrase = '1s'", "release.grase"),
            ("[release]\ngrace = 5", "release.grace"),
            ("[release]\ngrace = '30M'", "ambiguous"),
            ("[release]\ngrace =\u{a0}'1s'", "The line has '\\u{a0}'"),
            ("[database]\ntime_zone = 'Mars'", "database.time_zone"),
            ("[database]\nurl = 'mysql://u:31337@h", "line 2"),
            ("[http]\ntoken = 31337", "http.token"),
            ("[http]\ntoken_file = '/no/such/file'", "http.token_file"),
            ("[broker]\nrelease_key = 'order.create.order'", "broker.release_key"),
            ("[orders]\ntable = 'sale'", "orders: missing field `id`"),
            ("[orders]\nalso = [{ if = 'a', run = 'b' }]", "orders.also[0]: expected a statement, or a table"),
            ("[orders]\nalso = ['a', { when = 'a', run = 'b', else = 'c' }]", "orders.also[1]"),
        ] {
            let error = load_config(file, &[]).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("31337"), "{file}: {error}");
        }
    }
}
