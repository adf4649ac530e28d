//! A payment after the release revives the order or is refused, and `audit` detects inconsistent data.

use serde_json::Value;

use crate::harness::{Engine, HOUR, TestContext, on_every_engine};

on_every_engine!(
    late_payment_revives_an_order_only_if_all_its_stock_is_available,
    audit_detects_each_kind_of_inconsistency
);

async fn late_payment_revives_an_order_only_if_all_its_stock_is_available(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    for id in ["first", "second"] {
        context.program.run(&format!("order place {id} A=2 B=3 B=3")).await;
        context.program.run(&format!("order cancel {id}")).await;
    }
    let pay =
        async |line: &str| context.program.try_run(&format!("order pay {line} --json")).await.json()["outcome"].clone();
    assert_eq!(pay("first").await, "too_late");
    assert_eq!(pay("first --revive").await, "revived");
    assert_eq!(pay("first --revive").await, "already_paid");
    assert_eq!(pay("second --revive").await, "too_late");
    assert_eq!((context.db.get_stock("A").await, context.db.get_stock("B").await), ((8, 0), (4, 0)));
    assert_eq!(
        context.db.query_lines("SELECT id, status FROM orders ORDER BY id").await,
        ["first paid", "second cancelled"]
    );
    context.program.run("audit").await;
}

async fn audit_detects_each_kind_of_inconsistency(engine: Engine) {
    let context = TestContext::without_broker(engine).await;
    for id in ["healthy", "overwritten", "overdue", "forgotten"] {
        context.program.run(&format!("order place {id} A=1")).await;
    }
    context.program.run("order cancel overwritten").await;
    context.program.run("audit").await;

    context.program.run("order place short B=2").await;
    context.db.execute("UPDATE inventory SET reserved = reserved - 1").await;
    context.program.run("order cancel short").await;
    context.db.execute("UPDATE orders SET status = 'paid' WHERE id = 'overwritten'").await;
    context.db.set_deadline("overdue", -HOUR).await;
    let clear_deadline = format!(
        "UPDATE orders SET expires_at = NULL, created_at = {} WHERE id = 'forgotten'",
        engine.now_plus_sql(-HOUR)
    );
    context.db.execute(&clear_deadline).await;

    let audit = context.program.try_run("audit --json").await;
    assert_eq!(audit.code, Some(1));
    let findings = audit.json()["findings"].as_array().unwrap().clone();
    let problem =
        |finding: &Value| (finding["level"] == "problem").then(|| finding["message"].as_str().unwrap().to_owned());
    let problems: Vec<_> = findings.iter().filter_map(problem).collect();
    let expected =
        ["order overwritten was", "order short had", "order overdue is", "order forgotten is", "A has 2 reserved"];
    assert_eq!(problems.len(), expected.len(), "{problems:?}");
    assert!(problems.iter().zip(expected).all(|(problem, start)| problem.starts_with(start)), "{problems:?}");
}
