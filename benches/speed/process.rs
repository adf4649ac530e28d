//! Runs the `order-release` binary that `--binary` selects.

use std::fs;
use std::process::Stdio;

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use tokio::process::{Child, Command};

use crate::harness::Program;
use crate::options::get_options;
use crate::timing::{now, wait_until};

/// A child process, killed on drop.
pub struct Process {
    pub started_at: f64,
    child: Child,
    log: NamedTempFile,
    _config: TempDir,
}

impl Process {
    pub fn spawn(program: &Program, arguments: &[&str]) -> Self {
        let (template, config) = program.build_command(arguments);
        let log = NamedTempFile::new().unwrap();
        let mut command = Command::new(&get_options().binary);
        command.args(template.get_args()).env_clear();
        command.envs(template.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.reopen().unwrap()).kill_on_drop(true);
        let started_at = now();
        let child = command.spawn().unwrap_or_else(|error| panic!("{}: {error}", get_options().binary.display()));
        Self { started_at, child, log, _config: config }
    }

    /// Runs a subcommand and asserts that it exits with code 0.
    pub async fn run_to_completion(program: &Program, arguments: &[&str]) {
        Self::spawn(program, arguments).wait_for_success().await;
    }

    /// Starts a worker. Also returns the Unix time of its "subscribed" log entry.
    pub async fn start_worker(program: &Program) -> (Self, f64) {
        let mut worker = Self::spawn(program, &["run"]);
        let mut entry = None;
        wait_until("the worker to subscribe", async || {
            worker.assert_running();
            entry = worker.read_log_entries().into_iter().find(|entry| entry["message"] == "subscribed");
            entry.is_some()
        })
        .await;
        let time = chrono::DateTime::parse_from_rfc3339(entry.unwrap()["timestamp"].as_str().unwrap()).unwrap();
        (worker, time.timestamp_micros() as f64 / 1e6)
    }

    pub fn pid(&self) -> u32 {
        self.child.id().expect("the process has not been reaped")
    }

    pub fn count_log_entries(&self, message: &str) -> usize {
        self.read_log_entries().iter().filter(|entry| entry["message"] == message).count()
    }

    pub fn assert_running(&mut self) {
        assert!(self.child.try_wait().unwrap().is_none(), "the worker has exited:\n{}", self.read_log());
    }

    /// Sends SIGTERM and asserts a clean exit. Prints the first three warnings, which may explain a measurement.
    pub async fn stop(mut self) {
        Command::new("sh").args(["-c", &format!("kill {}", self.pid())]).status().await.unwrap();
        self.wait_for_success().await;
        // Every workload has orders without a deadline, so the start-up warning about them is expected.
        let is_expected = |entry: &Value| entry["level"] == "INFO" || entry.to_string().contains("unannounced_after");
        for entry in self.read_log_entries().iter().filter(|entry| !is_expected(entry)).take(3) {
            println!("    the worker logged {entry}");
        }
    }

    async fn wait_for_success(&mut self) {
        let status = self.child.wait().await.unwrap();
        assert!(status.success(), "{status}:\n{}", self.read_log());
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    fn read_log_entries(&self) -> Vec<Value> {
        self.read_log().lines().flat_map(serde_json::from_str).collect()
    }
}
