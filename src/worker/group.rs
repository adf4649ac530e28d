//! Runs the pipelines of one process, and holds what they share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::connections::SharedConnections;
use super::{conflicts, supervisor};
use crate::pipeline::PipelineHandle;
use crate::storage::{self, OpenMode};
use crate::{Error, Result};

/// A pipeline that finds an invalid setting later than this, after an outage, does not end the others.
const START_PERIOD: Duration = Duration::from_secs(30);

pub struct Group {
    pub connections: SharedConnections,
    pipeline_count: usize,
    started_at: Instant,
    /// The file of the pipeline that uses each set of tables.
    table_owners: Mutex<HashMap<String, PathBuf>>,
}

/// Runs until `stop` is cancelled or a pipeline fails, and then drains all of them.
pub async fn run(pipelines: &[PipelineHandle], stop: CancellationToken) -> Result<()> {
    conflicts::check_pipelines(pipelines)?;
    let group = Arc::new(Group {
        connections: SharedConnections::new(pipelines),
        pipeline_count: pipelines.len(),
        started_at: Instant::now(),
        table_owners: Mutex::default(),
    });
    let mut supervisors = JoinSet::new();
    for pipeline in pipelines.iter().cloned() {
        let (group, stop, span) = (group.clone(), stop.clone(), pipeline.create_span());
        let supervise = async move {
            let _stop_guard = stop.drop_guard_ref();
            supervisor::run(&pipeline, &group, &stop).await.map_err(|error| match error {
                Error::Config(message) if group.has_several_pipelines() => {
                    Error::Config(format!("{}: {message}", pipeline.path.display()))
                }
                error => error,
            })
        };
        supervisors.spawn(supervise.instrument(span));
    }
    supervisors.join_all().await.into_iter().collect()
}

impl Group {
    pub fn has_several_pipelines(&self) -> bool {
        self.pipeline_count > 1
    }

    /// Whether an invalid setting that is found at a pipeline's first start ends the process.
    pub fn can_refuse_start(&self) -> bool {
        !self.has_several_pipelines() || self.started_at.elapsed() < START_PERIOD
    }

    /// Fails if another pipeline reaches the tables of `pipeline`, through any URL.
    pub async fn claim_tables(&self, pipeline: &PipelineHandle) -> Result<()> {
        if !self.has_several_pipelines() {
            return Ok(());
        }
        let (db, _) = storage::open_database(&pipeline.config, OpenMode::Install).await?;
        let location = storage::locate_tables(&mut db.connect().await?).await?;
        let mut owners = self.table_owners.lock().unwrap_or_else(PoisonError::into_inner);
        match owners.entry(location).or_insert_with(|| pipeline.path.clone()) {
            owner if *owner == pipeline.path => Ok(()),
            owner => Err(Error::Config(format!("this file and {} {}", owner.display(), conflicts::SAME_TABLES))),
        }
    }
}
