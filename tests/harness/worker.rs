//! A running `order-release run`: its logs, its endpoints and its process.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, OnceLock};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::{Program, http_client, wait_for_value, wait_until};

/// Dropping it kills the process, and prints the log if the test is failing.
pub struct Worker {
    child: Mutex<Child>,
    address: OnceLock<String>,
    log: NamedTempFile,
    _config: TempDir,
}

impl Worker {
    pub(super) fn spawn(program: &Program) -> Self {
        let (mut command, config) = program.build_command(&["run"]);
        let log = NamedTempFile::new().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        command.stdin(Stdio::null()).stdout(file()).stderr(file());
        Self { child: Mutex::new(command.spawn().unwrap()), address: OnceLock::new(), log, _config: config }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// Returns the process's stdout and stderr so far.
    pub fn read_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Returns the JSON log entries that contain `text` in any field.
    pub fn find_log_entries(&self, text: &str) -> Vec<Value> {
        let output = self.read_output();
        let lines = output.lines().filter(|line| line.contains(text));
        lines.flat_map(serde_json::from_str).collect()
    }

    /// Waits for the HTTP listener and returns its address, such as `127.0.0.1:40123`.
    pub async fn wait_for_address(&self) -> &str {
        wait_for_value("the worker to listen", async || {
            assert_eq!(self.exit_status(), None, "the worker has exited");
            if self.address.get().is_none() {
                let entries = self.find_log_entries("listening");
                let address = entries.iter().find_map(|entry| entry["address"].as_str())?;
                self.address.get_or_init(|| address.to_owned());
            }
            self.address.get()
        })
        .await
    }

    /// Sends a GET request, and returns the response's status and body.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let url = format!("http://{}{path}", self.wait_for_address().await);
        let response = http_client().get(url).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn is_ready(&self) -> bool {
        self.get("/readyz").await.0 == 200
    }

    pub async fn wait_until_ready(&self) {
        wait_until("the worker to be ready", async || self.is_ready().await).await;
    }

    /// Waits until `/readyz` is 503 with `cause` in its body.
    pub async fn wait_until_stopped(&self, cause: &str) {
        let is_stopped = async || matches!(self.get("/readyz").await, (503, body) if body.contains(cause));
        wait_until(&format!("/readyz to name {cause:?}"), is_stopped).await;
    }

    /// Sums the series of `order_release_{name}` that have all of these label values.
    pub async fn get_metric(&self, name: &str, labels: &[&str]) -> f64 {
        let name = format!("order_release_{name}");
        let (_, text) = self.get("/metrics").await;
        text.lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(&name))
            .filter(|line| labels.iter().all(|l| line.contains(&format!("=\"{l}\""))))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    /// Returns the `looks_total` metric: the number of evaluations with these `verdict` and `trigger` label values.
    pub async fn count_evaluations(&self, labels: &[&str]) -> u64 {
        self.get_metric("looks_total", labels).await as u64
    }

    /// Waits for at least `count` evaluations with `labels`, so that a test can then assert that nothing was released.
    pub async fn wait_for_evaluations(&self, count: u64, labels: &[&str]) {
        let description = format!("{count} evaluations with labels {labels:?}");
        wait_until(&description, async || self.count_evaluations(labels).await >= count).await;
    }

    /// Sends a signal by its name, such as `TERM` or `STOP`.
    pub fn send_signal(&self, name: &str) {
        assert_eq!(self.exit_status(), None, "the worker has exited");
        let kill = format!("kill -s {name} {}", self.pid());
        let status = Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert!(status.success(), "{kill}");
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    pub async fn wait_for_exit(&self) -> ExitStatus {
        wait_for_value("the worker to exit", async || self.exit_status()).await
    }

    /// Sends SIGTERM, and waits for a clean exit.
    pub async fn stop(&self) {
        self.send_signal("TERM");
        assert_eq!(self.wait_for_exit().await.code(), Some(0));
    }

    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        let _ = child.kill();
        let _ = child.wait();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.read_output();
            let lines: Vec<_> = output.lines().collect();
            let tail = lines[lines.len().saturating_sub(60)..].join("\n");
            eprintln!("the log of worker {} ends:\n{tail}", self.pid());
        }
    }
}
