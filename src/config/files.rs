//! Loads the files of one process, one for each pipeline.

use std::path::PathBuf;

use toml::{Table, Value};

use super::{Config, layers};
use crate::{Error, Result};

/// The sections that configure the process. They come from the first file.
const PROCESS_SECTIONS: [&str; 2] = ["http", "log"];

#[derive(Debug, Clone)]
pub(crate) struct ConfigFile {
    /// Empty if there is no file.
    pub path: PathBuf,
    pub config: Config,
}

impl ConfigFile {
    /// Returns at least one configuration. If there are several `paths`, an error names its file.
    pub fn load_all(paths: &[PathBuf]) -> Result<Vec<Self>> {
        if let [] | [_] = paths {
            let config = Config::load(paths.first().map(PathBuf::as_path))?;
            return Ok(vec![Self { path: paths.first().cloned().unwrap_or_default(), config }]);
        }
        let mut environment = layers::read_environment(std::env::vars_os())?;
        environment.iter_mut().try_for_each(layers::read_secrets)?;
        let (mut files, mut tables) = (Vec::<Self>::new(), Vec::new());
        for path in paths {
            let mut table = layers::read_file(path)?;
            let config = layers::read_secrets(&mut table)
                .and_then(|()| layers::build_config([table.clone()].into_iter().chain(environment.clone())));
            let mut config = config.map_err(|error| Error::Config(format!("{}: {error}", path.display())))?;
            if let Some(first) = files.first() {
                (config.http, config.log) = (first.config.http.clone(), first.config.log.clone());
            }
            files.push(Self { path: path.clone(), config });
            tables.push(table);
        }
        for (path, table) in paths.iter().zip(&tables).skip(1) {
            if let Some(key) = environment.iter().find_map(|layer| find_lost_difference(layer, [&tables[0], table])) {
                return Err(Error::Config(format!(
                    "{} and {} differ in {key}, but {} overrides it in every file. Unset that variable, and set {key} \
                     in each file",
                    paths[0].display(),
                    path.display(),
                    describe_variable(&key),
                )));
            }
        }
        Ok(files)
    }
}

/// Returns a key in which `files` differ, and in which `overrides` replaces the value of one of them.
fn find_lost_difference(overrides: &Table, files: [&Table; 2]) -> Option<String> {
    let mut entries = overrides.iter().filter(|(key, _)| !PROCESS_SECTIONS.contains(&key.as_str()));
    entries.find_map(|(key, value)| find_lost_value(key, value, files.map(|file| file.get(key))))
}

fn find_lost_value(path: &str, replacement: &Value, values: [Option<&Value>; 2]) -> Option<String> {
    if let Value::Table(table) = replacement {
        return table.iter().find_map(|(key, replacement)| {
            find_lost_value(&format!("{path}.{key}"), replacement, values.map(|value| value?.get(key)))
        });
    }
    let is_replaced = values.into_iter().flatten().any(|value| value != replacement);
    (is_replaced && values[0] != values[1]).then(|| path.into())
}

fn describe_variable(key: &str) -> String {
    let variable = format!("{}{}", layers::ENV_PREFIX, key.replace('.', "__").to_uppercase());
    match key {
        "database.url" => format!("DATABASE_URL or {variable}"),
        "broker.url" => format!("AMQP_URL or {variable}"),
        "redis.url" => format!("REDIS_URL or {variable}"),
        _ => variable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_may_not_erase_a_difference_between_files() {
        let overrides: Table = "database.url = 'env'\nlog.level = 'env'".parse().unwrap();
        for (first, second, expected) in [
            ("", "database.connections = 1", None),
            ("database.url = 'a'", "database.url = 'a'", None),
            ("", "database.url = 'env'", None),
            ("log.level = 'a'", "log.level = 'b'", None),
            ("database.url = 'a'", "database.url = 'b'", Some("database.url")),
            ("", "database.url = 'b'", Some("database.url")),
        ] {
            let files: [Table; 2] = [first, second].map(|text| text.parse().unwrap());
            assert_eq!(find_lost_difference(&overrides, files.each_ref()).as_deref(), expected, "{first}; {second}");
        }
    }
}
