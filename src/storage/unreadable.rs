//! Messages with no readable order id, stored with their bodies until an operator replays or drops them.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use sha2::Digest;

use crate::Result;
use crate::db::{Cells, Conn, Join, Params, Row};
use crate::domain::Time;

const TABLE: &str = "unreadable";
/// A longer body is truncated.
pub const MAX_STORED_BYTES: usize = 4 << 20;
const SMALL_BODY_BYTES: usize = 4096;
/// Retention deletes the oldest messages beyond this total size of bodies.
const MAX_TOTAL_BYTES: i64 = 256 << 20;

#[derive(Debug, Clone)]
pub struct Unreadable {
    /// A digest of the body, so that the watch copy and the dead letter share one entry.
    pub id: String,
    pub parked_at: Time,
    pub due: Option<Time>,
    /// It was published straight to the release key.
    pub is_direct: bool,
    /// False for a dead letter, which only repeats the deadline of its watch copy. It is not stored.
    pub is_announcement: bool,
    /// The length of the whole body.
    pub size: usize,
    pub reason: String,
    pub body: Vec<u8>,
}

impl Unreadable {
    pub fn new(body: &[u8], reason: String) -> Self {
        let body_prefix = body[..body.len().min(MAX_STORED_BYTES)].to_vec();
        Self {
            id: make_id(&sha2::Sha256::digest(body).into()),
            parked_at: Time::UNIX_EPOCH,
            due: None,
            is_direct: false,
            is_announcement: false,
            size: body.len(),
            reason,
            body: body_prefix,
        }
    }
}

/// The id of the message whose whole body has this SHA-256 digest.
pub fn make_id(digest: &[u8; 32]) -> String {
    format!("message-{}", digest[..12].iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// Stores `messages`. Announcements with the same body share one row, which keeps the latest due time.
pub async fn park(conn: &mut Conn<'_>, mut messages: Vec<Unreadable>) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    messages.sort_unstable_by(|a, b| a.id.cmp(&b.id).then((b.is_announcement, b.due).cmp(&(a.is_announcement, a.due))));
    messages.dedup_by(|copy, first| {
        let is_same = copy.id == first.id;
        if is_same {
            first.due = first.due.or(copy.due);
            first.is_direct |= copy.is_direct;
        }
        is_same
    });
    let dialect = conn.dialect;
    let (due, is_direct) = (dialect.build_inserted_value("due_at"), dialect.build_inserted_value("vouched"));
    // Half of a statement is left for base64's expansion and the other columns.
    let max_body_bytes = conn.get_max_statement_bytes() / 2;
    messages.iter_mut().for_each(|message| message.body.truncate(max_body_bytes));
    // Large bodies are inserted singly and small ones in groups, to stay within the server's packet size.
    let groups =
        messages.chunk_by(|a, b| a.size.max(b.size) < SMALL_BODY_BYTES && a.is_announcement == b.is_announcement);
    for chunk in
        groups.flat_map(|group| group.chunks((max_body_bytes / (2 * SMALL_BODY_BYTES)).max(1))).collect::<Vec<_>>()
    {
        let is_later = if chunk[0].is_announcement { format!("{due} > {table}.due_at") } else { "1 = 0".into() };
        let set = format!(
            "due_at = CASE WHEN {table}.due_at IS NULL OR {is_later} THEN {due} ELSE {table}.due_at END, \
             vouched = {table}.vouched | {is_direct}"
        );
        let mut params = conn.params();
        let rows = params.select_rows(vec![
            Cells::keys(chunk.iter().map(|message| message.id.as_str())),
            Cells::time(chunk.iter().map(|message| message.parked_at)),
            Cells::time(chunk.iter().map(|message| message.due)),
            Cells::int(chunk.iter().map(|message| i64::from(message.is_direct))),
            Cells::int(chunk.iter().map(|message| message.size as i64)),
            Cells::text(chunk.iter().map(|message| message.reason.clone())),
            Cells::text(chunk.iter().map(|message| BASE64_STANDARD.encode(&message.body))),
        ]);
        let columns = "digest, parked_at, due_at, vouched, size, reason, body";
        conn.execute(
            format!("INSERT INTO {table} ({columns}) {rows} {}", dialect.build_on_conflict("digest", &set)),
            params,
        )
        .await?;
    }
    Ok(())
}

/// Returns the newest `limit` messages, with the first `body_bytes` of each body.
pub async fn list(conn: &mut Conn<'_>, limit: usize, body_bytes: usize) -> Result<Vec<Unreadable>> {
    let table = conn.namespace.qualify(TABLE);
    let from = format!("{table} ORDER BY parked_at DESC, digest LIMIT {limit}");
    select_messages(conn, &from, conn.params(), body_bytes).await
}

pub async fn read(conn: &mut Conn<'_>, ids: &[&str], body_bytes: usize) -> Result<Vec<Unreadable>> {
    let mut params = conn.params();
    let from = conn.dialect.build_join(&Join::from_worker_table(
        &mut params,
        TABLE,
        "digest",
        vec![Cells::keys(ids.iter().copied())],
    ));
    select_messages(conn, &from, params, body_bytes).await
}

async fn select_messages(
    conn: &mut Conn<'_>,
    from: &str,
    params: Params,
    body_bytes: usize,
) -> Result<Vec<Unreadable>> {
    let table = conn.namespace.qualify(TABLE);
    let body = format!("SUBSTR(body, 1, {})", body_bytes.div_ceil(3) * 4);
    let sql = format!("SELECT digest, parked_at, due_at, vouched, size, reason, {body} FROM {from}");
    let parse_message = |row: &Row| {
        Ok(Unreadable {
            id: row.text(0)?.into(),
            parked_at: row.time(1)?,
            due: row.get_optional_time(2)?,
            is_direct: row.flag(3)?,
            is_announcement: false,
            size: row.int(4)? as usize,
            reason: row.text(5)?.into(),
            body: BASE64_STANDARD
                .decode(row.text(6)?)
                .map_err(|error| crate::Error::Data(format!("{table}.body is not base64: {error}")))?,
        })
    };
    conn.fetch(sql, params).await?.iter().map(parse_message).collect()
}

pub async fn remove(conn: &mut Conn<'_>, ids: &[&str]) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let mut params = conn.params();
    conn.execute(
        conn.dialect.build_delete(&Join::from_worker_table(
            &mut params,
            TABLE,
            "digest",
            vec![Cells::keys(ids.iter().copied())],
        )),
        params,
    )
    .await
    .map(drop)
}

pub async fn count(conn: &mut Conn<'_>) -> Result<i64> {
    let table = conn.namespace.qualify(TABLE);
    conn.fetch_one(format!("SELECT COUNT(*) FROM {table}"), conn.params()).await?.int(0)
}

/// Returns the ids of up to `limit` messages that are older than `cutoff`, or that exceed `max_count` or
/// [`MAX_TOTAL_BYTES`], counted from the newest.
pub async fn find_expired(conn: &mut Conn<'_>, cutoff: Time, max_count: u32, limit: usize) -> Result<Vec<String>> {
    let table = conn.namespace.qualify(TABLE);
    let bytes = format!("CASE WHEN size < {MAX_STORED_BYTES} THEN size ELSE {MAX_STORED_BYTES} END");
    // One statement, so that the totals are those of the same rows.
    let sql = format!(
        "SELECT digest, parked_at, {bytes}, (SELECT COUNT(*) FROM {table}), (SELECT {} FROM {table}) FROM {table} \
         ORDER BY parked_at, digest DESC LIMIT {limit}",
        conn.dialect.as_integer(&format!("SUM({bytes})"))
    );
    let (mut ids, mut expired_bytes) = (Vec::new(), 0);
    for row in conn.fetch(sql, conn.params()).await? {
        let (remaining_count, remaining_bytes) = (row.int(3)? - ids.len() as i64, row.int(4)? - expired_bytes);
        if row.time(1)? >= cutoff && remaining_count <= max_count.into() && remaining_bytes <= MAX_TOTAL_BYTES {
            break;
        }
        ids.push(row.text(0)?.to_owned());
        expired_bytes += row.int(2)?;
    }
    Ok(ids)
}
