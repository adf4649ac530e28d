//! CPU time and memory, read from Linux's /proc. Servers in containers are not included.

use std::collections::{BTreeMap, HashMap};
use std::{fmt, fs, iter};

const TICKS_PER_SECOND: f64 = 100.0;

/// The CPU seconds of this process and its descendants, by role: benchmark, worker, database, broker or Redis.
#[derive(Default)]
pub struct CpuUsage(BTreeMap<&'static str, f64>);

struct ProcessStat {
    name: String,
    parent_pid: u32,
    cpu_seconds: f64,
    reaped_children_cpu_seconds: f64,
}

impl CpuUsage {
    pub fn read(worker_pid: Option<u32>) -> Self {
        let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let stats: HashMap<u32, ProcessStat> = pids.filter_map(|pid| Some((pid, read_process_stat(pid)?))).collect();
        let (own_pid, mut usage) = (std::process::id(), Self::default());
        for (&pid, stat) in &stats {
            let is_descendant =
                iter::successors(Some(pid), |pid| Some(stats.get(pid)?.parent_pid)).any(|pid| pid == own_pid);
            let (role, seconds) = match stat.name.as_str() {
                _ if !is_descendant => continue,
                _ if pid == own_pid => ("benchmark", stat.cpu_seconds),
                _ if Some(pid) == worker_pid => ("worker", stat.cpu_seconds),
                "postgres" | "mysqld" => ("database", stat.cpu_seconds + stat.reaped_children_cpu_seconds),
                "beam.smp" => ("broker", stat.cpu_seconds),
                "redis-server" => ("Redis", stat.cpu_seconds),
                _ => continue,
            };
            *usage.0.entry(role).or_default() += seconds;
        }
        usage
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        for (role, seconds) in &mut self.0 {
            *seconds = f64::max(*seconds - earlier.0.get(role).unwrap_or(&0.0), 0.0);
        }
        self
    }
}

impl fmt::Display for CpuUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().rev().map(|(role, seconds)| format!("{role} {seconds:.2}")).collect();
        write!(f, "CPU s: {}", entries.join(", "))
    }
}

pub fn read_cpu_seconds(pid: u32) -> f64 {
    read_process_stat(pid).expect("this scenario requires Linux's /proc").cpu_seconds
}

/// The peak resident set size of process `pid`, in MB.
pub fn read_peak_memory_mb(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("this scenario requires Linux's /proc");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    peak.trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn read_process_stat(pid: u32) -> Option<ProcessStat> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<f64> = rest.split_whitespace().map(|field| field.parse().unwrap_or_default()).collect();
    let seconds = |index: usize| (fields[index] + fields[index + 1]) / TICKS_PER_SECOND;
    Some(ProcessStat {
        name: name.into(),
        parent_pid: fields[1] as u32,
        cpu_seconds: seconds(11),
        reaped_children_cpu_seconds: seconds(13),
    })
}
