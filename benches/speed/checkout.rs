//! A checkout client: one database connection that calls the library.

use std::time::Duration;

use order_release::{Config, Driver, Item, Payment, Placement, Result, Shop};

use crate::bench_database::BenchDatabase;
use crate::harness::{Engine, Program, Session};
use crate::workload::{Workload, format_sku};

const PAYMENT_WINDOW: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy)]
pub enum CheckoutAction {
    Place,
    Pay,
}

pub struct Checkout {
    session: Session,
    engine: Engine,
    shop: Shop,
    workload: Workload,
}

impl Checkout {
    pub async fn connect(bench_db: &BenchDatabase) -> Self {
        let config = Config::from_toml(&Program::new(&bench_db.url, None).to_toml()).unwrap();
        let mut session = Session::connect(&bench_db.url).await.unwrap();
        let shop = Shop::open(as_driver(&mut session), &config).await.unwrap();
        Self { session, engine: bench_db.db.engine, shop, workload: bench_db.workload }
    }

    /// Runs `action` for checkout order `n` in one transaction. The order has the workload's line count and SKUs.
    pub async fn run_transaction(&mut self, n: usize, action: CheckoutAction) -> Result<()> {
        self.session.execute(self.engine.begin_sql()).await;
        let outcome = self.execute_action(n, action).await;
        self.session.execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        outcome
    }

    async fn execute_action(&mut self, n: usize, action: CheckoutAction) -> Result<()> {
        let (id, tx) = (format!("C{n:09}"), as_driver(&mut self.session));
        match action {
            CheckoutAction::Place => {
                let (Workload { lines_per_order, sku_count, .. }, mut rng) =
                    (self.workload, fastrand::Rng::with_seed(n as u64));
                let items: Vec<_> =
                    (0..lines_per_order).map(|_| Item::new(format_sku(rng.usize(..sku_count)), 1)).collect();
                assert_eq!(self.shop.place(tx, &id, &items, PAYMENT_WINDOW).await?, Placement::Placed);
            }
            CheckoutAction::Pay => assert_eq!(self.shop.pay(tx, &id).await?, Payment::Paid),
        }
        Ok(())
    }
}

fn as_driver(session: &mut Session) -> Driver<'_> {
    match session {
        Session::Postgres(connection) => connection.into(),
        Session::Mysql(connection) => connection.into(),
        Session::Sqlite(connection) => connection.into(),
    }
}
