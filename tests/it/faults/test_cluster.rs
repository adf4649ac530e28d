//! The servers and workers of one run. Each worker has its own database account and its own proxies.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use serde_json::Value;
use url::Url;

use super::history::{History, INITIAL_STOCK, SKU_COUNT, format_sku};
use super::plan::{Plan, WORKER_COUNT};
use super::redis;
use super::snapshot::DatabaseSnapshot;
use super::webhook::WebhookEndpoint;
use crate::harness::{Database, Engine, MINUTE, Program, Proxy, Redis, SECOND, Server, Session, Worker, http_client};

/// The timeout for conditions that concurrent faults may delay.
pub const FAULT_TIMEOUT: i64 = 5 * MINUTE;

pub struct TestCluster {
    pub plan: Plan,
    pub db: Database,
    pub database: Server,
    pub broker: Server,
    pub redis: Redis,
    /// All workers connect through it, since any of them may claim an entry.
    pub redis_proxy: Proxy,
    pub webhook: WebhookEndpoint,
    pub history: RefCell<History>,
    /// The database's time, and an instant just after it was read.
    epoch: (i64, Instant),
}

/// One worker's account and proxies, which outlive restarts of its process.
pub struct WorkerSlot {
    pub account: String,
    pub worker: Worker,
    pub program: Program,
    pub database_proxy: Proxy,
    /// One for each node.
    pub broker_proxies: Vec<Proxy>,
}

impl TestCluster {
    pub async fn new(plan: Plan) -> Self {
        let rabbitmq = format!("rabbitmq --version {} {}", plan.rabbitmq, if plan.cluster { "--cluster" } else { "" });
        // Breaks a deadlock: setting `read_only` waits for a statement that waits for a row lock, whose holder waits
        // for `read_only`.
        let database_arguments =
            plan.engine.name().to_owned() + plan.engine.select_by_dialect("", " --lock-timeout 6", "");
        let (database, broker, redis) = tokio::join!(
            Server::start_dedicated(&database_arguments),
            Server::start_dedicated(&rabbitmq),
            Redis::start("redis")
        );
        let db = Database::create_on(plan.engine, &database).await;
        Program::new(&db.url, None).run("migrate").await;
        db.execute("ALTER TABLE orders ADD generation integer NOT NULL DEFAULT 0").await;
        let stock: Vec<_> = (0..SKU_COUNT).map(|index| format!("('{}', {INITIAL_STOCK})", format_sku(index))).collect();
        db.execute(&format!("INSERT INTO inventory (sku, available) VALUES {}", stock.join(", "))).await;
        DatabaseSnapshot::install(&db).await;
        redis::create_counters(&redis).await;
        let (redis_proxy, webhook) = (Proxy::start(&redis.url).await, WebhookEndpoint::start().await);
        let epoch = (db.now_ms().await, Instant::now());
        Self { plan, db, database, broker, redis, redis_proxy, webhook, history: RefCell::default(), epoch }
    }

    /// Returns a program with the Redis actions and the webhook, which every process that releases orders needs.
    pub fn build_program(&self, database_url: &str, amqp_url: &str) -> Program {
        let program = Program::new(database_url, Some(amqp_url)).with_env("REDIS_URL", &self.redis_proxy.url);
        program.with_config(redis::ACTIONS).with_config(&self.webhook.format_settings())
    }

    /// Estimates the database's time, never ahead of it. Works while the database is down.
    pub fn now(&self) -> i64 {
        self.epoch.0 + self.epoch.1.elapsed().as_millis() as i64
    }

    /// The AMQP URL of each node.
    pub fn get_node_urls(&self) -> Vec<String> {
        self.broker.get_property("url").split(',').map(|url| format!("{url}/%2f")).collect()
    }

    /// Creates a database account, by which the audit trigger identifies who changed an order. Returns its URL.
    pub async fn create_account(&self, name: &str) -> String {
        let mut url = Url::parse(&self.db.url).unwrap();
        let password = url.password().unwrap();
        let create = match self.plan.engine {
            Engine::Postgres => {
                format!("SET scram_iterations = 1; CREATE ROLE {name} SUPERUSER LOGIN PASSWORD '{password}'")
            }
            _ => format!("CREATE USER {name} IDENTIFIED BY '{password}'; GRANT ALL ON {}.* TO {name}", self.db.name),
        };
        self.db.execute(&create).await;
        url.set_username(name).unwrap();
        // Some faults match on the plaintext traffic, so TLS is disabled.
        url.set_query(Some(self.plan.engine.select_by_dialect("sslmode=disable", "ssl-mode=disabled", "")));
        url.into()
    }

    /// Runs `sql` on a new connection. Returns an error if the database is down.
    pub async fn try_query_rows(&self, sql: &str) -> sqlx::Result<Vec<Vec<String>>> {
        Session::connect(&self.db.url).await?.try_query_rows(sql).await
    }

    /// Reads from one node's management API.
    pub async fn get_management_api(&self, node: usize, path: &str) -> Option<Value> {
        let api = self.broker.get_property("management").split(',').nth(node)?;
        let response = with_timeout(10 * SECOND, http_client().get(format!("{api}/api/{path}")).send()).await?;
        response.ok()?.error_for_status().ok()?.json().await.ok()
    }

    pub async fn start_workers(&self) -> Vec<WorkerSlot> {
        let mut slots = Vec::new();
        for index in 0..WORKER_COUNT {
            let account = format!("worker{index}");
            let database_proxy = Proxy::start(&self.create_account(&account).await).await;
            let mut broker_proxies = Vec::new();
            for node in self.get_node_urls() {
                broker_proxies.push(Proxy::start(&node).await);
            }
            let nodes: Vec<_> = broker_proxies.iter().map(|proxy| proxy.url.as_str()).collect();
            // An outage that was mistaken for an order's own failure would soon park the order.
            let settings = format!("broker.queue_type = '{}'\nrelease.park_after = '1s'", self.plan.queues);
            let program = self.build_program(&database_proxy.url, &nodes.join(",")).with_config(&settings);
            // After a restart, a classic queue on 3.x dead-letters a message without saying what its TTL was.
            let program = program.with_config("release.default_window = '10s'");
            slots.push(WorkerSlot {
                account,
                worker: program.start_worker().await,
                program,
                database_proxy,
                broker_proxies,
            });
        }
        slots
    }
}

pub async fn sleep_ms(ms: i64) {
    tokio::time::sleep(Duration::from_millis(ms.max(0) as u64)).await;
}

/// Returns the output of `future`, or `None` after `timeout_ms`.
pub async fn with_timeout<T>(timeout_ms: i64, future: impl Future<Output = T>) -> Option<T> {
    tokio::time::timeout(Duration::from_millis(timeout_ms as u64), future).await.ok()
}

/// Calls `probe` until it returns `Some`. Returns `None` after `timeout_ms`.
pub async fn poll_until<T>(timeout_ms: i64, mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    with_timeout(timeout_ms, async {
        loop {
            match probe().await {
                Some(value) => return value,
                None => sleep_ms(200).await,
            }
        }
    })
    .await
}
