//! While Redis cannot be written, releases continue and their entries wait.

use super::*;
use crate::harness::SECOND;

#[tokio::test]
async fn entries_wait_for_redis_at_start_and_later_even_beyond_marker_ttl() {
    let (context, redis) = create_context(Engine::Postgres, "redis").await;
    let context = context.with_config("redis.marker_ttl = '5s'");
    redis.server.send_command("kill").await;
    let worker = context.start_worker().await;

    for (id, expected) in [("O1", 2), ("O2", 4)] {
        context.db.insert_order(id, &[("A", 2)]).await;
        context.db.set_deadline(id, 0).await;
        let released_at = context.db.wait_for_cancellation(id).await;
        wait_for_delivery_error(&context, "refused").await;
        let backlog = &context.program.run_json("status").await["destinations"]["redis"];
        assert!(backlog["pending"] == 1 && backlog["last_error"].is_string(), "{backlog}");
        assert!(worker.is_ready().await);
        if id == "O2" {
            context.db.wait_until_time(released_at + 7 * SECOND).await;
        }
        redis.server.send_command("start").await;
        wait_for_empty_outbox(&context).await;
        assert_eq!(redis.get_counter("stock:A").await, Some(expected));
        redis.server.send_command("kill").await;
    }

    let password = url::Url::parse(&redis.url).unwrap().password().unwrap().to_owned();
    assert!(!worker.read_output().contains(&password));
}

#[tokio::test]
async fn a_refused_write_is_retried() {
    let (context, redis) = create_context(Engine::Sqlite, "valkey").await;
    let _worker = context.start_worker().await;
    let mut connection = redis.connect().await;
    let mut execute = async |line: &str| {
        redis::Cmd::new().arg(line.split(' ').collect::<Vec<_>>()).exec_async(&mut connection).await.unwrap();
    };

    // No server listens on port 0.
    let faults = [
        ("CONFIG SET maxmemory 1", "maxmemory", "CONFIG SET maxmemory 0"),
        ("REPLICAOF 127.0.0.1 0", "read only replica", "REPLICAOF NO ONE"),
        ("ACL SETUSER worker -incrby", "docs/redis.md", "ACL SETUSER worker +incrby"),
    ];
    for ((fault, error, repair), expected) in faults.into_iter().zip(1..) {
        execute(fault).await;
        insert_cancelled_order(&context, &format!("O{expected}"), &[("A", 1)]).await;
        wait_for_delivery_error(&context, error).await;
        execute("SCRIPT FLUSH").await;
        execute(repair).await;
        wait_for_empty_outbox(&context).await;
        assert_eq!(redis.get_counter("stock:A").await, Some(expected), "{fault}");
    }
}
