//! Per-minute release counts and lateness across all workers, so that charts never scan the log.

use std::time::Duration;

use crate::Result;
use crate::db::{Conn, Row};
use crate::domain::Time;

const TABLE: &str = "tallies";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReleaseStats {
    pub released: i64,
    pub lateness_sum: Duration,
    pub lateness_max: Duration,
}

impl ReleaseStats {
    pub fn record_release(&mut self, lateness: Duration) {
        self.merge(Self { released: 1, lateness_sum: lateness, lateness_max: lateness });
    }

    pub fn merge(&mut self, other: Self) {
        self.released += other.released;
        self.lateness_sum += other.lateness_sum;
        self.lateness_max = self.lateness_max.max(other.lateness_max);
    }

    pub fn get_mean_lateness(&self) -> Duration {
        self.lateness_sum.div_f64(self.released.max(1) as f64)
    }
}

/// Returns the number of whole minutes from the Unix epoch to `time`.
pub fn get_minute_index(time: Time) -> i64 {
    time.timestamp() / 60
}

pub async fn add(conn: &mut Conn<'_>, now: Time, stats: ReleaseStats) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let dialect = conn.dialect;
    let mut params = conn.params();
    let millis = |time: Duration| time.as_millis() as i64;
    let values = [get_minute_index(now), stats.released, millis(stats.lateness_sum), millis(stats.lateness_max)]
        .map(|n| params.int(n));
    let [released, sum, max] =
        ["released", "lateness_sum", "lateness_max"].map(|column| dialect.build_inserted_value(column));
    let set = format!(
        "released = {table}.released + {released}, lateness_sum = {table}.lateness_sum + {sum}, \
         lateness_max = CASE WHEN {max} > {table}.lateness_max THEN {max} ELSE {table}.lateness_max END"
    );
    let sql =
        format!("INSERT INTO {table} VALUES ({}) {}", values.join(", "), dialect.build_on_conflict("minute", &set));
    conn.execute(sql, params).await.map(drop)
}

/// Returns the index and the tally of each minute from `start` on that has releases.
pub async fn find_since(conn: &mut Conn<'_>, start: Time) -> Result<Vec<(i64, ReleaseStats)>> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    let sql = format!(
        "SELECT minute, released, lateness_sum, lateness_max FROM {table} WHERE minute >= {}",
        params.int(get_minute_index(start))
    );
    let parse_tally = |row: &Row| {
        let millis = |column| row.int(column).map(|millis| Duration::from_millis(millis as u64));
        Ok((row.int(0)?, ReleaseStats { released: row.int(1)?, lateness_sum: millis(2)?, lateness_max: millis(3)? }))
    };
    conn.fetch(sql, params).await?.iter().map(parse_tally).collect()
}

pub async fn delete_before(conn: &mut Conn<'_>, cutoff: Time) -> Result<()> {
    let table = conn.namespace.qualify(TABLE);
    let mut params = conn.params();
    conn.execute(format!("DELETE FROM {table} WHERE minute < {}", params.int(get_minute_index(cutoff))), params)
        .await
        .map(drop)
}
