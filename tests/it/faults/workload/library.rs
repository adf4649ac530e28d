//! Workload tasks that cancel and extend orders through the library.

use std::error::Error;
use std::time::Duration;

use order_release::{Config, Extension, Shop};
use sqlx::Connection;

use super::Workload;
use crate::faults::history::format_order_id;
use crate::harness::Session;

#[derive(Clone, Copy)]
pub enum Call {
    Cancel,
    /// Extends the deadline to this many milliseconds from now.
    Extend(i64),
}

type CallResult<T> = Result<T, Box<dyn Error>>;

/// Compiles the body once for each driver's own connection type.
macro_rules! on_driver {
    ($session:expr, |$connection:ident| $body:expr) => {
        match $session {
            Session::Postgres($connection) => $body,
            Session::Mysql($connection) => $body,
            Session::Sqlite($connection) => $body,
        }
    };
}

impl Workload<'_> {
    pub(super) async fn call_library(&self) {
        let (cluster, mut client) = (self.cluster, None);
        let config =
            Config::from_toml(&cluster.build_program(&self.library_url, &cluster.get_node_urls()[0]).to_toml())
                .unwrap();
        while let Some(batch) = self.wait_for_batch(&self.calls).await {
            for (order, call) in batch {
                if client.is_none() {
                    client = open_shop(&self.library_url, &config).await.ok();
                }
                let Some((session, shop)) = &mut client else { break };
                let before = cluster.now();
                let extended = execute_call(session, shop, &format_order_id(order), call).await;
                if let Call::Extend(time) = call {
                    let order = &mut cluster.history.borrow_mut().orders[order];
                    match extended {
                        Ok(true) => {
                            (order.extended_until, order.maybe_extended_until) = (before + time, cluster.now() + time)
                        }
                        Ok(false) => {}
                        Err(_) => order.maybe_extended_until = cluster.now() + time,
                    }
                }
                client.take_if(|_| extended.is_err());
            }
        }
    }
}

async fn open_shop(url: &str, config: &Config) -> CallResult<(Session, Shop)> {
    let mut session = Session::connect(url).await?;
    let shop = on_driver!(&mut session, |connection| Shop::open(connection, config).await?);
    Ok((session, shop))
}

/// Runs `call` in its own transaction, and returns whether it extended the order.
async fn execute_call(session: &mut Session, shop: &Shop, id: &str, call: Call) -> CallResult<bool> {
    on_driver!(session, |connection| {
        let mut transaction = connection.begin().await?;
        let extended = match call {
            Call::Cancel => shop.cancel(&mut transaction, id).await.map(|_| false)?,
            Call::Extend(time) => {
                let extension = shop.extend(&mut transaction, id, Duration::from_millis(time as u64)).await?;
                matches!(extension, Extension::Extended { .. })
            }
        };
        transaction.commit().await?;
        Ok(extended)
    })
}
