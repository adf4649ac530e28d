//! The consumer implementations under comparison, and one timed run of any of them.

use tokio_util::task::AbortOnDropHandle;

use crate::baselines::{Baseline, ceilings};
use crate::bench_database::BenchDatabase;
use crate::process::Process;
use crate::queues::Queues;
use crate::report::format_number;
use crate::resource_usage::CpuUsage;
use crate::timing::STEP_TIMEOUT;

#[derive(Clone, Copy)]
pub enum Implementation {
    Worker,
    Baseline(Baseline),
    BrokerOnly,
}

pub struct ConsumerRun<'a> {
    /// The Unix time at which the consumer subscribed.
    pub subscribed_at: f64,
    implementation: Implementation,
    bench_db: &'a BenchDatabase,
    consumer: Consumer,
    initial_usage: CpuUsage,
}

enum Consumer {
    Process(Box<Process>),
    Task(AbortOnDropHandle<f64>),
}

impl Implementation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "order-release",
            Self::Baseline(baseline) => baseline.kind.name(),
            Self::BrokerOnly => "broker alone",
        }
    }

    /// The number of the workload's orders that this implementation processes.
    pub fn get_order_count(self, bench_db: &BenchDatabase) -> usize {
        match self {
            Self::Baseline(baseline) => baseline.order_count,
            _ => bench_db.workload.order_count,
        }
    }

    pub async fn start<'a>(self, bench_db: &'a BenchDatabase, queues: &Queues) -> ConsumerRun<'a> {
        let (subscribed_at, consumer) = if let Self::Worker = self {
            let (process, subscribed_at) = Process::start_worker(&queues.program).await;
            (subscribed_at, Consumer::Process(Box::new(process)))
        } else {
            queues.remove_watch_queue().await;
            let (subscribed_at, task) = match self {
                Self::Baseline(baseline) => baseline.start(bench_db, &queues.broker.url).await,
                _ => ceilings::start_broker_only(&queues.broker.url, self.get_order_count(bench_db)).await,
            };
            (subscribed_at, Consumer::Task(task))
        };
        let mut run =
            ConsumerRun { subscribed_at, implementation: self, bench_db, consumer, initial_usage: CpuUsage::default() };
        run.reset_usage();
        run
    }
}

impl ConsumerRun<'_> {
    /// The worker's process id. `None` for the other implementations, which run as tasks of this process.
    pub fn pid(&self) -> Option<u32> {
        match &self.consumer {
            Consumer::Process(process) => Some(process.pid()),
            Consumer::Task(_) => None,
        }
    }

    /// Restarts the CPU time measurement.
    pub fn reset_usage(&mut self) {
        self.initial_usage = CpuUsage::read(self.pid());
    }

    /// Waits until the last order's stock is restored. Prints and returns the orders per second since `start`.
    pub async fn wait_and_measure_rate(&mut self, start: f64) -> f64 {
        let finished_at = match &mut self.consumer {
            Consumer::Process(process) => self.bench_db.wait_until_restocked(process).await,
            Consumer::Task(task) => tokio::time::timeout(STEP_TIMEOUT, task).await.unwrap().unwrap(),
        };
        let (order_count, seconds) = (self.implementation.get_order_count(self.bench_db) as f64, finished_at - start);
        let (name, usage) = (self.implementation.name(), CpuUsage::read(self.pid()).since(&self.initial_usage));
        println!(
            "  {name}: {} orders/s ({} in {seconds:.2} s; {usage})",
            format_number(order_count / seconds),
            format_number(order_count)
        );
        order_count / seconds
    }

    /// Stops the consumer and verifies order statuses and stock counters.
    pub async fn stop_and_verify(self) {
        if let Consumer::Process(process) = self.consumer {
            process.stop().await;
        }
        let released = if let Implementation::BrokerOnly = self.implementation {
            0
        } else {
            self.implementation.get_order_count(self.bench_db)
        };
        self.bench_db.verify_released(released).await;
    }
}
