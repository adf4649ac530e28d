//! Begins and ends transactions on pooled connections.

use std::ops::{Deref, DerefMut};

use super::{Conn, Database};
use crate::{Error, Result};

/// An open transaction. Dropping it closes its connection, which rolls it back.
///
/// Every use of the shop's SQL needs one, because it sets the shop's time zone.
pub struct Transaction(Conn<'static>);

impl Database {
    /// Commits if `work` succeeds, and otherwise rolls back.
    pub async fn write<T>(&self, work: impl AsyncFnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        self.begin().await?.run(work).await
    }

    /// Runs `work` in a transaction that only reads, and so blocks no writer of a SQLite file.
    pub async fn read<T>(&self, work: impl AsyncFnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        self.begin_with(self.dialect.build_begin_read(self.zone)).await?.run(work).await
    }

    /// For a caller that may roll back without an error. Fails if the database's precondition is violated.
    pub async fn begin(&self) -> Result<Transaction> {
        let mut transaction = self.begin_with(self.dialect.build_begin(self.zone)).await?;
        if let Some(precondition) = &self.precondition {
            let mut params = transaction.params();
            if !transaction.fetch((precondition.build_query)(&mut params), params).await?.is_empty() {
                return Err(transaction.abort(Error::Config(precondition.error_message.clone())).await);
            }
        }
        Ok(transaction)
    }

    async fn begin_with(&self, sql: String) -> Result<Transaction> {
        let mut conn = self.connect().await?;
        conn.in_transaction = true;
        conn.execute_script(sql).await.map(|()| Transaction(conn))
    }
}

impl Transaction {
    pub async fn commit(self) -> Result<()> {
        self.end("COMMIT").await
    }

    pub async fn roll_back(self) -> Result<()> {
        self.end("ROLLBACK").await
    }

    /// Rolls back after `error`, which releases the locks. Returns `error`, unless the rollback fails too.
    pub async fn abort(self, error: Error) -> Error {
        if self.is_broken { error } else { self.roll_back().await.err().unwrap_or(error) }
    }

    async fn run<T>(mut self, work: impl AsyncFnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        match work(&mut self).await {
            Ok(value) => self.commit().await.map(|()| value),
            Err(error) => Err(self.abort(error).await),
        }
    }

    async fn end(mut self, command: &str) -> Result<()> {
        let sql = self.dialect.build_end(command);
        self.execute_script(sql).await?;
        self.in_transaction = false;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Conn<'static>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
