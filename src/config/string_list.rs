//! A setting that is one string or a list of strings.

use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum StringList {
    One(String),
    Many(Vec<String>),
}

impl StringList {
    /// Pairs each string with its config key, which is `key` or, in a list, `key[index]`.
    pub fn list_with_keys(&self, key: &str) -> Vec<(String, &String)> {
        match self {
            Self::One(text) => vec![(key.into(), text)],
            Self::Many(texts) => {
                texts.iter().enumerate().map(|(index, text)| (format!("{key}[{index}]"), text)).collect()
            }
        }
    }
}

impl Default for StringList {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl std::ops::Deref for StringList {
    type Target = [String];

    fn deref(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(texts) => texts,
        }
    }
}
