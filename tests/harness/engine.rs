//! The database engines, and the test SQL that differs between their dialects.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Postgres,
    Mysql,
    Mysql57,
    Mariadb,
    Sqlite,
}

impl Engine {
    /// The engine's arguments for `scripts/servers`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mysql57 => "mysql --version 5.7",
            Self::Mariadb => "mariadb",
            _ => self.select_by_dialect("postgres", "mysql", "sqlite"),
        }
    }

    /// Returns the argument for this engine's dialect. MySQL 5.7 and MariaDB use the `mysql` argument.
    pub fn select_by_dialect<T>(self, postgres: T, mysql: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::Mysql | Self::Mysql57 | Self::Mariadb => mysql,
            Self::Sqlite => sqlite,
        }
    }

    /// The command that prints the SQL for an empty database. Only a connection reveals that a server is MySQL 5.7.
    pub fn get_print_migration_command(self) -> &'static str {
        if self == Self::Mysql57 { "migrate --print --pending" } else { "migrate --print" }
    }

    /// SQL that begins a write transaction.
    pub fn begin_sql(self) -> &'static str {
        self.select_by_dialect("BEGIN", "BEGIN", "BEGIN IMMEDIATE")
    }

    /// SQL for the current time plus `ms`, in the timestamp format of the built-in tables.
    pub fn now_plus_sql(self, ms: i64) -> String {
        self.select_by_dialect(
            format!("(clock_timestamp() + interval '{ms} milliseconds')"),
            format!("(UTC_TIMESTAMP(6) + INTERVAL {ms}000 MICROSECOND)"),
            format!("strftime('%Y-%m-%d %H:%M:%f', 'now', '{} seconds')", ms as f64 / 1000.0),
        )
    }

    /// SQL for a UTC time as whole milliseconds since the epoch.
    pub fn epoch_ms_sql(self, time: &str) -> String {
        self.select_by_dialect(
            format!("floor(extract(epoch FROM {time}) * 1000)::bigint"),
            format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {time}) DIV 1000"),
            format!("CAST(round(unixepoch({time}, 'subsec') * 1000) AS integer)"),
        )
    }

    /// SQL for the database's clock, in milliseconds since the epoch.
    pub fn now_ms_sql(self) -> String {
        self.epoch_ms_sql(&self.now_plus_sql(0))
    }

    /// SQL that creates a trigger, which runs `statement` for each updated row that matches `condition`.
    pub fn create_trigger_sql(self, name: &str, table: &str, condition: &str, statement: &str) -> String {
        let create = format!("CREATE TRIGGER {name} AFTER UPDATE ON {table} FOR EACH ROW");
        self.select_by_dialect(
            format!(
                "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
                     AS $$ BEGIN {statement}; RETURN NULL; END $$;
                 {create} WHEN ({condition}) EXECUTE FUNCTION {name}()"
            ),
            format!("{create} IF {condition} THEN {statement}; END IF"),
            format!("{create} WHEN {condition} BEGIN {statement}; END"),
        )
    }
}

/// Generates one test per listed engine from `async fn test(engine: Engine)`, named like `test::mysql`.
macro_rules! on_engines {
    ($engines:tt: $($test:ident),+ $(,)?) => {
        $(mod $test { $crate::harness::on_engines!(@tests $test $engines); })+
    };
    (@tests $test:ident [$($engine:ident),+]) => {
        $(#[tokio::test]
        async fn $engine() {
            super::$test($crate::harness::on_engines!(@engine $engine)).await;
        })+
    };
    (@engine postgres) => { $crate::harness::Engine::Postgres };
    (@engine mysql) => { $crate::harness::Engine::Mysql };
    (@engine mysql57) => { $crate::harness::Engine::Mysql57 };
    (@engine mariadb) => { $crate::harness::Engine::Mariadb };
    (@engine sqlite) => { $crate::harness::Engine::Sqlite };
}

macro_rules! on_every_engine {
    ($($test:ident),+ $(,)?) => {
        $crate::harness::on_engines!([postgres, mysql, mysql57, mariadb, sqlite]: $($test),+);
    };
}

/// For tests of row locks, accounts or connections, which SQLite does not have.
macro_rules! on_servers {
    ($($test:ident),+ $(,)?) => {
        $crate::harness::on_engines!([postgres, mysql, mysql57, mariadb]: $($test),+);
    };
}

pub(crate) use {on_engines, on_every_engine, on_servers};
