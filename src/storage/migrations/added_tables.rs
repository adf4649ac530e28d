//! The tables that migrations after the first create. Each index is a constraint, so one statement creates everything.

use super::ddl::DdlStep;
use crate::db::{Engine, Namespace};
use crate::domain::destination::Destination;
use crate::storage::{outbox, reminders};

pub struct AddedTable {
    pub migration: i64,
    pub table: &'static str,
    build_columns: fn(Engine) -> String,
}

pub const ADDED_TABLES: &[AddedTable] = &[
    AddedTable::for_outbox(3, Destination::Webhook),
    AddedTable::for_outbox(3, Destination::Redis),
    AddedTable::for_outbox(3, Destination::AmqpReminders),
    AddedTable::for_outbox(3, Destination::WebhookReminders),
    AddedTable { migration: 3, table: reminders::TABLE, build_columns: build_reminder_columns },
];

impl AddedTable {
    const fn for_outbox(migration: i64, destination: Destination) -> Self {
        Self { migration, table: outbox::get_table(destination), build_columns: build_outbox_columns }
    }

    pub fn build_step(&self, engine: Engine, namespace: &Namespace) -> DdlStep {
        let (table, columns) = (namespace.qualify(self.table), (self.build_columns)(engine));
        let options =
            if engine == Engine::MySql { " ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin" } else { "" };
        DdlStep {
            description: format!("migration {}: create {table}", self.migration),
            sql: format!("CREATE TABLE IF NOT EXISTS {table} ({columns}\n){options};"),
        }
    }
}

fn build_outbox_columns(engine: Engine) -> String {
    let (id_type, json_type) = match engine {
        Engine::Postgres => ("bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "text"),
        Engine::MySql => ("bigint AUTO_INCREMENT PRIMARY KEY", "longtext"),
        Engine::Sqlite => ("integer PRIMARY KEY AUTOINCREMENT", "text"),
    };
    format!(
        "
    id {id_type},
    at bigint NOT NULL,
    size bigint NOT NULL,
    claimed_until bigint DEFAULT 0,
    events {json_type} NOT NULL,
    attempt_count bigint,
    last_error text,
    UNIQUE (claimed_until, id)"
    )
}

fn build_reminder_columns(engine: Engine) -> String {
    let order_id_type = match engine {
        Engine::Postgres => "text COLLATE \"C\"",
        Engine::MySql => "varbinary(255)",
        Engine::Sqlite => "text",
    };
    format!(
        "
    order_id {order_id_type} NOT NULL,
    expires_at bigint NOT NULL,
    remind_before bigint NOT NULL,
    at bigint NOT NULL,
    event_id varchar(36) NOT NULL,
    PRIMARY KEY (order_id, expires_at, remind_before),
    UNIQUE (expires_at, event_id)"
    )
}
