//! A flash sale in which one of two buyers does not pay. docs/flash-sale.md has the commands that run it.

mod sale;

#[tokio::main(flavor = "current_thread")]
async fn main() -> sale::Result<()> {
    let config = order_release::Config::load(Some("examples/flash_sale/worker.toml".as_ref()))?;
    let (database_url, redis_url) = (std::env::var("DATABASE_URL")?, std::env::var("REDIS_URL")?);
    sale::run_sale(&config, &database_url, &redis_url, &mut std::io::stdout()).await
}
