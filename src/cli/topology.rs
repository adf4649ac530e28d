//! `topology`.

use serde_json::{Value, json};

use super::output::{self, format_count};
use super::{Context, Outcome};
use crate::Error;
use crate::amqp::inspect::Presence;
use crate::amqp::ownership::{self, Owner};
use crate::amqp::topology::Topology;
use crate::amqp::{self, Broker, REQUEST_TIMEOUT, capabilities};
use crate::error::with_timeout;
use crate::ingest::installation::find_installation;

const UNKNOWN: &str = "unknown, because this account may not inspect it";

#[derive(clap::Args)]
pub struct Args {
    /// Create what is missing. Nothing that exists is changed
    #[arg(long)]
    apply: bool,
    /// Make this database the owner of queues that belong to another installation
    #[arg(long, requires = "apply")]
    take_over: bool,
    /// Print RabbitMQ definitions for an empty virtual host. It does not connect
    #[arg(long, conflicts_with_all = ["apply", "take_over"])]
    definitions: bool,
}

pub async fn run(Context { config, output }: Context, args: Args) -> Outcome {
    let broker = Broker::new(&config)?;
    let exchange_type = config.broker.exchange_type.to_string();
    if args.definitions {
        let definitions =
            build_definitions(&Topology::from_config(&config), &exchange_type, &broker.addresses[0].vhost);
        return output::print_text(&format!("{definitions:#}\n")).map(|()| true);
    }
    let installation = match find_installation(&config).await {
        Ok(None) if args.take_over => {
            return Err(Error::Config(
                "--take-over needs the worker's tables. Run `order-release migrate` first".into(),
            )
            .into());
        }
        Err(error) if args.take_over => return Err(error.into()),
        // The queues can be shown and created without a database.
        result => result.ok().flatten(),
    };
    let connection = broker.connect("topology").await?;
    let inspect = async {
        let mut topology = capabilities::inspect_supported(&broker, &connection, &config).await?;
        if args.take_over {
            ownership::clear_owner(&connection, &config).await?;
        }
        if args.apply {
            if let Some(installation) = &installation {
                ownership::claim_queues(&connection, &config, installation).await?;
            }
            topology.apply(&connection, &config).await?;
            topology = Topology::inspect(&connection, &config).await?;
        }
        let owner = ownership::find_owner(&connection, &config.broker.release_queue, installation.as_ref()).await?;
        Ok((topology, owner))
    };
    let (topology, owner) = with_timeout(REQUEST_TIMEOUT, "broker", inspect).await?;
    amqp::close_connection(&connection).await;

    let (mut lines, mut exchanges, mut queues) = (Vec::new(), Vec::new(), Vec::new());
    for (name, presence) in &topology.exchanges {
        let state = match presence {
            Presence::Missing => format!("missing, to be created as {exchange_type}"),
            Presence::Unknown => UNKNOWN.into(),
            Presence::Exists(()) => "exists".into(),
        };
        lines.push(format!("exchange {name}: {state}"));
        exchanges.push(json!({ "name": name, "exists": presence.exists() }));
    }
    for queue in &topology.queues {
        let arguments = queue.get_actual_arguments();
        let state = match &queue.presence {
            Presence::Missing => "missing".into(),
            Presence::Unknown => UNKNOWN.into(),
            Presence::Exists(queue) => {
                format!(
                    "exists, with {} and {}",
                    format_count(queue.message_count, "message"),
                    format_count(queue.consumer_count, "consumer")
                )
            }
        };
        lines.push(format!("{} queue {}: {state}", queue.role, queue.name));
        lines.push(format!("    needs a binding to {} with key {}", queue.exchange, queue.routing_key));
        lines.push(format!(
            "    arguments: {}",
            arguments.map_or("not visible to this account".into(), |table| json!(table).to_string())
        ));
        queues.push(json!({
            "name": queue.name, "role": queue.role, "exists": queue.presence.exists(),
            "exchange": queue.exchange, "routing_key": queue.routing_key, "arguments": arguments,
        }));
    }
    let owner = match (owner, installation) {
        (Owner::This, Some(owner)) | (Owner::Other(Some(owner)), _) => owner.to_string(),
        (Owner::Unrecorded, _) => {
            "none recorded. `run` or `topology --apply` records it, given the worker's tables".into()
        }
        _ => UNKNOWN.into(),
    };
    lines.push(format!("owner: {owner}"));
    output.print_report(&json!({ "exchanges": exchanges, "queues": queues }), lines).map(|()| true)
}

fn build_definitions(topology: &Topology<'_>, exchange_type: &str, vhost: &str) -> Value {
    let exchanges = topology.exchanges.iter().map(|(name, _)| {
        json!({ "vhost": vhost, "name": name, "type": exchange_type, "durable": true, "auto_delete": false, "internal": false, "arguments": {} })
    });
    let queues = topology.queues.iter().map(|queue| {
        json!({ "vhost": vhost, "name": queue.name, "durable": true, "auto_delete": false, "arguments": queue.arguments })
    });
    let bindings = topology.queues.iter().map(|queue| {
        json!({
            "vhost": vhost, "source": queue.exchange, "destination": queue.name,
            "destination_type": "queue", "routing_key": queue.routing_key, "arguments": {},
        })
    });
    json!({ "exchanges": Value::from_iter(exchanges), "queues": Value::from_iter(queues), "bindings": Value::from_iter(bindings) })
}
