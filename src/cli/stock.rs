//! `stock`.

use super::output::format_table;
use super::{Context, Outcome};
use crate::client::built_in;
use crate::{Error, Shop};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set how much of a SKU is available. What is reserved stays as it is
    Set {
        sku: String,
        #[arg(value_parser = clap::value_parser!(i64).range(0..))]
        available: i64,
    },
    /// Show the stock of some SKUs, or of all
    Show {
        #[arg(value_name = "SKU")]
        skus: Vec<String>,
    },
}

pub async fn run(context: Context, command: Command) -> Outcome {
    let store = context.open_store().await?;
    Shop::new(&store).require_built_in_tables("stock")?;
    let conn = &mut store.db.connect().await?;
    let skus = match command {
        Command::Set { sku, available } => {
            crate::client::validate_sku(&sku)?;
            built_in::set_stock(conn, &sku, available).await?;
            vec![sku]
        }
        Command::Show { skus } => skus,
    };
    let mut stock = if skus.is_empty() { built_in::read_stock(conn, None).await? } else { Vec::new() };
    for sku in &skus {
        let found = built_in::read_stock(conn, Some(sku)).await?.pop();
        stock.push(found.ok_or_else(|| Error::Data(format!("the inventory has no SKU {sku}")))?);
    }
    let rows = stock.iter().map(|stock| [stock.sku.clone(), stock.available.to_string(), stock.reserved.to_string()]);
    context.output.print_report(&stock, format_table(["SKU", "AVAILABLE", "RESERVED"], rows))?;
    Ok(true)
}
