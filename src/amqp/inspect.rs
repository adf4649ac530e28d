//! Inspects exchanges and queues. AMQP cannot query a queue's arguments, but the error of an inequivalent declaration
//! names one argument and its current value.

use std::collections::BTreeMap;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ExchangeKind};

use crate::config::{AmqpName, Scalar};
use crate::{Error, Fault, Result};

pub type Arguments = BTreeMap<String, Scalar>;

pub const QUEUE_TYPE: &str = "x-queue-type";
const MAX_PROBE_ATTEMPTS: usize = 20;

/// The result of a passive declaration.
#[derive(Debug, Clone)]
pub enum Presence<T = ()> {
    Missing,
    /// The broker refused the declaration. From RabbitMQ 4.2.6 on it needs a permission on the name.
    Unknown,
    Exists(T),
}

impl<T> Presence<T> {
    fn from_declaration(result: Result<T>) -> Result<Self> {
        match result {
            Ok(value) => Ok(Self::Exists(value)),
            Err(error) if error.fault() == Fault::Absent => Ok(Self::Missing),
            Err(error) if error.fault() == Fault::Forbidden => Ok(Self::Unknown),
            Err(error) => Err(error),
        }
    }

    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Missing)
    }

    /// Returns `None` if the broker refused the passive declaration.
    pub fn exists(&self) -> Option<bool> {
        (!matches!(self, Self::Unknown)).then(|| !self.is_missing())
    }

    pub fn as_existing(&self) -> Option<&T> {
        if let Self::Exists(value) = self { Some(value) } else { None }
    }
}

#[derive(Debug, Clone)]
pub struct ExistingQueue {
    pub message_count: u32,
    pub consumer_count: u32,
    /// `None` if the account may not configure the queue. Arguments that a policy sets are not included.
    pub arguments: Option<Arguments>,
}

/// Runs `request` on a new channel, because the broker closes a channel when it refuses a request.
pub async fn run_request<T, F>(connection: &Connection, request: impl FnOnce(Channel) -> F) -> Result<T>
where
    F: Future<Output = lapin::Result<T>>,
{
    let channel = connection.create_channel().await?;
    let response = request(channel.clone()).await?;
    channel.close(200, "done".into()).await?;
    Ok(response)
}

pub async fn find_exchange(connection: &Connection, name: &str) -> Result<Presence> {
    let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let declare = async move |channel: Channel| {
        channel.exchange_declare(name.into(), ExchangeKind::Topic, options, FieldTable::default()).await
    };
    Presence::from_declaration(run_request(connection, declare).await)
}

/// Declares a durable queue, or declares it passively if `arguments` is `None`.
pub async fn declare_queue(
    connection: &Connection,
    name: &AmqpName,
    arguments: Option<&Arguments>,
) -> Result<lapin::Queue> {
    let options = QueueDeclareOptions { passive: arguments.is_none(), durable: true, ..Default::default() };
    let table = super::build_field_table(arguments.into_iter().flatten().map(|(name, value)| (name.as_str(), value)));
    run_request(connection, async move |channel| channel.queue_declare(name.into(), options, table).await).await
}

/// Looks up a queue, without its arguments.
pub async fn find_queue(connection: &Connection, name: &AmqpName) -> Result<Presence<ExistingQueue>> {
    Presence::from_declaration(declare_queue(connection, name, None).await.map(|queue| ExistingQueue {
        message_count: queue.message_count(),
        consumer_count: queue.consumer_count(),
        arguments: None,
    }))
}

/// Redeclares the queue with `guess`, and corrects one argument from each error, until the broker accepts it. Returns
/// `None` if an error names no argument to correct.
pub async fn probe_arguments(
    connection: &Connection,
    name: &AmqpName,
    mut guess: Arguments,
) -> Result<Option<Arguments>> {
    // A declaration without a type gets the virtual host's default, and so reveals nothing. With relaxed checks,
    // a quorum queue accepts "classic" too.
    let [quorum, classic] = ["quorum", "classic"].map(|name| Scalar::String(name.into()));
    guess.entry(QUEUE_TYPE.into()).or_insert(quorum.clone());
    for _ in 0..MAX_PROBE_ATTEMPTS {
        let refusal = match declare_queue(connection, name, Some(&guess)).await {
            Ok(_) => return Ok(Some(guess)),
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => error,
        };
        let previous_guess = guess.clone();
        match parse_refusal(&refusal) {
            Some((argument, None)) if argument == QUEUE_TYPE && guess.get(QUEUE_TYPE) == Some(&quorum) => {
                guess.insert(argument, classic.clone());
            }
            Some((argument, Some(value))) => drop(guess.insert(argument, value)),
            Some((argument, None)) => drop(guess.remove(&argument)),
            None => {}
        }
        if guess == previous_guess {
            break;
        }
    }
    Ok(None)
}

/// Returns the argument that `refusal` names, and its current value if it is set.
fn parse_refusal(refusal: &Error) -> Option<(String, Option<Scalar>)> {
    let text = refusal.to_string();
    let argument = text.split_once("inequivalent arg '")?.1.split('\'').next().filter(|name| name.starts_with("x-"))?;
    let current = text.rsplit_once("but current is ")?.1;
    let value = match current.split('\'').collect::<Vec<_>>()[..] {
        _ if current.starts_with("none") => None,
        [_, value, _, ..] if argument.contains("dead-letter") => Some(Scalar::String(value.into())),
        [_, value, _, ..] => Some(
            value
                .parse()
                .map(Scalar::Integer)
                .or(value.parse().map(Scalar::Boolean))
                .unwrap_or(Scalar::String(value.into())),
        ),
        _ => return None,
    };
    Some((argument.into(), value))
}
