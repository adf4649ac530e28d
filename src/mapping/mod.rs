//! The mapping of the shop's tables, validated against the live database. Each error names its config key.

mod batching;
pub mod lines;
mod lint;
pub mod orders;
mod redis;
mod restore;
pub mod statements;
pub mod stock;
pub mod sweep;
pub mod table;
mod timestamp;
mod union;
mod value;

use crate::config::{AlsoConfig, MappingConfig};
use crate::db::catalog::Catalog;
use crate::db::template::{self, Template};
use crate::db::{Conn, Params, SqlType};
use crate::domain::destination::Destination;
use crate::domain::order_id::InvalidId;
use crate::domain::stock::Precision;
use crate::domain::zone::{self, Zone};
use crate::domain::{OrderId, Time};
use crate::{Config, Fault, Result};
use lines::LinesQuery;
pub use redis::RedisAction;
pub use restore::Restore;
use table::{Column, Key, Table, add_config_key, split_name};
pub use timestamp::TimestampExpression;

#[derive(Debug)]
pub struct Mapping {
    /// The dialect of the server that the mapping was validated on.
    pub dialect: &'static dyn crate::db::Dialect,
    pub table: Table,
    pub id: Column,
    /// A row that does not meet this condition does not exist for the mapping.
    pub filter: Option<String>,
    /// `orders.unpaid`, together with `filter`.
    pub unpaid: String,
    pub hold: Option<String>,
    pub paid: Option<String>,
    pub created: Option<TimestampExpression>,
    pub deadline: Option<TimestampExpression>,
    /// `None` if a release deletes the row instead.
    pub cancel: Option<Template>,
    pub also: Vec<AlsoStatement>,
    /// The event's extra fields.
    pub fields: Vec<Column>,
    /// The expression whose text replaces the event's JSON body.
    pub event_body: Option<Column>,
    /// The columns that the `also` statements use as parameters.
    pub parameters: Vec<Column>,
    pub restores: Vec<Restore>,
    pub redis_actions: Vec<RedisAction>,
    pub zone: Zone,
    pub is_built_in: bool,
    /// It was validated for shadow mode, in which the account needs no privilege to write the shop's tables.
    pub is_shadow: bool,
    /// See [`Config::detects_late_payments`].
    pub detects_late_payments: bool,
    /// The destinations for which a release or a reminder writes outbox rows.
    pub destinations: Vec<Destination>,
    /// Whether every expression on an order provably reads only the order's row.
    pub reads_one_row: bool,
    /// Whether one transaction for many orders provably leaves the same tables as one transaction per order.
    pub is_batchable: bool,
    /// Why `is_batchable` is false.
    pub unbatchable_reason: Option<String>,
}

/// An entry of `orders.also`. `sql` runs for each released order that satisfies `when`.
#[derive(Debug)]
pub struct AlsoStatement {
    pub sql: Template,
    pub when: Option<String>,
}

/// The time zone of timestamp columns that have none.
pub fn get_zone(config: &Config) -> Option<Zone> {
    if config.uses_built_in_tables() { Some(zone::get_utc()) } else { config.database.time_zone }
}

impl Mapping {
    pub async fn validate(conn: &mut Conn<'_>, config: &Config) -> Result<Self> {
        let mapping_config = config.get_mapping();
        let engine = conn.dialect.get_engine();
        lint::check_mapping(engine, &mapping_config)?;
        let orders_config = &mapping_config.orders;
        let zone = get_zone(config);
        let id = ("id", std::slice::from_ref(&orders_config.id));
        let (table, mut id) = Table::describe(conn, "orders", &orders_config.table, id).await?;
        let filter = validate_condition(conn, &table, "orders.filter", orders_config.filter.as_deref()).await?;
        let unpaid = validate_condition(conn, &table, "orders.unpaid", Some(&orders_config.unpaid)).await?;
        let unpaid = unpaid.unwrap_or_default();
        let parse_cancel = |sql| parse_assignments(conn, &table, "orders.cancel", sql, zone.as_ref());
        let cancel = orders_config.cancel.as_deref().map(parse_cancel).transpose()?;
        let mut mapping = Self {
            dialect: conn.dialect,
            id: id.remove(0),
            unpaid: filter.as_ref().map(|filter| format!("({filter} AND {unpaid})")).unwrap_or(unpaid),
            filter,
            hold: validate_condition(conn, &table, "orders.hold", orders_config.hold.as_deref()).await?,
            paid: validate_condition(conn, &table, "orders.paid", orders_config.paid.as_deref()).await?,
            created: TimestampExpression::validate(
                conn,
                &table,
                "orders.created",
                orders_config.created.as_deref(),
                zone,
            )
            .await?,
            deadline: TimestampExpression::validate(
                conn,
                &table,
                "orders.deadline",
                orders_config.deadline.as_deref(),
                zone,
            )
            .await?,
            cancel,
            also: Vec::new(),
            fields: Vec::new(),
            event_body: None,
            parameters: Vec::new(),
            restores: Vec::new(),
            redis_actions: Vec::new(),
            zone: zone.unwrap_or_else(zone::get_utc),
            is_built_in: config.uses_built_in_tables(),
            detects_late_payments: config.detects_late_payments(),
            is_shadow: config.is_shadow(),
            destinations: config.list_destinations(),
            reads_one_row: false,
            is_batchable: false,
            unbatchable_reason: None,
            table,
        };
        for (name, sql) in &config.event.fields {
            let field = Column::describe(conn, name, to_expression(sql), &mapping.table.sql).await;
            mapping.fields.push(field.map_err(add_config_key(&format!("event.fields.{name}")))?);
        }
        if let Some(sql) = &config.event.body {
            let body = Column::describe(conn, "body", to_expression(sql), &mapping.table.sql).await;
            mapping.event_body = Some(body.map_err(add_config_key("event.body"))?);
        }
        for also in &orders_config.also {
            mapping.add_also(conn, also).await?;
        }
        mapping.reads_one_row =
            mapping.table.has_primary_key && mapping.list_expressions().all(|sql| template::is_row_local(engine, sql));
        for (name, restore) in &mapping_config.restore {
            mapping.restores.push(Restore::validate(conn, name, restore, &mapping.id, zone.as_ref()).await?);
        }
        for (name, action) in &mapping_config.redis_actions {
            mapping.redis_actions.push(RedisAction::validate(conn, name, action, &mapping.id).await?);
        }
        for (key, sql, _) in mapping.list_write_statements(conn, None) {
            match conn.describe(&sql).await {
                // MySQL checks the privileges of a statement when it is prepared.
                Err(error) if mapping.is_shadow && error.fault() == Fault::Forbidden => {}
                described => drop(described.map_err(add_config_key(&key))?),
            }
        }
        let tables = mapping_config.restore.values().map(|restore| &restore.table).chain([&orders_config.table]);
        let batching_result = match Catalog::read(conn, tables.filter_map(|table| split_name(table).0).collect()).await
        {
            Ok(catalog) => mapping.check_batching(conn, &catalog, config, &mapping_config),
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => Err(format!("the catalog cannot be read ({error})")),
        };
        (mapping.is_batchable, mapping.unbatchable_reason) = (batching_result.is_ok(), batching_result.err());
        Ok(mapping)
    }

    /// The error is the reason why orders must be released one at a time.
    fn check_batching(
        &mut self,
        conn: &Conn<'_>,
        catalog: &Catalog,
        config: &Config,
        mapping_config: &MappingConfig,
    ) -> Result<(), String> {
        let mut key_columns: Vec<_> = self
            .table
            .key
            .iter()
            .chain([&self.id])
            .map(|column| (&*mapping_config.orders.table, &*column.name))
            .collect();
        for (restore, restore_config) in self.restores.iter_mut().zip(mapping_config.restore.values()) {
            if restore.precision != Precision::Exact {
                return Err(format!("restore.{} is floating-point, so a sum is rounded differently", restore.name));
            }
            restore.load_scale(catalog, &restore_config.table);
            key_columns.extend(
                restore.table.key.iter().chain(&restore.key).map(|column| (&*restore_config.table, &*column.name)),
            );
        }
        let fields = config.event.list_expressions().map(String::as_str).collect();
        batching::check_statements(
            conn.dialect.get_engine(),
            catalog,
            &batching::Statements { config: mapping_config, fields, key_columns },
        )
    }

    async fn add_also(&mut self, conn: &mut Conn<'_>, config: &AlsoConfig) -> Result<()> {
        let (key, (sql, when)) = (format!("orders.also[{}]", self.also.len()), config.as_parts());
        let engine = conn.dialect.get_engine();
        let names: Vec<_> = template::list_parameters(engine, sql).filter(|name| *name != "now").collect();
        for name in names {
            let column = self.table.describe_column(conn, name).await.map_err(add_config_key(&key))?;
            self.parameters.push(Column { name: name.into(), ..column });
        }
        let when = validate_condition(conn, &self.table, &format!("{key}.when"), when.map(String::as_str)).await?;
        self.also.push(AlsoStatement { sql: Template::parse(engine, &template::to_fragment(sql)), when });
        Ok(())
    }

    /// Whether a release deletes the order's row.
    pub fn deletes_orders(&self) -> bool {
        self.cancel.is_none()
    }

    /// The condition that each order of the mapping meets, paid or not.
    pub fn get_filter(&self) -> &str {
        self.filter.as_deref().unwrap_or("1 = 1")
    }

    pub fn has_reminders(&self) -> bool {
        self.destinations.iter().any(|destination| destination.receives_reminders())
    }

    pub fn list_lines_queries(&self) -> impl Iterator<Item = &LinesQuery> {
        let rows = self.redis_actions.iter().flat_map(|action| &action.rows);
        self.restores.iter().flat_map(|restore| &restore.lines).chain(rows)
    }

    /// The expressions that are selected for each order.
    fn list_expressions(&self) -> impl Iterator<Item = &str> {
        let timestamps = [&self.created, &self.deadline].into_iter().flatten().map(|timestamp| &timestamp.sql);
        let fields = self.fields.iter().chain(&self.event_body).map(|field| &field.sql);
        let conditions = self.also.iter().filter_map(|also| also.when.as_ref());
        [&self.unpaid]
            .into_iter()
            .chain(&self.hold)
            .chain(conditions)
            .chain(timestamps)
            .chain(fields)
            .map(String::as_str)
    }

    /// The primary key of the order `id`, if it can be derived without a query.
    pub fn derive_primary_key(&self, id: &OrderId) -> Option<Key> {
        let is_primary_key = self.table.has_primary_key && self.table.is_keyed_by(std::slice::from_ref(&self.id));
        (is_primary_key && self.id.can_hold(id)).then(|| vec![id.to_string()])
    }

    /// UUIDs and hexadecimal ids ignore case. Any other id must match exactly.
    pub fn parse_id(&self, text: &str) -> Result<OrderId, InvalidId> {
        OrderId::parse(text, value::get_id_format(&self.id.ty))
    }

    /// Binds `now` as a local time in `zone`, and returns the expression for `:now`.
    pub fn bind_now(&self, params: &mut Params, now: Time) -> String {
        let local_time = params.time(zone::to_local_time(self.zone, now).and_utc());
        params.dialect.to_timestamp(&local_time, SqlType::Timestamp)
    }
}

fn to_expression(sql: &str) -> String {
    format!("({})", template::to_fragment(sql))
}

async fn validate_condition(
    conn: &mut Conn<'_>,
    table: &Table,
    key: &str,
    sql: Option<&str>,
) -> Result<Option<String>> {
    let Some(sql) = sql.map(to_expression) else { return Ok(None) };
    conn.describe(&format!("SELECT 1 FROM {} WHERE {sql}", table.sql)).await.map_err(add_config_key(key))?;
    Ok(Some(sql))
}

fn parse_assignments(conn: &Conn<'_>, table: &Table, key: &str, sql: &str, zone: Option<&Zone>) -> Result<Template> {
    let assignments = Template::parse(conn.dialect.get_engine(), &template::to_fragment(sql));
    let has_now_parameter = assignments.has_parameters();
    if has_now_parameter && zone.is_none() && timestamp::has_local_times(conn.dialect, table, sql) {
        return Err(timestamp::build_missing_zone_error(key));
    }
    Ok(assignments)
}
