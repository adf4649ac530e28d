//! `demo`: sets up a small flash sale with a real worker, and cleans up afterwards.

mod sale;

use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;

use super::output::Output;
use super::{Context, Outcome};
use crate::amqp::topology::Topology;
use crate::amqp::{self, Broker, ownership};
use crate::client::built_in;
use crate::config::ConfigFile;
use crate::pipeline::PipelineHandle;
use crate::storage::{self, OpenMode, Store};
use crate::{Config, Error, Result, worker};

/// Every order id and SKU of the demo starts with this.
const PREFIX: &str = "demo-";

#[derive(clap::Args)]
pub struct Args {
    /// How many orders are placed
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    orders: u32,
    /// Keep the worker and its console running afterwards, until Ctrl-C
    #[arg(long)]
    stay: bool,
}

pub async fn run(Context { config: user_config, output }: Context, args: Args) -> Outcome {
    let directory = tempfile::tempdir()?;
    let config = Arc::new(create_config(&user_config, directory.path())?);
    // Connects to the broker and the database first, because the worker would retry them indefinitely.
    let connection = match config.broker.enabled {
        true => Some(Broker::new(&config)?.connect("demo").await?),
        false => None,
    };
    if !built_in::is_unused(&mut storage::configure_database(&config, OpenMode::Install)?.connect().await?).await? {
        let message = "the demo needs an empty database, and this one holds other tables or real orders. \
                       Unset DATABASE_URL to use a temporary SQLite file";
        return Err(Error::Config(message.into()).into());
    }
    let store = Store::open(&config, OpenMode::Install).await?;
    print_progress(
        output,
        if user_config.database.url.is_some() {
            "Database: the configured one."
        } else {
            "Database: a temporary SQLite file."
        },
    )?;
    print_progress(
        output,
        match connection {
            Some(_) => "Broker: RabbitMQ, with queues of the demo's own.",
            None => "Broker: none. This is the single-machine mode, on timers in the database alone.",
        },
    )?;

    let outcome = run_worker_and_sale(&config, &store, output, &args).await;
    built_in::delete_by_prefix(&mut store.db.connect().await?, PREFIX).await?;
    if let Some(connection) = connection {
        Topology::from_config(&config).delete(&connection).await?;
        ownership::clear_owner(&connection, &config).await?;
        amqp::close_connection(&connection).await;
    }
    outcome
}

async fn run_worker_and_sale(config: &Arc<Config>, store: &Store, output: Output, args: &Args) -> Outcome {
    let pipelines =
        PipelineHandle::create_all(vec![ConfigFile { path: Default::default(), config: (**config).clone() }]);
    let (status, stop) = (&pipelines[0].status, super::run::stop_on_signal()?);
    let address = crate::http::serve(&pipelines).await?;
    let token = config.http.token.as_ref().map_or("", |token| token.expose_secret());
    print_progress(output, &format!("Console: http://{address}/?token={token}"))?;
    let sale_task = async {
        while !status.is_subscribed() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let is_consistent = sale::run_sale(config, store, output, args.orders).await?;
        if args.stay {
            print_progress(output, "The console stays open. Press Ctrl-C to end.")?;
            stop.cancelled().await;
        }
        Ok(is_consistent)
    };
    let sale_task = async {
        let outcome = tokio::select! {
            biased;
            outcome = sale_task => outcome,
            () = stop.cancelled() => Ok(false),
        };
        stop.cancel();
        outcome
    };
    let worker_task = async {
        let _stop = stop.clone().drop_guard();
        worker::run(&pipelines, stop.clone()).await
    };
    let (outcome, worker_result) = tokio::join!(sale_task, worker_task);
    worker_result?;
    outcome
}

/// Returns the default settings, with the database and broker addresses of `user_config`.
fn create_config(user_config: &Config, directory: &std::path::Path) -> Result<Config> {
    let (name, token) = (format!("{PREFIX}{:08x}", fastrand::u32(..)), uuid::Uuid::new_v4().simple());
    let mut config = Config::from_toml(&format!(
        "http = {{ listen = '127.0.0.1:0', token = '{token}' }}
         broker = {{ exchange = '{name}', delay_queue = '{name}.delay', watch_queue = '{name}.watch', release_queue = '{name}.release' }}"
    ))?;
    let temporary = || format!("sqlite://{}", directory.join("demo.db").display()).into();
    config.database.url = Some(user_config.database.url.clone().unwrap_or_else(temporary));
    let is_broker_configured = std::env::var_os("AMQP_URL").is_some_and(|url| !url.is_empty())
        || user_config.broker.url.expose_secret() != config.broker.url.expose_secret();
    config.broker.enabled = user_config.broker.enabled && is_broker_configured;
    (config.broker.url, config.broker.ca_file) = (user_config.broker.url.clone(), user_config.broker.ca_file.clone());
    Ok(config)
}

/// Prints a progress line, unless the output is JSON.
fn print_progress(output: Output, line: &str) -> anyhow::Result<()> {
    if output.json { Ok(()) } else { super::output::print_text(&format!("{line}\n")) }
}
