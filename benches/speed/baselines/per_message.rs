//! Baseline consumers that use one transaction and one ack per message.

use std::sync::Arc;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use lapin::message::Delivery;
use serde::Deserialize;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::sql::{cancel_sql, connect, restock_sql, retry_on_deadlock};
use super::subscription::subscribe;
use crate::bench_database::BenchDatabase;
use crate::harness::{Engine, Session};
use crate::timing::now;

/// Large enough that no connection waits for a message.
const PREFETCH: u16 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BaselineKind {
    /// BEGIN, cancel, restock, COMMIT.
    Textbook,
    /// One call of a stored procedure that does the same. PostgreSQL only.
    Procedure,
}

#[derive(Clone, Copy, Debug)]
pub struct Baseline {
    pub kind: BaselineKind,
    pub concurrency: usize,
    /// The number of messages to consume before stopping.
    pub order_count: usize,
}

#[derive(Deserialize)]
struct Body<'a> {
    order_id: &'a str,
}

/// One connection, with its prepared statements.
struct Handler {
    session: Session,
    kind: BaselineKind,
    cancel: SqlStr,
    restock: SqlStr,
}

impl BaselineKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Textbook => "textbook",
            Self::Procedure => "procedure",
        }
    }
}

impl Baseline {
    /// Connects and subscribes. Returns the subscription time, and a task that returns the time of the last release.
    pub async fn start(self, bench_db: &BenchDatabase, amqp_url: &str) -> (f64, AbortOnDropHandle<f64>) {
        if self.kind == BaselineKind::Procedure {
            let (cancel, restock) = (cancel_sql("= $1"), restock_sql(Engine::Postgres, "= $1"));
            let body = format!("BEGIN {cancel}; IF FOUND THEN {restock}; END IF; END");
            bench_db
                .db
                .execute(&format!("CREATE OR REPLACE PROCEDURE release(text) LANGUAGE plpgsql AS $${body}$$"))
                .await;
        }
        let handlers = join_all((0..self.concurrency).map(|_| Handler::connect_and_warm_up(bench_db, self.kind))).await;
        let (connection, consumer, subscribed_at) = subscribe(amqp_url, PREFETCH).await;
        let deliveries = Arc::new(Mutex::new(consumer.take(self.order_count)));
        let tasks: JoinSet<()> = handlers.into_iter().map(|handler| handler.consume(deliveries.clone())).collect();
        let finished = tokio::spawn(async move {
            tasks.join_all().await;
            let finished = now();
            // A quorum queue discards acks that it has not applied when the connection closes.
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            connection.close(200, "".into()).await.unwrap();
            finished
        });
        (subscribed_at, AbortOnDropHandle::new(finished))
    }
}

impl Handler {
    /// Connects, then prepares and plans the statements before timing starts, so that warm-up does not slow a short
    /// run.
    async fn connect_and_warm_up(bench_db: &BenchDatabase, kind: BaselineKind) -> Self {
        let engine = bench_db.db.engine;
        let (id, sql) = (engine.select_by_dialect("= $1", "= ?", "= ?"), |text: String| {
            AssertSqlSafe(Arc::new(text)).into_sql_str()
        });
        let session = connect(engine, &bench_db.url).await;
        let mut handler = Self { session, kind, cancel: sql(cancel_sql(id)), restock: sql(restock_sql(engine, id)) };
        // PostgreSQL can cache a generic plan from the sixth execution on.
        for _ in 0..6 {
            handler.release_order("missing").await.unwrap();
            handler.execute(handler.restock.clone(), "missing").await.unwrap();
        }
        handler
    }

    async fn consume(mut self, deliveries: Arc<Mutex<impl Stream<Item = lapin::Result<Delivery>> + Unpin>>) {
        loop {
            let Some(delivery) = deliveries.lock().await.next().await else { return };
            let delivery = delivery.unwrap();
            let body: Body<'_> = serde_json::from_slice(&delivery.data).unwrap();
            retry_on_deadlock!(self.session, self.release_order(body.order_id).await);
            delivery.ack(Default::default()).await.unwrap();
        }
    }

    async fn release_order(&mut self, id: &str) -> sqlx::Result<()> {
        if self.kind == BaselineKind::Procedure {
            return self.execute("CALL release($1)".into_sql_str(), id).await.map(drop);
        }
        self.session.try_query_rows("BEGIN").await?;
        if self.execute(self.cancel.clone(), id).await? == 1 {
            self.execute(self.restock.clone(), id).await?;
        }
        self.session.try_query_rows("COMMIT").await.map(drop)
    }

    async fn execute(&mut self, sql: SqlStr, id: &str) -> sqlx::Result<u64> {
        Ok(match &mut self.session {
            Session::Postgres(connection) => sqlx::query(sql).bind(id).execute(connection).await?.rows_affected(),
            Session::Mysql(connection) => sqlx::query(sql).bind(id).execute(connection).await?.rows_affected(),
            Session::Sqlite(_) => unreachable!("no baseline runs on SQLite"),
        })
    }
}
