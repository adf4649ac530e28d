//! Temporary servers, run by `scripts/servers`.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

use tokio::task::spawn_blocking;

/// The server runs until the script's stdin closes: when the last clone is dropped or the process exits.
#[derive(Clone)]
pub struct Server {
    properties: HashMap<String, String>,
    /// `None` for a server that another process runs.
    script: Option<Arc<Mutex<Script>>>,
}

impl Server {
    /// Returns the process-wide server for `arguments`, such as `"postgres"`. Tests must not inject faults into it.
    pub async fn get_shared(arguments: &str) -> Self {
        type Started = Arc<OnceLock<Result<Server, String>>>;
        static SHARED: Mutex<BTreeMap<String, Started>> = Mutex::new(BTreeMap::new());

        if let Some(server) = find_running_server(arguments) {
            return server;
        }
        let arguments = arguments.to_owned();
        let slot = Arc::clone(SHARED.lock().unwrap().entry(arguments.clone()).or_default());
        let started = spawn_blocking(move || slot.get_or_init(|| start_server(&arguments)).clone());
        started.await.unwrap().unwrap()
    }

    /// Starts a dedicated server that one test may kill or block, such as `"rabbitmq --version 3.10"`.
    pub async fn start_dedicated(arguments: &str) -> Self {
        let arguments = arguments.to_owned();
        let started = spawn_blocking(move || start_server(&arguments));
        started.await.unwrap().unwrap()
    }

    /// Returns a `key=value` property that the script printed at startup, such as `url`.
    pub fn get_property(&self, key: &str) -> &str {
        let property = self.properties.get(key);
        property.unwrap_or_else(|| panic!("scripts/servers printed no {key}"))
    }

    /// Sends the script a command, such as `kill`, `stop`, `start` or `alarm on`, and waits for `ok`.
    pub async fn send_command(&self, command: &str) {
        let (script, line) = (self.script.clone().expect("the server is dedicated"), command.to_owned());
        let response = spawn_blocking(move || script.lock().unwrap().send_line(&line));
        assert_eq!(response.await.unwrap().as_deref(), Some("ok"), "{command}");
    }
}

/// Reads the script's output from the file `arguments` in the directory `ORDER_RELEASE_RUNNING_SERVERS`.
fn find_running_server(arguments: &str) -> Option<Server> {
    let directory = PathBuf::from(std::env::var_os("ORDER_RELEASE_RUNNING_SERVERS")?);
    let output = std::fs::read_to_string(directory.join(arguments)).ok()?;
    let properties = output.lines().filter_map(|line| line.split_once('='));
    Some(Server { properties: properties.map(|(key, value)| (key.into(), value.into())).collect(), script: None })
}

fn start_server(arguments: &str) -> Result<Server, String> {
    let mut child = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers"))
        .args(arguments.split_whitespace())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run scripts/servers: {error}"))?;
    let stdout = BufReader::new(child.stdout.take().unwrap());
    let mut script = Script { child, stdout };

    let mut properties = HashMap::new();
    while let Some(line) = script.read_line() {
        if let Some((key, value)) = line.split_once('=') {
            properties.insert(key.to_owned(), value.to_owned());
        } else if line == "ready" {
            let script = Some(Arc::new(Mutex::new(script)));
            return Ok(Server { properties, script });
        }
    }
    Err(format!("scripts/servers {arguments} failed; see its stderr"))
}

struct Script {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Script {
    fn read_line(&mut self) -> Option<String> {
        (&mut self.stdout).lines().next()?.ok()
    }

    fn send_line(&mut self, command: &str) -> Option<String> {
        writeln!(self.child.stdin.as_mut()?, "{command}").ok()?;
        self.read_line()
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        // `wait` closes the script's stdin first, which stops the server.
        let _ = self.child.wait();
    }
}
