//! Validates a statement on the server without executing it.

use super::{Conn, Handle, add_statement_to_lock_error};
use crate::Result;

impl Conn<'_> {
    /// Returns each result column's name and type. Fails if a policy would hide rows from the statement.
    pub async fn describe(&mut self, sql: &str) -> Result<Vec<(String, String)>> {
        let is_pooled = matches!(self.handle, Handle::Pooled(_));
        let begin_sql = self.dialect.get_begin_describe_sql().filter(|_| is_pooled && !self.in_transaction);
        if let Some(begin_sql) = begin_sql {
            self.in_transaction = true;
            self.execute_script(begin_sql.into()).await?;
        }
        // A unique text bypasses the statement caches of the driver and of PgBouncer, which hold the old types.
        let name = format!("order_release_{}", uuid::Uuid::new_v4().simple());
        let (timeout, driver) = self.start_request();
        let result = tokio::time::timeout(timeout, driver.describe(format!("/* {name} */ {sql}"))).await;
        let columns = self.finish_request(result);
        if begin_sql.is_some() && !self.is_broken {
            self.execute_script("ROLLBACK".into()).await?;
            self.in_transaction = false;
        }
        let columns = columns.map_err(|error| add_statement_to_lock_error(error, sql))?;
        // One script is one transaction, whether or not the caller has opened one. `sql` is known to be one statement.
        if let Some((before, after)) =
            self.dialect.get_row_security_guard().filter(|_| !is_pooled && sql.starts_with("SELECT"))
        {
            self.execute_script(format!("{before}; PREPARE {name} AS {sql}\n; DEALLOCATE {name}; {after}")).await?;
        }
        Ok(columns)
    }
}
