//! Redis or Valkey in any topology, with a client that has every privilege.

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, RedisResult, Role, TlsCertificates};

use super::{Program, Server, TIMEOUT, wait_until_equal};

pub struct Redis {
    pub server: Server,
    /// The value for `redis.url`. Its user has only the minimal ACL of docs/redis.md.
    pub url: String,
    ca_file: Option<String>,
}

impl Redis {
    /// Starts a dedicated server, such as `"redis"` or `"valkey --tls --sentinel"`.
    pub async fn start(arguments: &str) -> Self {
        let server = Server::start_dedicated(arguments).await;
        let ca_file = arguments.contains("--tls").then(|| server.get_property("ca").to_owned());
        Self { url: server.get_property("url").to_owned(), ca_file, server }
    }

    /// Returns `program` with this server's URL and certificate authority.
    pub fn configure_program(&self, program: &Program) -> Program {
        let ca_file = self.ca_file.as_ref().map(|path| format!("redis.ca_file = '{path}'"));
        program.with_env("REDIS_URL", &self.url).with_config(&ca_file.unwrap_or_default())
    }

    /// Connects to the first running primary. Unless this is a Cluster, that node has every key.
    pub async fn connect(&self) -> MultiplexedConnection {
        self.connect_to_primaries().await.into_iter().next().expect("no primary is running")
    }

    /// Runs a command on the primary that has its key.
    pub async fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        for mut connection in self.connect_to_primaries().await {
            match redis::cmd(command[0]).arg(&command[1..]).query_async(&mut connection).await {
                // A node that has just restarted reports CLUSTERDOWN for two seconds, also for the keys of others.
                Err(error) if matches!(error.code(), Some("MOVED" | "CLUSTERDOWN")) => {}
                result => return result.unwrap_or_else(|error| panic!("{command:?}: {error}")),
            }
        }
        panic!("no running primary accepts {command:?}")
    }

    /// Runs a command whose arguments are separated by spaces.
    pub async fn execute(&self, line: &str) {
        self.query::<()>(&line.split(' ').collect::<Vec<_>>()).await;
    }

    pub async fn get_counter(&self, key: &str) -> Option<i64> {
        self.query(&["GET", key]).await
    }

    pub async fn wait_for_counter(&self, key: &str, expected: i64) {
        wait_until_equal(key, async || self.get_counter(key).await, Some(expected)).await;
    }

    /// Returns the members of a set, sorted.
    pub async fn list_members(&self, key: &str) -> Vec<String> {
        let mut members: Vec<String> = self.query(&["SMEMBERS", key]).await;
        members.sort();
        members
    }

    async fn connect_to_primaries(&self) -> Vec<MultiplexedConnection> {
        let mut primaries = Vec::new();
        for url in self.server.get_property("nodes").split(',') {
            if let Ok(mut connection) = self.connect_to_node(url).await
                && let Ok(Role::Primary { .. }) = redis::cmd("ROLE").query_async(&mut connection).await
            {
                primaries.push(connection);
            }
        }
        primaries
    }

    async fn connect_to_node(&self, url: &str) -> RedisResult<MultiplexedConnection> {
        let client = match &self.ca_file {
            Some(path) => {
                Client::build_with_tls(url, TlsCertificates { client_tls: None, root_cert: Some(std::fs::read(path)?) })
            }
            None => Client::open(url),
        };
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        client?.get_multiplexed_async_connection_with_config(&config).await
    }
}
