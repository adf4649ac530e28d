//! A virtual host for one test, and a plain AMQP client in it.

use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::{Channel, Confirmation, Connection};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{Message, Server, http_client, unique_name, wait_for_value, wait_until_equal, with_timeout};

pub const EXCHANGE: &str = "order-event-exchange";
pub const CREATE_KEY: &str = "order.create.order";
pub const RELEASE_KEY: &str = "order.release.order";
pub const DELAY_QUEUE: &str = "order.delay.queue";
pub const WATCH_QUEUE: &str = "order.watch.queue";
pub const RELEASE_QUEUE: &str = "order.release.order.queue";

pub struct Broker {
    pub vhost: String,
    /// Connection URL with all permissions.
    pub url: String,
    management_url: String,
    cached_channel: Mutex<Option<(Connection, Channel)>>,
}

impl Broker {
    pub async fn create() -> Self {
        Self::create_on(&Server::get_shared("rabbitmq").await).await
    }

    pub async fn create_on(server: &Server) -> Self {
        let vhost = unique_name();
        let broker = Self {
            url: format!("{}/{vhost}", server.get_property("url")),
            management_url: server.get_property("management").to_owned(),
            vhost,
            cached_channel: Mutex::default(),
        };
        broker.put("vhosts/{vhost}", json!({})).await;
        let all = json!({"configure": ".*", "write": ".*", "read": ".*"});
        broker.put("permissions/{vhost}/admin", all).await;
        broker
    }

    /// Returns an open channel in confirm mode, reconnecting if necessary, for example after a server restart.
    pub async fn get_channel(&self) -> Channel {
        let mut cached_channel = self.cached_channel.lock().await;
        if let Some((_, channel)) = &*cached_channel
            && channel.status().connected()
        {
            return channel.clone();
        }
        let connecting = Connection::connect(&self.url, Default::default());
        let connection = with_timeout("the broker", connecting).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        cached_channel.insert((connection, channel)).1.clone()
    }

    pub async fn publish(&self, message: Message) {
        self.publish_all([message]).await;
    }

    /// Publishes in order, and returns once each message is in a queue.
    pub async fn publish_all(&self, messages: impl IntoIterator<Item = Message>) {
        let channel = self.get_channel().await;
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let mut confirms = Vec::new();
        for message in messages {
            let (exchange, key) = (message.exchange.into(), message.routing_key.into());
            let sent = channel.basic_publish(exchange, key, options, &message.body, message.properties);
            confirms.push(sent.await.unwrap());
        }
        for confirm in confirms {
            let confirmation = with_timeout("a confirm", confirm).await.unwrap();
            assert_eq!(confirmation, Confirmation::Ack(None));
        }
    }

    /// Waits for the next message in a queue, and removes it.
    pub async fn wait_for_message(&self, queue: &str) -> Delivery {
        let description = format!("a message in {queue}");
        wait_for_value(&description, async || self.try_get_message(queue).await).await
    }

    pub async fn try_get_message(&self, queue: &str) -> Option<Delivery> {
        let channel = self.get_channel().await;
        let message = channel.basic_get(queue.into(), BasicGetOptions { no_ack: true });
        Some(message.await.unwrap()?.delivery)
    }

    /// Returns the number of ready messages, which excludes delivered but unacknowledged ones.
    pub async fn get_queue_depth(&self, queue: &str) -> u32 {
        self.inspect_queue(queue).await.message_count()
    }

    pub async fn count_consumers(&self, queue: &str) -> u32 {
        self.inspect_queue(queue).await.consumer_count()
    }

    async fn inspect_queue(&self, queue: &str) -> lapin::Queue {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let channel = self.get_channel().await;
        let declared = channel.queue_declare(queue.into(), options, Default::default());
        declared.await.unwrap()
    }

    pub async fn wait_until_empty(&self, queue: &str) {
        let description = format!("the depth of {queue}");
        wait_until_equal(&description, async || self.get_queue_depth(queue).await, 0).await;
    }

    /// Sets a policy on the delay queue. Policies are not visible over AMQP.
    pub async fn set_delay_policy(&self, definition: Value) {
        let policy = json!({"pattern": DELAY_QUEUE, "apply-to": "queues", "definition": definition});
        self.put("policies/{vhost}/delay", policy).await;
    }

    /// Creates an account with these permission patterns, and returns its URL.
    pub async fn create_account(&self, configure: &str, write: &str, read: &str) -> String {
        let user = unique_name();
        self.put(&format!("users/{user}"), json!({"password": user, "tags": ""})).await;
        let permissions = json!({"configure": configure, "write": write, "read": read});
        self.put(&format!("permissions/{{vhost}}/{user}"), permissions).await;
        super::with_credentials(&self.url, &user)
    }

    pub async fn purge(&self, queue: &str) {
        let path = format!("queues/{{vhost}}/{queue}/contents");
        self.call_api(Method::DELETE, &path, Value::Null).await;
    }

    /// Declares a durable exchange, and fails if it exists with other properties.
    pub async fn declare_exchange(&self, name: &str, kind: &str) {
        let exchange = json!({"type": kind, "durable": true});
        self.put(&format!("exchanges/{{vhost}}/{name}"), exchange).await;
    }

    /// Declares a durable queue, and fails if it exists with other arguments.
    pub async fn declare_queue(&self, name: &str, arguments: Value) {
        let queue = json!({"durable": true, "arguments": arguments});
        self.put(&format!("queues/{{vhost}}/{name}"), queue).await;
    }

    pub async fn bind(&self, queue: &str, exchange: &str, routing_key: &str) {
        let path = format!("bindings/{{vhost}}/e/{exchange}/q/{queue}");
        self.call_api(Method::POST, &path, json!({"routing_key": routing_key})).await;
    }

    /// Declares a queue named `routing_key`, and binds it to `exchange` with that key.
    pub async fn subscribe(&self, exchange: &str, routing_key: &str) {
        self.declare_queue(routing_key, json!({})).await;
        self.bind(routing_key, exchange, routing_key).await;
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call_api(Method::GET, path, Value::Null).await
    }

    pub async fn put(&self, path: &str, body: Value) {
        self.call_api(Method::PUT, path, body).await;
    }

    /// Calls the management API. In `path`, `{vhost}` stands for this virtual host.
    pub async fn call_api(&self, method: Method, path: &str, body: Value) -> Value {
        let mut request = http_client().request(method, self.api_url(path));
        if !body.is_null() {
            request = request.json(&body);
        }
        let response = request.send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(status.is_success(), "{path}: {status} {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn api_url(&self, path: &str) -> String {
        let path = path.replace("{vhost}", &self.vhost);
        format!("{}/api/{path}", self.management_url)
    }
}

impl Drop for Broker {
    /// Deletes the virtual host: idle quorum queues use CPU, and a test run creates hundreds of them.
    fn drop(&mut self) {
        let request = http_client().delete(self.api_url("vhosts/{vhost}"));
        std::thread::spawn(move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().unwrap();
            // A dedicated server may have stopped already.
            let _ = runtime.block_on(async { request.send().await });
        });
    }
}
