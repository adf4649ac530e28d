//! Checks the broker's version, and that the queues route an order's message to the worker.

use crate::admin::findings::{Findings, Level};
use crate::amqp::inspect::Presence;
use crate::amqp::ownership::{self, Owner};
use crate::amqp::topology::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, Queue, Role, TTL, Topology};
use crate::amqp::{self, Broker, REQUEST_TIMEOUT, capabilities};
use crate::config::{QueueType, Scalar};
use crate::error::with_timeout;
use crate::ingest::installation::find_installation;
use crate::text::parse_version;
use crate::{Config, Result};

const MIN_VERSION: (u32, u32) = (3, 9);
const SUBJECT: &str = "queues";

pub async fn check_broker(findings: &mut Findings, config: &Config) -> Result<()> {
    let broker = Broker::new(config)?;
    let connection = broker.connect("doctor").await?;
    check_versions(findings, &broker).await;
    let inspect = async {
        if !config.is_shadow() {
            check_owner(findings, &connection, config).await?;
        }
        let topology = Topology::inspect(&connection, config).await?;
        if let Some(unsupported) = capabilities::find_unsupported(&broker, &topology).await? {
            findings.add(Level::Problem, SUBJECT, unsupported.message, unsupported.fix);
        }
        Ok(topology)
    };
    let topology = with_timeout(REQUEST_TIMEOUT, "broker", inspect).await;
    amqp::close_connection(&connection).await;
    let topology = topology?;

    if config.is_shadow() {
        check_shadow_sources(findings, &topology, config);
        return Ok(());
    }
    check_presence(findings, &topology);
    for role in [Role::Delay, Role::Watch] {
        check_dead_letters(findings, topology.get_queue(role), topology.get_queue(Role::Release));
    }
    check_delivery_limit(findings, topology.get_queue(Role::Release));
    check_window(findings, &topology, config);
    check_consumers(findings, &topology);
    let bindings = topology
        .queues
        .each_ref()
        .map(|queue| format!("{} from {} by {}", queue.name, queue.exchange, queue.routing_key));
    findings.add(
        Level::Note,
        SUBJECT,
        "AMQP does not show bindings, policies or this account's permissions, so they were not checked",
        format!(
            "`rabbitmqctl list_bindings` should show only {}. \
             `rabbitmqctl list_policies` should show no TTL, length limit or expiry for these queues",
            bindings.join(", ")
        ),
    );
    Ok(())
}

/// Shadow mode only copies the shop's messages, so the shop's consumer and missing live queues are expected.
fn check_shadow_sources(findings: &mut Findings, topology: &Topology<'_>, config: &Config) {
    let [release, delay, watch] = &topology.queues;
    let routes = [watch, release].map(|queue| format!("{} by {}", queue.exchange, queue.routing_key));
    findings
        .add_ok(SUBJECT, format!("shadow mode copies the messages of {} into queues of its own", routes.join(" and ")));
    check_dead_letters(findings, delay, release);
    check_window(findings, topology, config);
    if watch.presence.exists() == Some(true) {
        findings.add(
            Level::Note,
            SUBJECT,
            format!("{} exists. While no worker runs, its messages expire into {}", watch.name, release.name),
            "unless you are about to go live, or another installation uses it, stop the workers and delete it",
        );
    }
}

async fn check_versions(findings: &mut Findings, broker: &Broker) {
    for (address, position) in broker.addresses.iter().zip(1..) {
        let node = if broker.addresses.len() > 1 { format!("address {position}: ") } else { String::new() };
        match tokio::time::timeout(REQUEST_TIMEOUT / 3, address.fetch_version()).await {
            Ok(Ok(Some(version))) if parse_version(&version) >= MIN_VERSION => {
                findings.add_ok("broker", format!("{node}connected to RabbitMQ {version}"));
            }
            Ok(Ok(Some(version))) => findings.add(
                Level::Problem,
                "broker",
                format!("{node}RabbitMQ {version} is too old"),
                format!("upgrade it to {}.{} or newer", MIN_VERSION.0, MIN_VERSION.1),
            ),
            _ => findings.add(
                Level::Note,
                "broker",
                format!("{node}the node did not report its version"),
                "check that this node is up, and its address in broker.url (AMQP_URL)",
            ),
        }
    }
}

fn check_presence(findings: &mut Findings, topology: &Topology<'_>) {
    let create_fix = "run `order-release topology --apply`, or let `run` do it. \
                  If the shop has this under another name, set that name in [broker]";
    let report_unknown = |findings: &mut Findings, subject: String| {
        let message = format!("{subject} is unknown: the broker refused this account's passive declaration");
        findings.add(Level::Note, SUBJECT, message, "run doctor once with an account that may configure it");
    };
    for (name, presence) in &topology.exchanges {
        match presence {
            Presence::Missing => {
                findings.add(Level::Note, SUBJECT, format!("exchange {name} does not exist yet"), create_fix)
            }
            Presence::Unknown => report_unknown(findings, format!("whether exchange {name} exists")),
            Presence::Exists(()) => {}
        }
    }
    for queue @ Queue { name, presence, .. } in &topology.queues {
        match presence {
            Presence::Missing => findings.add(Level::Note, SUBJECT, format!("{name} does not exist yet"), create_fix),
            Presence::Unknown => report_unknown(findings, format!("whether {name} exists or has other consumers")),
            Presence::Exists(existing) if existing.arguments.is_some() => {
                let kind = if queue.get_type() == Some(QueueType::Quorum) { "quorum" } else { "classic" };
                findings
                    .add_ok(SUBJECT, format!("{name} is a {kind} queue. Messages ready: {}", existing.message_count));
            }
            Presence::Exists(_) => findings.add(
                Level::Note,
                SUBJECT,
                format!("the type and arguments of {name} cannot be read"),
                "run doctor once with an account that may configure the queue",
            ),
        }
    }
}

async fn check_owner(findings: &mut Findings, connection: &lapin::Connection, config: &Config) -> Result<()> {
    // The database's own checks report why it cannot be read.
    let Ok(installation) = find_installation(config).await else { return Ok(()) };
    for queue in ownership::get_consumed_queues(config) {
        match ownership::find_owner(connection, queue, installation.as_ref()).await? {
            Owner::This => findings.add_ok(SUBJECT, format!("{queue} belongs to this installation")),
            Owner::Other(owner) => {
                let message = ownership::describe_conflict(queue, owner.as_ref(), installation.as_ref());
                findings.add(Level::Problem, SUBJECT, message, ownership::CONFLICT_FIX);
            }
            Owner::Unrecorded => findings.add(
                Level::Note,
                SUBJECT,
                format!("no owner is recorded for {queue}, so a second installation would not be refused"),
                "`run` records it if its account may. Otherwise run `order-release topology --apply` as an \
                 administrator, with this database",
            ),
            Owner::Unknown => findings.add(
                Level::Note,
                SUBJECT,
                format!(
                    "the owner of {queue} is unknown, so this account would not be refused as a second installation"
                ),
                format!("grant it the configure permission on the exchanges whose names start with {queue}.owner"),
            ),
        }
    }
    Ok(())
}

fn check_delivery_limit(findings: &mut Findings, release: &Queue<'_>) {
    if release.has_delivery_limit() == Some(true) {
        findings.add(
            Level::Note,
            SUBJECT,
            format!(
                "{} drops a message at its delivery limit, 20 by default from RabbitMQ 4.0 on. \
                 A message sent directly to the release key has no timer to fall back on",
                release.name
            ),
            format!("have the shop declare it with x-delivery-limit {}, or set delivery-limit by a policy", i32::MAX),
        );
    }
}

fn check_dead_letters(findings: &mut Findings, queue: &Queue<'_>, release: &Queue<'_>) {
    let Some(arguments) = queue.presence.as_existing().and_then(|existing| existing.arguments.as_ref()) else { return };
    let name = queue.name;
    let route = [DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY].map(|argument| match arguments.get(argument) {
        Some(Scalar::String(text)) => Some(text.as_str()),
        _ => None,
    });
    let expected = [
        (DEAD_LETTER_EXCHANGE, "broker.release_exchange", release.exchange),
        (DEAD_LETTER_KEY, "broker.release_key", release.routing_key),
    ];
    // The default exchange routes to the queue whose name is the routing key.
    let is_direct = route == [Some(""), Some(&**release.name)];
    for (actual, (argument, setting, configured)) in route.into_iter().zip(expected).filter(|_| !is_direct) {
        match actual {
            Some(actual) if actual == &**configured => {}
            Some(actual) => findings.add(
                Level::Problem,
                SUBJECT,
                format!("{name} has {argument} {actual:?}, but {setting} is \"{configured}\""),
                match queue.role {
                    Role::Watch => format!("stop the workers and delete {name}. The next worker creates it again"),
                    _ => format!("set {setting} = {actual:?}"),
                },
            ),
            None => findings.add(
                Level::Note,
                SUBJECT,
                format!(
                    "{name} has no {argument}, so its dead letters reach {} only if a policy sets it",
                    release.name
                ),
                format!("check that a policy on it sets {} to \"{configured}\"", argument.trim_start_matches("x-")),
            ),
        }
    }
    let kinds = [queue, release].map(Queue::get_type);
    if kinds == [Some(QueueType::Classic), Some(QueueType::Quorum)] {
        findings.add(
            Level::Problem,
            SUBJECT,
            format!("{name} is classic and dead-letters to a quorum queue, so it loses messages that expire while the broker is down"),
            format!("make {name} a quorum queue, or {} a classic one", release.name),
        );
    }
}

/// The TTL of a delay queue that the shop declared is its payment window. Warns if `release.default_window` is shorter,
/// because that setting takes precedence.
fn check_window(findings: &mut Findings, topology: &Topology<'_>, config: &Config) {
    let delay = topology.get_queue(Role::Delay);
    let ttl = delay.get_actual_arguments().and_then(|arguments| arguments.get(TTL));
    let (Some(Scalar::Integer(ttl)), false) = (ttl, topology.owns_delay_queue()) else { return };
    let ttl = std::time::Duration::from_millis(ttl.unsigned_abs());
    let summary = format!("{} holds a message for at most {}", delay.name, humantime::format_duration(ttl));
    match config.release.default_window {
        Some(window) if window.0 < ttl => findings.add(
            Level::Note,
            SUBJECT,
            format!("{summary}, but release.default_window releases an order whose message has no TTL sooner"),
            "if the queue's TTL is the shop's payment window, set release.default_window to the same",
        ),
        _ => findings.add_ok(SUBJECT, summary),
    }
}

/// Each worker consumes both the watch queue and the release queue, so surplus consumers of the release queue are not
/// workers.
fn check_consumers(findings: &mut Findings, topology: &Topology<'_>) {
    let [release, delay, watch] = topology.queues.each_ref().map(|queue| match &queue.presence {
        Presence::Missing => Some(0),
        presence => presence.as_existing().map(|existing| existing.consumer_count),
    });
    for (role, other_count, consequence) in [
        (
            Role::Release,
            release.zip(watch).map(|(release, watch)| release.saturating_sub(watch)),
            "The shop's old consumer can release an order a second time",
        ),
        (Role::Delay, delay, "They consume messages before their TTL expires"),
    ] {
        if let Some(other_count @ 1..) = other_count {
            let message = format!(
                "{} has consumers that are not workers: {other_count}. {consequence}",
                topology.get_queue(role).name
            );
            findings.add(Level::Problem, SUBJECT, message, "remove that listener from the shop");
        }
    }
}
