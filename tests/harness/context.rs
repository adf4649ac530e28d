//! Per-test fixture: a database, a virtual host, and a [`Program`] configured for both.

use serde_json::Value;

use super::{Broker, Database, EXCHANGE, Engine, Message, Program, Worker, wait_for_value};

const EVENT_KEY: &str = "order.released";

pub struct TestContext {
    pub db: Database,
    pub program: Program,
    broker: Option<Broker>,
}

impl TestContext {
    /// Creates a context with the built-in tables, in which SKUs A and B each have 10 units available.
    pub async fn new(engine: Engine) -> Self {
        Self::empty(engine).await.with_builtin_tables().await
    }

    /// Like [`Self::new`], in single-machine mode.
    pub async fn without_broker(engine: Engine) -> Self {
        let context = Self::from_parts(Database::create(engine).await, None);
        context.with_builtin_tables().await
    }

    /// Creates a context with no tables and no queues.
    pub async fn empty(engine: Engine) -> Self {
        let (db, broker) = tokio::join!(Database::create(engine), Broker::create());
        Self::from_parts(db, Some(broker))
    }

    /// Creates a context from an existing database and broker, such as those on dedicated servers.
    pub fn from_parts(db: Database, broker: Option<Broker>) -> Self {
        let amqp_url = broker.as_ref().map(|broker| broker.url.as_str());
        Self { program: Program::new(&db.url, amqp_url), db, broker }
    }

    /// Runs `migrate`, inserts the initial stock, and installs the audit trigger.
    pub async fn with_builtin_tables(self) -> Self {
        self.program.run("migrate").await;
        let stock = "INSERT INTO inventory (sku, available) VALUES ('A', 10), ('B', 10)";
        self.db.execute(stock).await;
        let cancelled = "NEW.status = 'cancelled'";
        self.db.install_audit_trigger("orders", "NEW.id", cancelled).await;
        self
    }

    /// Merges TOML into the configuration of every later worker and command.
    pub fn with_config(mut self, toml: &str) -> Self {
        self.program = self.program.with_config(toml);
        self
    }

    pub fn broker(&self) -> &Broker {
        self.broker.as_ref().expect("this test context has no broker")
    }

    pub async fn start_worker(&self) -> Worker {
        self.program.start_worker().await
    }

    /// Publishes the order-created message, and returns the earliest time at which `ttl` can expire.
    pub async fn publish_order_created(&self, id: &str, ttl: i64) -> i64 {
        let deadline = self.db.now_ms().await + ttl;
        self.broker().publish(Message::created(id).with_ttl(ttl)).await;
        deadline
    }

    /// Inserts an order for 2 units of SKU A, publishes its message, and returns its earliest deadline.
    pub async fn create_order(&self, id: &str, ttl: i64) -> i64 {
        self.db.insert_order(id, &[("A", 2)]).await;
        self.publish_order_created(id, ttl).await
    }

    /// Binds a queue that collects release events for [`Self::wait_for_event`].
    pub async fn subscribe_to_events(&self) {
        self.broker().declare_exchange(EXCHANGE, "topic").await;
        self.broker().subscribe(EXCHANGE, EVENT_KEY).await;
    }

    /// Waits for the next release event and returns its body.
    pub async fn wait_for_event(&self) -> Value {
        wait_for_value("an event", async || self.try_get_event().await).await
    }

    pub async fn try_get_event(&self) -> Option<Value> {
        let delivery = self.broker().try_get_message(EVENT_KEY).await?;
        let event: Value = serde_json::from_slice(&delivery.data).unwrap();
        let message_id = delivery.properties.message_id().as_ref().unwrap();
        assert_eq!(event["event_id"], message_id.as_str());
        Some(event)
    }

    /// Waits until `parked list` has `at_least` entries, and returns all of them.
    pub async fn wait_for_parked(&self, at_least: usize) -> Vec<Value> {
        wait_for_value(&format!("{at_least} parked entries"), async || {
            let list = self.program.run_json("parked list").await;
            let entries = list.as_array().unwrap();
            (entries.len() >= at_least).then(|| entries.clone())
        })
        .await
    }

    /// Returns the `detail` of each of the order's log entries of `kind`, such as `released`.
    pub async fn get_log_details(&self, id: &str, kind: &str) -> Vec<Value> {
        let order = self.program.run_json(&format!("order show {id}")).await;
        let entries = order["log"].as_array().unwrap().iter();
        let entries = entries.filter(|entry| entry["kind"] == kind);
        entries.map(|entry| entry["detail"].clone()).collect()
    }

    /// Waits until the order's timer has a `due_at`, and returns it in milliseconds.
    pub async fn wait_for_due_time(&self, id: &str) -> i64 {
        let sql = format!("SELECT due_at FROM order_release_timers WHERE order_id = '{id}'");
        let micros: i64 = wait_for_value(&format!("a due time for {id}"), async || {
            self.db.query_lines(&sql).await.first()?.parse().ok()
        })
        .await;
        micros / 1000
    }
}
