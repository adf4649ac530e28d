//! The `order-release` binary, with its configuration.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use toml::Table;

use super::{Worker, with_timeout};

/// No server listens on port 0, so a test without a broker cannot reach the default one.
const NO_BROKER: &str = "amqp://127.0.0.1:0";

/// Clone it to run one worker or command with other settings.
#[derive(Clone)]
pub struct Program {
    settings: Table,
    /// The settings of the pipelines after the first.
    other_pipelines: Vec<Table>,
    environment: BTreeMap<String, String>,
    run_flags: Vec<&'static str>,
}

impl Program {
    /// With no broker, it runs in single-machine mode.
    pub fn new(database_url: &str, amqp_url: Option<&str>) -> Self {
        let program = Self {
            settings: Table::new(),
            other_pipelines: Vec::new(),
            environment: BTreeMap::new(),
            run_flags: Vec::new(),
        };
        program
            .with_config("http.listen = '127.0.0.1:0'\nlog.format = 'json'")
            .with_config(&format!("broker.enabled = {}", amqp_url.is_some()))
            .with_env("DATABASE_URL", database_url)
            .with_env("AMQP_URL", amqp_url.unwrap_or(NO_BROKER))
    }

    /// Runs `programs` in one process, from `pipeline0.toml`, `pipeline1.toml` and so on. Each file has its own URLs.
    pub fn combine<'a>(programs: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut files = programs.into_iter().map(|program| program.to_toml().parse().unwrap());
        Self {
            settings: files.next().unwrap(),
            other_pipelines: files.collect(),
            environment: BTreeMap::new(),
            run_flags: Vec::new(),
        }
    }

    /// Merges TOML into the configuration file, such as `release.grace = '2s'`.
    pub fn with_config(&self, toml: &str) -> Self {
        let mut program = self.clone();
        merge_tables(&mut program.settings, toml.parse().unwrap());
        program
    }

    pub fn with_env(&self, name: &str, value: &str) -> Self {
        let mut program = self.clone();
        program.environment.insert(name.into(), value.into());
        program
    }

    /// Adds `flag` to each later `run` command.
    pub fn with_run_flag(&self, flag: &'static str) -> Self {
        let mut program = self.clone();
        program.run_flags.push(flag);
        program
    }

    pub fn without_env(&self, name: &str) -> Self {
        let mut program = self.clone();
        program.environment.remove(name);
        program
    }

    /// Returns the settings and both URLs as one TOML document, for library tests.
    pub fn to_toml(&self) -> String {
        let format_url =
            |(section, name)| Some(format!("{section}.url = {}\n", Value::from(&**self.environment.get(name)?)));
        let urls = [("database", "DATABASE_URL"), ("broker", "AMQP_URL")].into_iter().filter_map(format_url);
        self.with_config(&urls.collect::<String>()).settings.to_string()
    }

    /// Returns the command and the directory of its configuration files, which must outlive it. The environment is not inherited.
    pub fn build_command(&self, arguments: &[&str]) -> (Command, TempDir) {
        let directory = TempDir::new().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_order-release"));
        command.env_clear().envs(&self.environment);
        for (index, settings) in [&self.settings].into_iter().chain(&self.other_pipelines).enumerate() {
            let path = directory.path().join(format!("pipeline{index}.toml"));
            std::fs::write(&path, settings.to_string()).unwrap();
            command.arg("--config").arg(path);
        }
        command.args(arguments);
        if arguments.first() == Some(&"run") {
            command.args(&self.run_flags);
        }
        (command, directory)
    }

    /// Runs a command to completion without checking its exit code. `line` is split at whitespace.
    pub async fn try_run(&self, line: &str) -> Output {
        let arguments: Vec<_> = line.split_whitespace().collect();
        let (command, _file) = self.build_command(&arguments);
        let mut command = tokio::process::Command::from(command);
        let output = with_timeout(line, command.kill_on_drop(true).output());
        let output = output.await.unwrap();
        Output {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Runs a command that must succeed.
    pub async fn run(&self, line: &str) -> Output {
        let output = self.try_run(line).await;
        assert_eq!(output.code, Some(0), "{line}: {output:#?}");
        output
    }

    /// Runs a command that must succeed, with `--json`.
    pub async fn run_json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).await.json()
    }

    /// Starts `run` and does not wait for it.
    pub fn spawn(&self) -> Worker {
        Worker::spawn(self)
    }

    /// Starts `run` and waits until it is ready.
    pub async fn start_worker(&self) -> Worker {
        let worker = self.spawn();
        worker.wait_until_ready().await;
        worker
    }
}

fn merge_tables(base: &mut Table, overrides: Table) {
    for (key, value) in overrides {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(overrides)) => merge_tables(base, overrides),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

#[derive(Debug)]
pub struct Output {
    /// None if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn json(&self) -> Value {
        let parsed = serde_json::from_str(&self.stdout);
        parsed.unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Asserts that the exit code is `code` and that stderr contains `text`.
    #[track_caller]
    pub fn assert_failed(&self, code: i32, text: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(text),
            "expected exit code {code} and {text:?}: {self:#?}"
        );
    }
}
