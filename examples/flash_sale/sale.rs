//! The shop's side of a flash sale: it takes stock in Redis, then places the order in PostgreSQL.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use order_release::{Config, Item, Payment, Placement, Shop};
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use sqlx::{Connection, PgConnection};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SKU: &str = "TEA-1";
const STOCK_KEY: &str = "sale:stock:TEA-1";
const BUYERS_KEY: &str = "sale:buyers:TEA-1";
const PAYMENT_WINDOW: Duration = Duration::from_secs(3);
const RESTORE_TIMEOUT: Duration = Duration::from_mins(1);

/// Takes one unit for the buyer in `ARGV[1]`. Returns 0 if the sale is sold out, or the buyer already has one.
const TAKE_STOCK_SCRIPT: &str = "
    if tonumber(redis.call('GET', KEYS[1])) < 1 or redis.call('SADD', KEYS[2], ARGV[1]) == 0 then return 0 end
    redis.call('DECR', KEYS[1])
    return 1";

pub async fn run_sale(config: &Config, database_url: &str, redis_url: &str, output: &mut impl Write) -> Result<()> {
    let mut database = PgConnection::connect(database_url).await?;
    let shop = Shop::open(&mut database, config).await?;
    let redis_config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(10)));
    let mut redis = redis::Client::open(redis_url)?.get_multiplexed_async_connection_with_config(&redis_config).await?;
    redis.set(STOCK_KEY, 2).await?;
    redis.del(BUYERS_KEY).await?;
    print_state(&mut redis, "the sale opens", output).await?;

    for (buyer, is_paying) in [("ann", true), ("bob", false), ("cyd", true)] {
        let script = redis::Script::new(TAKE_STOCK_SCRIPT);
        if !script.key(STOCK_KEY).key(BUYERS_KEY).arg(buyer).invoke_async::<bool>(&mut redis).await? {
            print_state(&mut redis, &format!("{buyer} is refused"), output).await?;
            continue;
        }
        place_order(&shop, &mut database, buyer, is_paying).await?;
        let step = format!("{buyer} orders{}", if is_paying { " and pays" } else { "" });
        print_state(&mut redis, &step, output).await?;
    }

    let restore = tokio::time::timeout(RESTORE_TIMEOUT, wait_for_restore(&mut redis, "bob")).await;
    restore.map_err(|_| format!("nothing was restored within {RESTORE_TIMEOUT:?}. Check that the worker runs"))??;
    print_state(&mut redis, "bob's order expires", output).await
}

async fn place_order(shop: &Shop, database: &mut PgConnection, buyer: &str, is_paying: bool) -> Result<()> {
    let order_id = uuid::Uuid::new_v4().to_string();
    let mut transaction = database.begin().await?;
    let placement = shop.place(&mut transaction, &order_id, &[Item::new(SKU, 1)], PAYMENT_WINDOW).await?;
    if !matches!(placement, Placement::Placed) {
        return Err(format!("order {order_id} was not placed: {placement:?}").into());
    }
    let insert = sqlx::query("INSERT INTO sale_orders VALUES ($1, $2, $3)");
    insert.bind(&order_id).bind(SKU).bind(buyer).execute(&mut *transaction).await?;
    if is_paying && !matches!(shop.pay(&mut transaction, &order_id).await?, Payment::Paid) {
        return Err(format!("order {order_id} was not paid").into());
    }
    Ok(transaction.commit().await?)
}

/// The two actions are applied separately, so this waits for both.
async fn wait_for_restore(redis: &mut MultiplexedConnection, buyer: &str) -> Result<()> {
    while redis.sismember(BUYERS_KEY, buyer).await? || redis.get_int(STOCK_KEY).await? == Some(0) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn print_state(redis: &mut MultiplexedConnection, step: &str, output: &mut impl Write) -> Result<()> {
    let stock = redis.get_int(STOCK_KEY).await?.unwrap_or_default();
    let buyers = BTreeSet::from_iter(redis.smembers(BUYERS_KEY).await?);
    Ok(writeln!(output, "{step:<20} stock {stock}, buyers {buyers:?}")?)
}
