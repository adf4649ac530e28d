//! Faults of one worker's process.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use chrono::DateTime;
use fastrand::Rng;

use super::network::{self, Upstream};
use super::{Evidence, choose_duration};
use crate::faults::test_cluster::{FAULT_TIMEOUT, TestCluster, WorkerSlot, poll_until, sleep_ms};
use crate::harness::{HOUR, MINUTE, RELEASE_QUEUE, SECOND};

/// The server must free a frozen worker's locks within this time.
const LOCK_RELEASE_TIMEOUT: i64 = 15 * SECOND;

#[derive(Clone, Copy, Debug)]
pub enum WorkerFault {
    Signal(Signal),
    /// Between a release's commit and the ack of its message.
    BeforeAck(Signal),
    Disconnect(Upstream),
    Latency(Upstream),
    Blackhole(Upstream),
    LostCommit,
    FrozenWithLocks,
    WrongClock,
}

#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Kill,
    Stop,
    Term,
}

impl WorkerFault {
    pub const ALL: [Self; 15] = [
        Self::Signal(Signal::Kill),
        Self::Signal(Signal::Stop),
        Self::Signal(Signal::Term),
        Self::BeforeAck(Signal::Kill),
        Self::BeforeAck(Signal::Stop),
        Self::BeforeAck(Signal::Term),
        Self::Disconnect(Upstream::Database),
        Self::Disconnect(Upstream::Broker),
        Self::Latency(Upstream::Database),
        Self::Latency(Upstream::Broker),
        Self::Blackhole(Upstream::Database),
        Self::Blackhole(Upstream::Broker),
        Self::LostCommit,
        Self::FrozenWithLocks,
        Self::WrongClock,
    ];

    pub async fn inject_fault(self, cluster: &TestCluster, slot: &mut WorkerSlot, rng: &mut Rng) -> Evidence {
        let ready = poll_until(FAULT_TIMEOUT, async || slot.worker.is_ready().await.then_some(())).await;
        ready.unwrap_or_else(|| panic!("{} did not recover", slot.account));
        match self {
            Self::Signal(signal) => Some(signal_worker(slot, signal, choose_duration(rng)).await),
            Self::BeforeAck(signal) => signal_before_ack(slot, signal, choose_duration(rng)).await,
            Self::Disconnect(upstream) => network::disconnect(upstream.get_proxies(slot), choose_duration(rng)).await,
            Self::Latency(upstream) => network::add_latency(upstream.get_proxies(slot), rng).await,
            Self::Blackhole(upstream) => network::blackhole(cluster, slot, upstream, rng.bool()).await,
            Self::LostCommit => network::drop_commit_response(cluster, slot).await,
            Self::FrozenWithLocks => freeze_with_locks(cluster, slot).await,
            Self::WrongClock => shift_clock(cluster, slot, rng).await,
        }
    }
}

/// Sends `signal`. A worker that exits is replaced at once, and a stopped one is resumed after `duration` ms.
async fn signal_worker(slot: &mut WorkerSlot, signal: Signal, duration: i64) -> String {
    let ended = match signal {
        Signal::Stop => {
            freeze_worker(slot).await;
            sleep_ms(duration).await;
            slot.worker.send_signal("CONT");
            return format!("stopped for {duration} ms");
        }
        Signal::Kill => {
            slot.worker.send_signal("KILL");
            assert_eq!(slot.worker.wait_for_exit().await.signal(), Some(9));
            "ended by signal 9"
        }
        Signal::Term => {
            slot.worker.stop().await;
            "drained and exited with 0"
        }
    };
    slot.worker = slot.program.spawn();
    ended.into()
}

async fn freeze_worker(slot: &WorkerSlot) {
    slot.worker.send_signal("STOP");
    let status = format!("/proc/{}/status", slot.worker.pid());
    let stopped =
        poll_until(MINUTE, async || fs::read_to_string(&status).unwrap().contains("T (stopped)").then_some(()));
    stopped.await.expect("the worker stops");
}

/// Blocks the release queue's connection, so that a release commits but its message cannot be acknowledged, then sends
/// `signal`. The watch queue's connection stays open: without its probes, evaluations would wait for 10 s.
async fn signal_before_ack(slot: &mut WorkerSlot, signal: Signal, duration: i64) -> Evidence {
    slot.broker_proxies.iter().for_each(|proxy| proxy.block_requests_of_client(RELEASE_QUEUE.as_bytes()));
    let entry_count = slot.worker.find_log_entries("released").len();
    let released = poll_until(8 * SECOND, async || {
        let mut entries = slot.worker.find_log_entries("released").into_iter().skip(entry_count);
        entries.find(|entry| entry["trigger"] == "dead_letter" || entry["trigger"] == "direct")
    });
    let mut evidence = None;
    if let Some(entry) = released.await {
        evidence = Some(format!("{} after releasing {}", signal_worker(slot, signal, duration).await, entry["first"]));
    }
    network::reset_connections(&slot.broker_proxies);
    evidence
}

/// Freezes the worker in the middle of a release, and leaves it so until the server has ended that transaction.
async fn freeze_with_locks(cluster: &TestCluster, slot: &WorkerSlot) -> Evidence {
    network::block_after_requests(&slot.database_proxy, &[network::RELEASE]).await?;
    freeze_worker(slot).await;
    slot.database_proxy.clear_faults();
    let frozen = cluster.now();

    let writing = cluster.plan.engine.select_by_dialect(
        "pg_stat_activity JOIN pg_locks USING (pid)
         WHERE relation = 'orders'::regclass AND mode = 'RowExclusiveLock' AND usename",
        "information_schema.innodb_trx JOIN information_schema.processlist ON id = trx_mysql_thread_id
         WHERE trx_rows_locked > 0 AND trx_rows_modified > 0 AND user",
        "",
    );
    let sql = format!("SELECT 1 FROM {writing} = '{}'", slot.account);
    let holds_locks = async || cluster.try_query_rows(&sql).await.ok().map(|rows| !rows.is_empty());
    let mut evidence = None;
    if holds_locks().await == Some(true) {
        let freed =
            poll_until(LOCK_RELEASE_TIMEOUT, async || Some(holds_locks().await).filter(|holds| *holds != Some(true)))
                .await;
        // If the query failed, the database was killed, so the result is inconclusive.
        let freed = freed.expect("the server frees a frozen worker's locks");
        evidence = freed.map(|_| format!("the server freed its locks after {} ms", cluster.now() - frozen));
    }
    slot.worker.send_signal("CONT");
    evidence
}

/// The clock stays wrong until the worker is next replaced.
async fn shift_clock(cluster: &TestCluster, slot: &mut WorkerSlot, rng: &mut Rng) -> Evidence {
    let shift = rng.i64(10 * MINUTE..48 * HOUR) * if rng.bool() { 1 } else { -1 };
    slot.worker.stop().await;
    slot.worker = slot.program.with_clock_shifted(shift).spawn();
    let released = poll_until(MINUTE, async || slot.worker.find_log_entries("released").pop()).await?;
    let error = DateTime::parse_from_rfc3339(released["timestamp"].as_str()?).ok()?.timestamp_millis() - cluster.now();
    ((error - shift).abs() < MINUTE).then(|| format!("released with its clock {} s off", error / SECOND))
}
