//! The parameters of a run. The seed fixes the orders and the faults, but not how they interleave.

use std::env;
use std::str::FromStr;

use fastrand::Rng;

use super::inject::{Fault, RedisFault, ServerFault, WebhookFault, WorkerFault};
use crate::harness::{Engine, SECOND};

pub const WORKER_COUNT: usize = 3;
/// The indexes of the lanes that follow those of the workers.
const SERVER_LANE: usize = WORKER_COUNT;
const REDIS_LANE: usize = WORKER_COUNT + 1;
const WEBHOOK_LANE: usize = WORKER_COUNT + 2;

#[derive(Debug)]
pub struct Plan {
    pub engine: Engine,
    pub rabbitmq: String,
    pub queues: String,
    pub cluster: bool,
    pub seed: u64,
    /// The minimum order count. The workload keeps its rate until the last fault is cleared.
    pub orders: usize,
    /// The minimum fault count. Each kind is injected at least once.
    pub faults: usize,
    /// The duration over which orders and faults are spread.
    pub duration: i64,
    /// The maximum time to release an order and deliver its event, after its due time and the end of the last fault.
    pub recovery: i64,
}

/// One fault, not before `at` ms into the run.
pub struct ScheduledFault {
    pub at: i64,
    pub fault: Fault,
    pub seed: u64,
}

impl Plan {
    /// Returns the plan of the short run, with overrides from the `FAULT_RUN_*` environment variables.
    pub fn new(engine: Engine, rabbitmq: &str, queues: &str, cluster: bool) -> Self {
        Self {
            engine,
            rabbitmq: read_setting("RABBITMQ", rabbitmq.into()),
            queues: read_setting("QUEUES", queues.into()),
            cluster,
            seed: read_setting("SEED", 1),
            orders: read_setting("ORDERS", 2000),
            faults: read_setting("FAULTS", 0),
            duration: read_setting("SECONDS", 20) * SECOND,
            // The short run shares the machine with every other test. The long run sets the stated time.
            recovery: read_setting("RECOVERY", 120) * SECOND,
        }
    }

    /// Returns one fault schedule per worker, then one each for the servers, Redis and the webhook. They run concurrently.
    pub fn build_lanes(&self) -> Vec<Vec<ScheduledFault>> {
        let mut rng = Rng::with_seed(self.seed);
        let mut lanes: Vec<Vec<ScheduledFault>> = (0..=WEBHOOK_LANE).map(|_| Vec::new()).collect();
        for (index, fault) in self.draw_faults(&mut rng).into_iter().enumerate() {
            let (lane, duration) = match fault {
                Fault::Worker(_) => (index % WORKER_COUNT, self.duration),
                // These run in the first third, so that message loss cannot excuse a missed release for most orders.
                Fault::Server(fault) if self.can_lose_messages(fault) => (SERVER_LANE, self.duration / 3),
                Fault::Server(_) => (SERVER_LANE, self.duration),
                Fault::Redis(_) => (REDIS_LANE, self.duration),
                Fault::Webhook(_) => (WEBHOOK_LANE, self.duration),
            };
            lanes[lane].push(ScheduledFault { at: rng.i64(0..duration), fault, seed: rng.u64(..) });
        }
        lanes.iter_mut().for_each(|lane| lane.sort_by_key(|scheduled| scheduled.at));
        lanes
    }

    pub fn can_lose_messages(&self, fault: ServerFault) -> bool {
        match fault {
            ServerFault::DeleteQueue | ServerFault::PurgeQueue => true,
            ServerFault::KillBroker => self.queues == "classic",
            _ => false,
        }
    }

    fn draw_faults(&self, rng: &mut Rng) -> Vec<Fault> {
        let workers = WorkerFault::ALL.map(Fault::Worker);
        let servers = ServerFault::GENERAL.map(Fault::Server);
        let destinations = [&RedisFault::ALL.map(Fault::Redis)[..], &WebhookFault::ALL.map(Fault::Webhook)].concat();
        let leaders = if self.cluster { &ServerFault::CLUSTER_ONLY.map(Fault::Server)[..] } else { &[] };
        let mut selected =
            if self.cluster { leaders.to_vec() } else { [&workers[..], &servers, &destinations].concat() };
        // Worker faults are drawn twice as often, because they have three lanes and are shorter.
        let pool = [&workers[..], &workers, &servers, &destinations, leaders].concat();
        while selected.len() < self.faults {
            selected.push(pool[rng.usize(..pool.len())]);
        }
        selected
    }
}

fn read_setting<T: FromStr>(name: &str, default: T) -> T {
    let name = format!("FAULT_RUN_{name}");
    env::var(&name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} has the invalid value {text:?}")))
}
