-- The shop's own table: one row for each order of a flash sale.
CREATE TABLE IF NOT EXISTS sale_orders (
    order_id text COLLATE "C" PRIMARY KEY,
    sku text NOT NULL,
    buyer text NOT NULL
);
