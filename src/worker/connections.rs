//! The connections that the pipelines of a process share.
//!
//! Subscriptions are not among them. A stalled pipeline stops reading its socket, and leaves the broker by closing it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use secrecy::{ExposeSecret, SecretString};

use crate::amqp::{Broker, EventConnection};
use crate::db::SharedPools;
use crate::outbox::redis::connection::{Connector, LatestConnection};
use crate::pipeline::PipelineHandle;
use crate::{Config, Result};

/// A server's URL and CA file.
type ServerKey = (Option<String>, Option<PathBuf>);

pub struct SharedConnections {
    pub database_pools: SharedPools,
    brokers: Mutex<HashMap<ServerKey, Arc<EventConnection>>>,
    redis_servers: Mutex<HashMap<ServerKey, Arc<LatestConnection>>>,
}

impl SharedConnections {
    pub fn new(pipelines: &[PipelineHandle]) -> Self {
        let database_pools =
            SharedPools::new(&Vec::from_iter(pipelines.iter().map(|pipeline| &pipeline.config.database)));
        Self { database_pools, brokers: Mutex::default(), redis_servers: Mutex::default() }
    }

    pub fn create_broker(&self, config: &Config) -> Result<Arc<Broker>> {
        let mut broker = Broker::new(config)?;
        broker.event_connection = get_entry(&self.brokers, Some(&config.broker.url), &config.broker.ca_file);
        Ok(broker.into())
    }

    pub fn create_redis_connector(&self, Config { redis, .. }: &Config) -> Result<Connector> {
        let mut connector = Connector::new(redis)?;
        connector.latest_connection = get_entry(&self.redis_servers, redis.url.as_ref(), &redis.ca_file);
        Ok(connector)
    }
}

fn get_entry<T: Default>(
    entries: &Mutex<HashMap<ServerKey, Arc<T>>>,
    url: Option<&SecretString>,
    ca_file: &Option<PathBuf>,
) -> Arc<T> {
    let key = (url.map(|url| url.expose_secret().into()), ca_file.clone());
    entries.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone()
}
