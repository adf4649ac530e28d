//! An empty database for one test.

use std::sync::Mutex;

use tempfile::TempDir;
use url::Url;

use super::{Engine, Server, Session, unique_name, wait_until, with_credentials};

pub struct Database {
    pub engine: Engine,
    pub name: String,
    /// Connection URL with all privileges.
    pub url: String,
    idle_sessions: Mutex<Vec<Session>>,
    _directory: Option<TempDir>,
}

impl Database {
    /// Creates a database on the engine's shared server. A SQLite file is created by its first connection.
    pub async fn create(engine: Engine) -> Self {
        if engine != Engine::Sqlite {
            return Self::create_on(engine, &Server::get_shared(engine.name()).await).await;
        }
        let directory = TempDir::new().unwrap();
        Self {
            engine,
            name: "main".to_owned(),
            url: format!("sqlite://{}/shop.db", directory.path().display()),
            idle_sessions: Mutex::default(),
            _directory: Some(directory),
        }
    }

    pub async fn create_on(engine: Engine, server: &Server) -> Self {
        let name = unique_name();
        let mut url = Url::parse(server.get_property("url")).unwrap();
        let mut admin = Session::connect(url.as_str()).await.unwrap();
        admin.execute(&format!("CREATE DATABASE {name}")).await;
        url.set_path(&name);
        if engine == Engine::Postgres {
            // A debug build needs about 100 ms per login with the default `scram_iterations`.
            let password = url.password().unwrap();
            let role = format!("SET scram_iterations = 1; CREATE ROLE {name} SUPERUSER LOGIN PASSWORD '{password}'");
            admin.execute(&role).await;
            url.set_username(&name).unwrap();
        }
        Self { engine, name, url: url.into(), idle_sessions: Mutex::default(), _directory: None }
    }

    /// Creates an account that may read and write the existing tables and owns none. Returns its name and URL.
    pub async fn create_account(&self) -> (String, String) {
        let (user, database) = (unique_name(), &self.name);
        let grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON";
        let postgres = format!(
            "SET scram_iterations = 1; CREATE ROLE {user} LOGIN PASSWORD '{user}';
             {grant} ALL TABLES IN SCHEMA public TO {user}"
        );
        let mut mysql = format!("CREATE USER {user} IDENTIFIED BY '{user}'");
        if self.engine != Engine::Postgres {
            for table in self.query_lines("SHOW TABLES").await {
                mysql += &format!("; {grant} {database}.{table} TO {user}");
            }
        }
        self.execute(self.engine.select_by_dialect(&postgres, &mysql, &mysql)).await;
        let url = with_credentials(&self.url, &user);
        (user, url)
    }

    /// Returns a working connection from the idle pool, or a new one, for example after a server restart.
    pub async fn get_session(&self) -> Session {
        let take_idle = || self.idle_sessions.lock().unwrap().pop();
        while let Some(mut session) = take_idle() {
            if session.try_query_rows("SELECT 1").await.is_ok() {
                return session;
            }
        }
        Session::connect(&self.url).await.unwrap()
    }

    /// Begins a transaction and runs `sql`. The returned session holds the locks until it commits or rolls back.
    pub async fn begin(&self, sql: &str) -> Session {
        let mut session = self.get_session().await;
        session.execute(self.engine.begin_sql()).await;
        session.execute(sql).await;
        session
    }

    pub async fn query_rows(&self, sql: &str) -> Vec<Vec<String>> {
        let mut session = self.get_session().await;
        let rows = session.query_rows(sql).await;
        self.idle_sessions.lock().unwrap().push(session);
        rows
    }

    pub async fn execute(&self, sql: &str) {
        self.query_rows(sql).await;
    }

    /// Runs several statements as one transaction.
    pub async fn execute_transaction(&self, sql: &str) {
        let mut session = self.begin(sql).await;
        session.execute("COMMIT").await;
        self.idle_sessions.lock().unwrap().push(session);
    }

    /// Returns each row as one string of space-separated values, for compact assertions.
    pub async fn query_lines(&self, sql: &str) -> Vec<String> {
        let rows = self.query_rows(sql).await;
        rows.iter().map(|row| row.join(" ")).collect()
    }

    /// Asserts that `sql` returns exactly one row, and returns it in the format of [`Self::query_lines`].
    pub async fn query_value(&self, sql: &str) -> String {
        let mut lines = self.query_lines(sql).await;
        assert_eq!(lines.len(), 1, "{sql} returned {lines:?}");
        lines.remove(0)
    }

    pub async fn query_number(&self, sql: &str) -> i64 {
        let value = self.query_value(sql).await;
        let number = value.parse();
        number.unwrap_or_else(|_| panic!("{sql} returned {value}"))
    }

    /// Counts rows, as in `count_rows("orders WHERE status = 'paid'")`.
    pub async fn count_rows(&self, from: &str) -> i64 {
        self.query_number(&format!("SELECT count(*) FROM {from}")).await
    }

    /// The database's clock, in milliseconds since the epoch.
    pub async fn now_ms(&self) -> i64 {
        let now = self.engine.now_ms_sql();
        self.query_number(&format!("SELECT {now}")).await
    }

    pub async fn wait_until_time(&self, time: i64) {
        wait_until("the database clock", async || self.now_ms().await >= time).await;
    }

    /// Installs a trigger that inserts `id` and the current time into `cancellations` for each update of `table` that
    /// matches `cancelled`. Tests thus check the time and count of cancellations independently of the worker.
    pub async fn install_audit_trigger(&self, table: &str, id: &str, cancelled: &str) {
        let charset = self.engine.select_by_dialect("", "CHARSET = utf8mb4", "");
        self.execute(&format!("CREATE TABLE cancellations (order_id varchar(255), at_ms bigint) {charset}")).await;
        let now = self.engine.now_ms_sql();
        let insert = format!("INSERT INTO cancellations VALUES ({id}, {now})");
        self.execute(&self.engine.create_trigger_sql("audit_cancellation", table, cancelled, &insert)).await;
    }

    /// Waits until the audit trigger records the order's cancellation, and returns its time. Panics on duplicates.
    pub async fn wait_for_cancellation(&self, id: &str) -> i64 {
        let audit_rows = format!("cancellations WHERE order_id = '{id}'");
        wait_until(&format!("the release of {id}"), async || self.count_rows(&audit_rows).await > 0).await;
        self.query_number(&format!("SELECT at_ms FROM {audit_rows}")).await
    }

    /// Waits for the order's release, and asserts that it did not precede `deadline`.
    pub async fn assert_released_after(&self, id: &str, deadline: i64) {
        let early_ms = deadline - self.wait_for_cancellation(id).await;
        assert!(early_ms <= 0, "{id} was released {early_ms} ms early");
    }
}
