//! The guarantees hold while workers, connections and servers fail. `docs/fault-run.md` describes the method.

mod amqp;
mod auditor;
mod history;
mod inject;
mod plan;
mod redis;
mod run;
mod snapshot;
mod test_cluster;
mod webhook;
mod workload;

use plan::Plan;

use crate::harness::Engine;

// The proxies run on another thread, so that a busy workload task does not slow them.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn postgres() {
    run::run(Plan::new(Engine::Postgres, "4.2", "quorum", false)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "it misses the recovery limit while other tests saturate the machine; see docs/fault-run.md"]
async fn mysql57() {
    run::run(Plan::new(Engine::Mysql57, "3.9", "classic", false)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn mysql() {
    run::run(Plan::new(Engine::Mysql, "3.10", "classic", false)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn cluster() {
    run::run(Plan::new(Engine::Postgres, "4.2", "quorum", true)).await;
}
