//! Named pipelines, and several pipelines in one process.

mod isolation;
mod monitoring;
mod names;
mod recipes;
mod refusals;
mod sharing;

use crate::harness::{Database, Message, Program};

/// Creates the table `{name}_order`, and returns `program` as a pipeline for it, with its own routes and queues.
pub async fn create_pipeline(db: &Database, program: &Program, name: &str) -> Program {
    db.execute(&format!("CREATE TABLE {name}_order (id varchar(20) PRIMARY KEY, status varchar(20) NOT NULL)")).await;
    program.with_config(&format!(
        r#"name = "{name}"
           orders = {{ table = "{name}_order", id = "id", unpaid = "status = 'open'", cancel = "status = 'closed'" }}
           [broker]
           create_key = "{name}.create"
           release_key = "{name}.release"
           delay_queue = "{name}.delay"
           watch_queue = "{name}.watch"
           release_queue = "{name}.release""#
    ))
}

/// Inserts an order for the pipeline `name`, and returns its message, which expires at once.
pub async fn insert_order(db: &Database, name: &str, id: &str) -> Message {
    db.execute(&format!("INSERT INTO {name}_order (id, status) VALUES ('{id}', 'open')")).await;
    Message::created(id).with_ttl(1).with_route(crate::harness::EXCHANGE, &format!("{name}.create"))
}

async fn wait_for_status(db: &Database, table: &str, id: &str, expected: &str) {
    let sql = format!("SELECT status FROM {table} WHERE id = '{id}'");
    crate::harness::wait_until_equal(&sql, async || db.query_value(&sql).await, expected).await;
}
