//! A pipeline as its process knows it, whether or not its stages are running.

use std::path::PathBuf;
use std::sync::Arc;

use super::WorkerStatus;
use super::activity::Activity;
use crate::Config;
use crate::config::ConfigFile;

const UNNAMED_LABEL: &str = "default";

#[derive(Clone)]
pub struct PipelineHandle {
    /// Unique in the process, and needs no escaping in a URL or a metric.
    pub label: String,
    /// False for a process's only pipeline if it has no name. Its metrics and log lines then omit `label`.
    pub is_labeled: bool,
    pub path: PathBuf,
    pub config: Arc<Config>,
    pub status: Arc<WorkerStatus>,
}

impl PipelineHandle {
    pub fn create_all(files: Vec<ConfigFile>) -> Vec<Self> {
        let (labels, pipeline_count) = (assign_labels(&files), files.len());
        let create = |(ConfigFile { path, config }, label)| Self {
            label,
            is_labeled: pipeline_count > 1 || config.name.is_some(),
            path,
            config: Arc::new(config),
            status: Arc::new(WorkerStatus::new(Activity::new(pipeline_count))),
        };
        files.into_iter().zip(labels).map(create).collect()
    }

    /// Creates the span that names this pipeline in log lines. Its level keeps it enabled under any `log.level`.
    pub fn create_span(&self) -> tracing::Span {
        if self.is_labeled { tracing::error_span!("run", pipeline = %self.label) } else { tracing::Span::none() }
    }
}

/// Pipelines in different databases may have the same name. Their labels are then their file stems or, if those are
/// equal too, the stems and their positions.
fn assign_labels(files: &[ConfigFile]) -> Vec<String> {
    let get_name = |file: &ConfigFile| file.config.name.as_ref().map_or(UNNAMED_LABEL, |name| name.as_str()).to_owned();
    let get_stem = |index: usize| {
        let stem = files[index].path.file_stem().unwrap_or_default().to_string_lossy();
        stem.replace(|char: char| !char.is_ascii_alphanumeric() && char != '-', "_")
    };
    let replace_duplicates = |labels: Vec<String>, get_replacement: &dyn Fn(usize) -> String| -> Vec<String> {
        let is_unique = |label: &String| labels.iter().filter(|other| *other == label).count() == 1;
        let select = |(index, label)| if is_unique(label) { String::clone(label) } else { get_replacement(index) };
        labels.iter().enumerate().map(select).collect()
    };
    let labels = replace_duplicates(files.iter().map(get_name).collect(), &get_stem);
    replace_duplicates(labels, &|index| format!("{}.{}", get_stem(index), index + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_unique() {
        let files = [
            ("a.toml", ""),
            ("b.toml", "name = 'confirm'"),
            ("shard {0}.toml", "name = 'cancel'"),
            ("1/shard.toml", "name = 'cancel'"),
            ("2/shard.toml", "name = 'cancel'"),
        ];
        let files =
            files.map(|(path, toml)| ConfigFile { path: path.into(), config: Config::from_toml(toml).unwrap() });
        assert_eq!(assign_labels(&files), ["default", "confirm", "shard__0_", "shard.4", "shard.5"]);
    }
}
