//! Finds two pipelines of one process that would take each other's tables or messages, from their settings alone.

use secrecy::{ExposeSecret, SecretString};

use crate::amqp::Broker;
use crate::config::{AmqpName, ExchangeType};
use crate::pipeline::PipelineHandle;
use crate::{Config, Error, Result};

pub const SAME_TABLES: &str = "would use the same tables, since they have the same database and the same `name`. \
     Give one a `name` of its own";

/// The config key of a routing key, its exchange, and its value.
type Route<'a> = (&'static str, &'a AmqpName, &'a AmqpName);

pub fn check_pipelines(pipelines: &[PipelineHandle]) -> Result<()> {
    // A pipeline with invalid broker settings is refused when it starts.
    let brokers: Vec<_> = pipelines.iter().map(|pipeline| Broker::new(&pipeline.config).ok()).collect();
    for (index, (second, second_broker)) in pipelines.iter().zip(&brokers).enumerate() {
        for (first, first_broker) in pipelines[..index].iter().zip(&brokers) {
            let configs = [&*first.config, &*second.config];
            let is_same_broker = matches!((first_broker, second_broker), (Some(a), Some(b)) if a.shares_vhost_with(b));
            let conflict = find_table_conflict(configs)
                .or_else(|| find_message_conflict(configs).filter(|_| is_same_broker))
                .or_else(|| find_event_conflict(configs, is_same_broker));
            if let Some(conflict) = conflict {
                return Err(Error::Config(format!(
                    "{} and {} {conflict}",
                    first.path.display(),
                    second.path.display()
                )));
            }
        }
    }
    Ok(())
}

/// Different URLs of one database are found after connecting, by [`super::group::Group::claim_tables`].
fn find_table_conflict(configs: [&Config; 2]) -> Option<String> {
    let [first, second] = configs.map(|config| Some((config.database.url.as_ref()?.expose_secret(), &config.name)));
    (first.is_some() && first == second).then(|| SAME_TABLES.into())
}

/// A subscriber cannot distinguish the events of two pipelines that change the same rows differently.
fn find_event_conflict(configs: [&Config; 2], is_same_broker: bool) -> Option<String> {
    let [first, second] = configs;
    let is_same_url = |urls: [&Option<SecretString>; 2]| {
        let [first, second] = urls.map(|url| url.as_ref().map(ExposeSecret::expose_secret));
        first.is_some() && first == second
    };
    let [first_orders, second_orders] = configs.map(|config| config.get_mapping().orders);
    let is_same_table =
        is_same_url([&first.database.url, &second.database.url]) && first_orders.table == second_orders.table;
    let is_same_exchange = is_same_broker
        && configs.iter().all(|config| config.broker.enabled)
        && first.get_event_exchange() == second.get_event_exchange();
    let routing_key = first.get_event_routing_key();
    let is_same_route = routing_key == second.get_event_routing_key()
        && (is_same_exchange || is_same_url([&first.event.url, &second.event.url]));
    (is_same_table && is_same_route && first_orders.cancel != second_orders.cancel).then(|| {
        format!(
            "have different orders.cancel on table \"{}\", but send their events to one destination with \
             event.routing_key \"{routing_key}\". Give each its own event.routing_key",
            first_orders.table
        )
    })
}

/// Both configurations are for one virtual host.
fn find_message_conflict([first, second]: [&Config; 2]) -> Option<String> {
    let [first_queues, second_queues] =
        [first, second].map(|Config { broker, .. }| [&broker.delay_queue, &broker.watch_queue, &broker.release_queue]);
    if let Some(queue) = first_queues.into_iter().find(|queue| second_queues.contains(queue)) {
        return Some(format!(
            "both use the queue \"{queue}\". Give each its own broker.delay_queue, broker.watch_queue and \
             broker.release_queue"
        ));
    }
    for (sender, receiver) in [(first, second), (second, first)] {
        let events = Vec::from_iter([sender.get_release_event_route()].into_iter().chain(sender.get_reminder_route()));
        let event_routes =
            events.iter().map(|event| (event.config_key, sender.get_event_exchange(), &event.routing_key));
        for (sent_name, exchange, sent_key) in list_bindings(sender).into_iter().chain(event_routes) {
            for (bound_name, bound_exchange, bound_key) in list_bindings(receiver) {
                let is_topic = matches!(receiver.broker.exchange_type, ExchangeType::Topic);
                let is_match = sent_key == bound_key || is_topic && do_patterns_overlap(sent_key, bound_key);
                if exchange == bound_exchange && is_match {
                    return Some(format!(
                        "would take each other's messages: on exchange \"{exchange}\", {sent_name} \"{sent_key}\" of \
                         one matches {bound_name} \"{bound_key}\" of the other. Give each its own routing keys"
                    ));
                }
            }
        }
    }
    None
}

fn list_bindings(Config { broker, .. }: &Config) -> [Route<'_>; 2] {
    [
        ("broker.create_key", &broker.exchange, &broker.create_key),
        ("broker.release_key", broker.get_release_exchange(), &broker.release_key),
    ]
}

/// Whether some routing key matches both topic patterns.
fn do_patterns_overlap(first: &str, second: &str) -> bool {
    fn do_words_overlap(first: &[&str], second: &[&str]) -> bool {
        match (first, second) {
            (["#", rest @ ..], other) | (other, ["#", rest @ ..]) => {
                rest.is_empty()
                    || do_words_overlap(rest, other)
                    || !other.is_empty() && do_words_overlap(&[&["#"], rest].concat(), &other[1..])
            }
            ([a, first @ ..], [b, second @ ..]) => {
                (a == b || *a == "*" || *b == "*") && do_words_overlap(first, second)
            }
            _ => first.is_empty() && second.is_empty(),
        }
    }
    do_words_overlap(&Vec::from_iter(first.split('.')), &Vec::from_iter(second.split('.')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_patterns_overlap_if_one_key_matches_both() {
        for (first, second, expected) in [
            ("a.b", "a.b.c", false),
            ("a.*", "a.b", true),
            ("a.*", "a.b.c", false),
            ("a.#", "a", true),
            ("#.c", "a.#", true),
            ("#.c", "#.d", false),
            ("a.#.c", "*.b.b.c", true),
        ] {
            assert_eq!([do_patterns_overlap(first, second), do_patterns_overlap(second, first)], [expected; 2]);
        }
    }

    #[test]
    fn different_transitions_of_one_table_need_different_event_routes() {
        let make_config = |status: u8, settings: &str| {
            let orders = format!("orders = {{ table = 't', id = 'id', unpaid = 's = 0', cancel = 's = {status}' }}");
            Config::from_toml(&format!("database.url = 'sqlite:shop.db'\n{orders}\n{settings}")).unwrap()
        };
        let webhook = "event.url = 'http://127.0.0.1/events'";
        for (status, settings, is_same_broker, expected) in [
            (2, "", true, true),
            (2, webhook, false, true),
            (2, "", false, false),
            (1, webhook, true, false),
            (2, "event.routing_key = 'order.received'", true, false),
        ] {
            let conflict =
                find_event_conflict([&make_config(1, webhook), &make_config(status, settings)], is_same_broker);
            assert_eq!(conflict.is_some(), expected, "{status} {settings} {is_same_broker}");
        }
    }

    #[test]
    fn each_route_into_the_other_pipelines_queues_is_a_conflict() {
        let queues = "broker.delay_queue = 'd'\nbroker.watch_queue = 'w'\nbroker.release_queue = 'r'";
        let default = Config::from_toml("").unwrap();
        for (create_key, release_key, event_key, expected) in [
            ("c", "r", "order.released", None),
            ("order.create.order", "r", "e", Some("broker.create_key")),
            ("c", "order.release.order", "e", Some("broker.release_key")),
            ("order.create.*", "r", "e", Some("order.create.*")),
            ("order.released", "r", "e", Some("event.routing_key")),
            ("c", "r", "order.release.order", Some("event.routing_key")),
        ] {
            let other = Config::from_toml(&format!(
                "{queues}\nbroker.create_key = '{create_key}'\nbroker.release_key = '{release_key}'\n\
                 event.routing_key = '{event_key}'"
            ));
            match (find_message_conflict([&default, &other.unwrap()]), expected) {
                (Some(conflict), Some(expected)) => assert!(conflict.contains(expected), "{conflict}"),
                (conflict, expected) => assert_eq!(conflict.as_deref(), expected),
            }
        }
    }
}
