//! The SQL and session settings that all baselines share.

use crate::harness::{Engine, Session};

/// SQL that cancels the unpaid orders whose id satisfies `id_predicate`, such as `= $1`.
pub(super) fn cancel_sql(id_predicate: &str) -> String {
    format!("UPDATE orders SET status = 'cancelled' WHERE id {id_predicate} AND status = 'pending'")
}

/// SQL that restores the stock of the orders whose id satisfies `id_predicate`. Locks inventory rows in SKU order.
pub(super) fn restock_sql(engine: Engine, id_predicate: &str) -> String {
    let lines = format!(
        "SELECT sku, sum(quantity) AS total FROM order_items WHERE order_id {id_predicate} GROUP BY sku ORDER BY sku"
    );
    let set = "SET available = available + total, reserved = reserved - total";
    match engine {
        Engine::Postgres => format!("UPDATE inventory {set} FROM ({lines}) AS l WHERE inventory.sku = l.sku"),
        // Without LIMIT, MySQL ignores the ORDER BY of a derived table.
        _ => format!("UPDATE ({lines} LIMIT 1000000) AS l STRAIGHT_JOIN inventory ON inventory.sku = l.sku {set}"),
    }
}

/// Opens a session that uses index scans, which preserve the lock order, and takes no gap locks.
pub(super) async fn connect(engine: Engine, url: &str) -> Session {
    let mut session = Session::connect(url).await.unwrap();
    let settings = engine.select_by_dialect(
        "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off",
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        "",
    );
    session.execute(settings).await;
    session
}

/// Retries the transaction `$attempt` while it fails with a deadlock or serialization error.
macro_rules! retry_on_deadlock {
    ($session:expr, $attempt:expr) => {
        while let Err(error) = $attempt {
            let code = error.as_database_error().and_then(|error| error.code());
            assert!(matches!(code.as_deref(), Some("40001" | "40P01")), "{error}");
            $session.execute("ROLLBACK").await;
        }
    };
}
pub(super) use retry_on_deadlock;
