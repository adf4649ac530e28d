//! Runs one pipeline's stages while its mapping fits the schema, and restarts them on a new store when that changes.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::group::Group;
use super::monitor::Monitor;
use super::stages::{Clients, Stages};
use crate::pipeline::PipelineHandle;
use crate::retry::Retry;
use crate::storage::{OpenMode, identity, shadow};
use crate::{Error, Result};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(8);
/// Short, because a batch that the new schema breaks is retried until it is aborted.
const RESTART_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs until `stop` is cancelled, then drains. A shadow pipeline never restarts after it has found a live worker,
/// because its heartbeats would hide that worker's outages.
pub async fn run(pipeline: &PipelineHandle, group: &Group, stop: &CancellationToken) -> Result<()> {
    match run_stages(pipeline, group, stop).await {
        Err(error) if shadow::is_live_worker_error(&error) && !group.can_refuse_start() => {
            tracing::error!(%error, "the pipeline has stopped, and will not restart");
            pipeline.status.set_stopped_reason(Some(error.to_string()));
            stop.cancelled().await;
            Ok(())
        }
        outcome => outcome,
    }
}

/// An invalid setting is an error at the first start, and is retried after that.
async fn run_stages(pipeline: &PipelineHandle, group: &Group, stop: &CancellationToken) -> Result<()> {
    let PipelineHandle { config, status, .. } = pipeline;
    let (mut is_first_start, mut retry) = (true, Retry::with_registry(&status.failures, "restarting the stages"));
    // A panic or a replaced mapping ends the process, unless that would end other pipelines.
    let escalate_failure = |error: Error| if group.has_several_pipelines() { Ok(Err(error)) } else { Err(error) };
    let scale_interval = |interval| status.activity.scale_interval(interval);
    loop {
        let opening = open_pipeline(pipeline, group, is_first_start);
        let Some((clients, monitor)) = stop.run_until_cancelled(opening).await.transpose()? else { return Ok(()) };
        let mut stages = Stages::start(config.clone(), status.clone(), monitor.store.clone(), clients);
        let outcome = tokio::select! {
            biased;
            () = stop.cancelled() => break stages.stop(SHUTDOWN_TIMEOUT).await,
            exit = stages.wait_for_exit() => match exit {
                Ok(Ok(())) => break stages.stop(SHUTDOWN_TIMEOUT).await,
                Ok(Err(error)) if is_first_start && group.can_refuse_start() => return Err(error),
                Ok(outcome) => outcome,
                Err(panic) => escalate_failure(panic)?,
            },
            Err(mismatch) = identity::watch_mapping(monitor.store.clone(), scale_interval) => escalate_failure(mismatch)?,
            () = monitor.wait_for_schema_change(status) => Ok(()),
        };
        let reason = outcome
            .as_ref()
            .err()
            .map_or("the schema has changed, so the mapping is being revalidated".into(), ToString::to_string);
        tracing::info!(reason, "restarting the stages");
        status.set_stopped_reason(Some(reason));
        stages.stop(RESTART_TIMEOUT).await;
        retry.handle_result(outcome).await;
        is_first_start = false;
    }
    Ok(())
}

/// Retries until the clients are built and the store is open. Only the first start creates tables: one that is missing
/// later may have been renamed.
async fn open_pipeline(pipeline: &PipelineHandle, group: &Group, is_first_start: bool) -> Result<(Clients, Monitor)> {
    let PipelineHandle { config, status, .. } = pipeline;
    let mode = if is_first_start { OpenMode::Install } else { OpenMode::RequireInstalled };
    let (mut retry, mut must_check_redis) = (Retry::new("opening the database"), is_first_start);
    loop {
        let attempt = async {
            let clients = Clients::new(config, &group.connections)?;
            if std::mem::take(&mut must_check_redis) {
                clients.check_redis_settings().await?;
            }
            if is_first_start {
                group.claim_tables(pipeline).await?;
            }
            Ok::<_, Error>((clients, Monitor::open(config, mode, status, &group.connections.database_pools).await?))
        };
        match attempt.await {
            Err(error) if shadow::is_live_worker_error(&error) => return Err(error),
            Err(error) if error.may_pass() || !is_first_start || !group.can_refuse_start() => {
                status.set_stopped_reason(Some(error.to_string()));
                retry.back_off(&error).await;
            }
            outcome => return outcome,
        }
    }
}
