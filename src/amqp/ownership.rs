//! Records on the broker which installation consumes a queue.
//!
//! The record is two internal exchanges without bindings. They hold no messages, and the queue is not changed.
//!
//! - `QUEUE.owner` names the installation in `alternate-exchange`, the only argument that the broker compares. Of
//!   two different declarations only the first succeeds, and the error of the second contains the current value.
//! - `QUEUE.owner.ID` lets an account without the configure permission recognize its own installation.

use std::fmt;
use std::time::Duration;

use lapin::options::ExchangeDeclareOptions;
use lapin::{Channel, Connection, ExchangeKind};
use sha2::{Digest, Sha256};

use super::inspect::{self, Presence};
use crate::config::{AmqpName, Scalar};
use crate::{Config, Error, Fault, Result};

const LABEL_PREFIX: &str = "order-release:";
/// How long to wait for another worker that has declared the record but not yet the marker.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);

/// One set of the worker's tables. All of its workers compute the same `id`.
#[derive(Debug, Clone)]
pub struct Installation {
    id: String,
    /// Escaped to ASCII, because the broker truncates an error message at any byte.
    database: String,
}

pub enum Owner {
    Unrecorded,
    /// The account lacks the permission to read the record.
    Unknown,
    This,
    /// Contains `None` if the account lacks the configure permission on the record.
    Other(Option<Installation>),
}

impl Installation {
    pub fn new(database: &str, installed_at_micros: i64) -> Self {
        let digest = Sha256::digest(format!("{installed_at_micros} {database}"));
        let id = digest[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { id, database: database.escape_default().to_string() }
    }

    pub fn get_id(&self) -> &str {
        &self.id
    }
}

impl fmt::Display for Installation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "installation {} (database {})", self.id, self.database)
    }
}

/// The queues that a worker consumes. All workers claim them in this order.
pub fn get_consumed_queues(config: &Config) -> [&AmqpName; 2] {
    [&config.broker.release_queue, &config.broker.watch_queue]
}

/// Compares the recorded owner of `queue` with `installation`, which is `None` before the worker's tables exist.
pub async fn find_owner(
    connection: &Connection,
    queue: &AmqpName,
    installation: Option<&Installation>,
) -> Result<Owner> {
    match inspect::find_exchange(connection, &format_record_name(queue)).await? {
        Presence::Missing => return Ok(Owner::Unrecorded),
        Presence::Unknown => return Ok(Owner::Unknown),
        Presence::Exists(()) => {}
    }
    let installation = match (read_record(connection, queue).await?, installation) {
        (Some(recorded), Some(installation)) if recorded.id == installation.id => return Ok(Owner::This),
        (None, Some(installation)) => installation,
        (recorded, _) => return Ok(Owner::Other(recorded)),
    };
    for delay in [Duration::ZERO, CLAIM_TIMEOUT] {
        tokio::time::sleep(delay).await;
        match inspect::find_exchange(connection, &format_marker_name(queue, installation)).await? {
            Presence::Exists(()) => return Ok(Owner::This),
            Presence::Unknown => return Ok(Owner::Unknown),
            Presence::Missing => {}
        }
    }
    Ok(Owner::Other(None))
}

/// Fails if another installation owns a queue. Otherwise records `installation` as the owner, if the account has the
/// permission. Returns the names of the marker exchanges, which `--take-over` deletes.
pub async fn claim_queues(
    connection: &Connection,
    config: &Config,
    installation: &Installation,
) -> Result<Vec<String>> {
    let check_owner = async |queue| match find_owner(connection, queue, Some(installation)).await? {
        Owner::Other(owner) => Err(Error::Config(format!(
            "{}. {CONFLICT_FIX}",
            describe_conflict(queue, owner.as_ref(), Some(installation))
        ))),
        _ => Ok(()),
    };
    let queues = get_consumed_queues(config);
    for queue in queues {
        check_owner(queue).await?;
    }
    let label = format!("{LABEL_PREFIX}{}:{}", installation.id, installation.database);
    let mut markers = Vec::new();
    for queue in queues {
        let marker = format_marker_name(queue, installation);
        let declare = async {
            declare_exchange(connection, &format_record_name(queue), Some(&label)).await?;
            declare_exchange(connection, &marker, None).await
        };
        match declare.await {
            // Another installation has claimed the queue since the check.
            Err(error) if error.fault() == Fault::Schema => check_owner(queue).await?,
            Err(error) if error.fault() == Fault::Forbidden => {}
            result => result?,
        }
        if inspect::find_exchange(connection, &marker).await?.exists() == Some(true) {
            markers.push(marker);
        }
    }
    if markers.len() < queues.len() {
        tracing::warn!(
            "this account can neither record nor verify who owns the queues, so a second installation would not be \
             refused. Run `order-release topology --apply` as an administrator, and see docs/permissions.md"
        );
    }
    Ok(markers)
}

/// Deletes the records, so that any installation can claim the queues.
pub async fn clear_owner(connection: &Connection, config: &Config) -> Result<()> {
    for queue in get_consumed_queues(config) {
        let record = format_record_name(queue);
        if inspect::find_exchange(connection, &record).await?.is_missing() {
            continue;
        }
        let marker = read_record(connection, queue).await?.map(|owner| format_marker_name(queue, &owner));
        for name in [record].into_iter().chain(marker) {
            let delete = async |channel: Channel| channel.exchange_delete(name.into(), Default::default()).await;
            inspect::run_request(connection, delete).await?;
        }
    }
    Ok(())
}

pub const CONFLICT_FIX: &str = "Set broker.url (AMQP_URL) to a virtual host of this installation's own, or give \
     it other queues (docs/pipelines.md). If this database replaces the other, stop the other's workers and run `order-release topology --apply --take-over`";

pub fn describe_conflict(
    queue: &AmqpName,
    owner: Option<&Installation>,
    installation: Option<&Installation>,
) -> String {
    let hidden_owner = || format!("another installation (see the arguments of exchange {})", format_record_name(queue));
    format!(
        "queue {queue} belongs to {}, but database.url (DATABASE_URL) leads to {}",
        owner.map_or_else(hidden_owner, Installation::to_string),
        installation.map_or_else(|| "a database without the worker's tables".into(), Installation::to_string),
    )
}

/// Returns `None` if the account may not configure the record, which must exist.
async fn read_record(connection: &Connection, queue: &AmqpName) -> Result<Option<Installation>> {
    match declare_exchange(connection, &format_record_name(queue), None).await {
        Err(error) if error.may_pass() => Err(error),
        result => Ok(result.err().and_then(|refusal| parse_label(&refusal.to_string()))),
    }
}

/// The broker truncates `refusal` to 255 bytes, which may shorten the database's name.
fn parse_label(refusal: &str) -> Option<Installation> {
    let (id, rest) = refusal.split_once("but current is ")?.1.split_once(LABEL_PREFIX)?.1.split_once(':')?;
    Some(Installation { id: id.into(), database: rest.split('\'').next()?.into() })
}

async fn declare_exchange(connection: &Connection, name: &str, label: Option<&str>) -> Result<()> {
    let options = ExchangeDeclareOptions { durable: true, internal: true, ..Default::default() };
    let label = label.map(|label| Scalar::String(label.into()));
    let arguments = super::build_field_table(label.iter().map(|label| ("alternate-exchange", label)));
    let declare =
        async |channel: Channel| channel.exchange_declare(name.into(), ExchangeKind::Fanout, options, arguments).await;
    inspect::run_request(connection, declare).await
}

/// Truncates `queue`, so that the name fits AMQP's limit of 255 bytes even with a marker's suffix.
fn format_record_name(queue: &str) -> String {
    format!("{}.owner", &queue[..queue.floor_char_boundary(240)])
}

fn format_marker_name(queue: &str, installation: &Installation) -> String {
    format!("{}.{}", format_record_name(queue), installation.id)
}
