//! The example of docs/flash-sale.md.

#[path = "../../../examples/flash_sale/sale.rs"]
mod sale;

use order_release::Config;

use crate::harness::{Engine, Redis, TestContext};

#[tokio::test]
async fn example_prints_the_documented_output() {
    let (context, redis) = tokio::join!(TestContext::without_broker(Engine::Postgres), Redis::start("redis"));
    context.db.execute(include_str!("../../../examples/flash_sale/schema.sql")).await;
    let program =
        redis.configure_program(&context.program).with_config(include_str!("../../../examples/flash_sale/worker.toml"));
    program.run("stock set TEA-1 100").await;
    let _worker = program.start_worker().await;

    let (config, mut output) = (Config::from_toml(&program.to_toml()).unwrap(), Vec::new());
    sale::run_sale(&config, &context.db.url, redis.server.get_property("nodes"), &mut output).await.unwrap();

    let (_, code_block) = include_str!("../../../docs/flash-sale.md").split_once("```text\n").unwrap();
    assert_eq!(String::from_utf8(output).unwrap(), code_block.split_once("```").unwrap().0);
    assert_eq!(context.db.get_stock("TEA-1").await, (99, 0));
}
