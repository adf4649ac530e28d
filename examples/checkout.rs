//! A checkout that places two orders and pays for one. The worker releases the other after five seconds.
//!
//! With DATABASE_URL (PostgreSQL) and AMQP_URL set, and `order-release run` running:
//!
//! ```text
//! order-release stock set TEA-1 10
//! cargo run --example checkout
//! ```

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use order_release::{Config, Item, OrderCreated, Payment, Placement, Producer, Shop};

const PAYMENT_WINDOW: Duration = Duration::from_secs(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config = Config::load(None)?;
    let pool = sqlx::PgPool::connect(&std::env::var("DATABASE_URL")?).await?;
    let shop = Shop::open(&mut pool.acquire().await?, &config).await?;
    let producer = Producer::new(&config)?;

    let timestamp_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let (paid_order_id, unpaid_order_id) = (format!("A{timestamp_ms}"), format!("B{timestamp_ms}"));
    for id in [&paid_order_id, &unpaid_order_id] {
        let mut tx = pool.begin().await?;
        // The shop's own rows, such as the delivery address, belong in this transaction too.
        match shop.place(&mut tx, id, &[Item::new("TEA-1", 2)], PAYMENT_WINDOW).await? {
            Placement::Placed => tx.commit().await?,
            rejection => return Err(format!("order {id} was not placed: {rejection:?}").into()),
        }
        // If this fails the order still has its deadline, and the worker's sweep finds it.
        producer.publish(&OrderCreated::new(id, PAYMENT_WINDOW)?).await?;
        println!("placed {id}");
    }

    let mut tx = pool.begin().await?;
    let payment = shop.pay(&mut tx, &paid_order_id).await?;
    tx.commit().await?;
    match payment {
        Payment::Paid | Payment::AlreadyPaid | Payment::Revived => println!("paid {paid_order_id}"),
        Payment::TooLate | Payment::NotFound => println!("refund {paid_order_id}"),
    }
    println!("In five seconds, try: order-release order show {unpaid_order_id}");
    Ok(())
}
