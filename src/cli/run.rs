//! `run`: the worker and its HTTP server.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Outcome;
use crate::config::ConfigFile;
use crate::pipeline::PipelineHandle;
use crate::worker;

pub async fn run(files: Vec<ConfigFile>) -> Outcome {
    let (pipelines, stop) = (PipelineHandle::create_all(files), stop_on_signal()?);
    crate::http::serve(&pipelines).await?;
    worker::run(&pipelines, stop).await?;
    tracing::info!("stopped");
    Ok(true)
}

pub fn stop_on_signal() -> std::io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}
