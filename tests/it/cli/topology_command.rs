//! `topology` shows, creates or prints the queues and exchanges that the worker needs, and adopts existing ones.

use lapin::options::QueueDeclareOptions;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

async fn create_context(server: &Server) -> TestContext {
    TestContext::from_parts(Database::create(Engine::Sqlite).await, Some(Broker::create_on(server).await))
        .with_builtin_tables()
        .await
}

/// One field of the release queue, the delay queue and the watch queue, as `topology` reports it.
fn get_queue_fields(report: &Value, field: &str) -> Value {
    report["queues"].as_array().unwrap().iter().map(|queue| queue[field].clone()).collect()
}

/// Publishes with no worker running, so that only the queues and their bindings can deliver both copies.
async fn assert_dead_letters_arrive(context: &TestContext) {
    let deadline = context.create_order("A1", 100).await;
    wait_until_equal("the dead letters", async || context.broker().get_queue_depth(RELEASE_QUEUE).await, 2).await;
    let _worker = context.start_worker().await;
    context.db.assert_released_after("A1", deadline).await;
}

async fn show_creates_nothing_and_apply_creates_what_was_shown(server: &Server) {
    let context = create_context(server).await;
    let expected = context.program.run_json("topology").await;
    assert_eq!(get_queue_fields(&expected, "exists"), json!([false, false, false]));
    assert!(context.program.run("topology").await.stdout.contains("watch queue order.watch.queue: missing"));
    assert_eq!(context.broker().get("queues/{vhost}").await, json!([]));

    for _ in 0..2 {
        let applied = context.program.run_json("topology --apply").await;
        assert_eq!(get_queue_fields(&applied, "exists"), json!([true, true, true]));
        assert_eq!(get_queue_fields(&applied, "arguments"), get_queue_fields(&expected, "arguments"));
    }
    assert_dead_letters_arrive(&context).await;
}

async fn imported_definitions_are_adopted_as_the_workers_own(server: &Server) {
    let context = create_context(server).await;
    let expected = context.program.run_json("topology").await;
    let definitions = context.program.run("topology --definitions").await.json();
    context.broker().call_api(Method::POST, "definitions", definitions).await;

    let found = context.program.run_json("topology").await;
    assert_eq!(get_queue_fields(&found, "exists"), json!([true, true, true]));
    assert_eq!(get_queue_fields(&found, "arguments"), get_queue_fields(&expected, "arguments"));
    assert_dead_letters_arrive(&context).await;
}

async fn missing_release_queue_takes_the_type_of_the_shops_delay_queue(server: &Server) {
    for (declared, configured, expected) in
        [(Some("quorum"), "classic", "quorum"), (Some("classic"), "quorum", "classic"), (None, "quorum", "classic")]
    {
        let context = create_context(server).await.with_config(&format!("broker.queue_type = '{configured}'"));
        let mut arguments = json!({
            "x-dead-letter-exchange": EXCHANGE, "x-dead-letter-routing-key": RELEASE_KEY, "x-max-length": 5000,
        });
        if let Some(declared) = declared {
            arguments["x-queue-type"] = declared.into();
        }
        context.broker().declare_queue(DELAY_QUEUE, arguments.clone()).await;

        let applied = context.program.run_json("topology --apply").await;
        assert_eq!(get_queue_fields(&applied, "arguments")[1]["x-max-length"], 5000, "{applied:#}");
        assert_eq!(context.broker().get(&format!("queues/{{vhost}}/{RELEASE_QUEUE}")).await["type"], expected);
        // The shop can still declare its queue.
        context.broker().declare_queue(DELAY_QUEUE, arguments).await;
        context.program.run("doctor").await;
        assert_dead_letters_arrive(&context).await;
    }
}

async fn run_topology_checks(server: &Server) {
    show_creates_nothing_and_apply_creates_what_was_shown(server).await;
    imported_definitions_are_adopted_as_the_workers_own(server).await;
    missing_release_queue_takes_the_type_of_the_shops_delay_queue(server).await;
}

#[tokio::test]
async fn on_the_newest_broker() {
    run_topology_checks(&Server::get_shared("rabbitmq").await).await;
}

#[tokio::test]
async fn on_the_oldest_broker_with_quorum_ttls() {
    run_topology_checks(&Server::start_dedicated("rabbitmq --version 3.10").await).await;
}

#[tokio::test]
async fn rabbitmq_3_9_runs_with_classic_queues_and_refuses_quorum_queues() {
    const FIX: &str = "set broker.queue_type = \"classic\"";
    let server = Server::start_dedicated("rabbitmq --version 3.9").await;
    let context = create_context(&server).await;
    for command in ["run", "topology", "topology --apply"] {
        context.program.try_run(command).await.assert_failed(2, FIX);
    }
    let report = context.program.try_run("doctor").await;
    assert!(report.stdout.contains(FIX) && report.stdout.contains("connected to RabbitMQ 3.9"), "{}", report.stdout);
    assert_eq!(context.broker().get("queues/{vhost}").await, json!([]));
    let exchanges = context.broker().get("exchanges/{vhost}").await;
    assert!(!exchanges.to_string().contains("order"), "{exchanges}");

    let context = context.with_config("broker.queue_type = 'classic'");
    context.program.run("topology --apply").await;
    context.program.run("doctor").await;
    assert_dead_letters_arrive(&context).await;

    // A quorum release queue needs quorum queues that dead-letter to it, whatever the setting.
    let context = create_context(&server).await.with_config("broker.queue_type = 'classic'");
    context.broker().declare_queue(RELEASE_QUEUE, json!({"x-queue-type": "quorum"})).await;
    context.program.try_run("run").await.assert_failed(2, &format!("replace {RELEASE_QUEUE} with a classic queue"));
}

#[tokio::test]
async fn queue_without_a_declared_type_has_the_virtual_hosts_default() {
    let context =
        TestContext::new(Engine::Sqlite).await.with_config("broker = { queue_type = 'classic', shop_queues = {} }");
    context.broker().put("vhosts/{vhost}", json!({"default_queue_type": "quorum"})).await;

    let applied = context.program.run_json("topology --apply").await;

    for arguments in get_queue_fields(&applied, "arguments").as_array().unwrap() {
        assert_eq!(arguments["x-queue-type"], "quorum", "{applied:#}");
    }
    // The shop can still declare its queue.
    context
        .broker()
        .get_channel()
        .await
        .queue_declare(RELEASE_QUEUE.into(), QueueDeclareOptions::durable(), Default::default())
        .await
        .unwrap();
    let report = context.program.run("doctor").await.stdout;
    assert!(
        report.contains("order.release.order.queue is a quorum queue") && report.contains("delivery-limit"),
        "{report}"
    );
}

#[tokio::test]
async fn classic_queue_is_recognized_after_the_default_became_quorum() {
    let context = TestContext::new(Engine::Sqlite).await.with_config("broker.shop_queues = {}");
    context.program.run("topology --apply").await;
    context.broker().put("vhosts/{vhost}", json!({"default_queue_type": "quorum"})).await;

    assert_eq!(
        get_queue_fields(&context.program.run_json("topology").await, "arguments")[0]["x-queue-type"],
        "classic"
    );
}

/// Starts a proxy that clears the `passive` flag of declarations, and returns its URL. The broker then checks them
/// against the configure permission, as RabbitMQ 4.2.6 does for passive ones.
async fn start_permission_checking_proxy(broker_url: &str) -> String {
    let mut url = url::Url::parse(broker_url).unwrap();
    let broker_port = url.port().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    let forward_connection = async move |mut client: TcpStream| -> std::io::Result<u64> {
        let mut server = TcpStream::connect(("127.0.0.1", broker_port)).await?;
        let ((mut client_reader, mut client_writer), (mut server_reader, mut server_writer)) =
            (client.split(), server.split());
        let forward_requests = async {
            tokio::io::copy(&mut (&mut client_reader).take(8), &mut server_writer).await?;
            loop {
                let mut frame = vec![0; 7];
                client_reader.read_exact(&mut frame).await?;
                frame.resize(8 + u32::from_be_bytes(frame[3..].try_into().unwrap()) as usize, 0);
                client_reader.read_exact(&mut frame[7..]).await?;
                // The flags follow the name in queue.declare, and the name and type in exchange.declare.
                if let [1, _, _, _, _, _, _, 0, class @ (40 | 50), 0, 10, ..] = frame[..] {
                    let string_count = if class == 40 { 2 } else { 1 };
                    let flags_index = (0..string_count).fold(13, |index, _| index + 1 + usize::from(frame[index]));
                    frame[flags_index] &= !1;
                }
                server_writer.write_all(&frame).await?;
            }
        };
        tokio::select! {
            result = forward_requests => result,
            result = tokio::io::copy(&mut server_reader, &mut client_writer) => result,
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move { forward_connection(client).await });
        }
    });
    url.into()
}

#[tokio::test]
async fn refused_passive_declaration_is_reported_as_unknown() {
    let context = TestContext::new(Engine::Sqlite).await;
    context.program.run("topology --apply").await;
    let url = context.broker().create_account("^$", "^order-event-exchange$", r"^order\..*\.queue$").await;
    let program = context.program.with_env("AMQP_URL", &start_permission_checking_proxy(&url).await);

    let report = program.run_json("topology").await;
    assert_eq!(get_queue_fields(&report, "exists"), json!([null, null, null]));
    assert_eq!(report["exchanges"][0]["exists"], Value::Null);
    for command in ["topology", "doctor"] {
        let text = program.run(command).await.stdout;
        assert!(text.contains("unknown") && !text.contains("0 consumers"), "{text}");
    }

    let _worker = program.start_worker().await;
    let deadline = context.create_order("A1", 100).await;
    context.db.assert_released_after("A1", deadline).await;
}

#[tokio::test]
async fn deadline_survives_the_default_delivery_limit_of_the_shops_release_queue() {
    let context =
        TestContext::new(Engine::Sqlite).await.with_config("broker.shop_queues.delay_arguments.x-message-ttl = 1000");
    context.broker().put("vhosts/{vhost}", json!({"default_queue_type": "quorum"})).await;
    context.program.run("topology --apply").await;
    context.db.insert_order("A1", &[("A", 2)]).await;
    let deadline = context.db.now_ms().await + SECOND;
    context.broker().publish(Message::created("A1")).await;

    // The consumer crashes with the dead letter until the broker drops it.
    for _ in 0..21 {
        let channel = context.broker().get_channel().await;
        let get_message = async || channel.basic_get(RELEASE_QUEUE.into(), Default::default()).await.unwrap();
        wait_for_value("the dead letter", get_message).await;
        channel.close(200, "crashed".into()).await.unwrap();
    }
    context.broker().wait_until_empty(RELEASE_QUEUE).await;
    let worker = context.start_worker().await;

    context.db.assert_released_after("A1", deadline).await;
    assert_eq!(worker.count_evaluations(&["dead_letter"]).await, 0);
}
