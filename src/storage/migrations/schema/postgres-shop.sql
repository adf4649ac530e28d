CREATE TABLE IF NOT EXISTS inventory (
    sku text COLLATE "C" PRIMARY KEY,
    available bigint NOT NULL DEFAULT 0,
    reserved bigint DEFAULT 0
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS orders (
    id text COLLATE "C" PRIMARY KEY,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'paid', 'cancelled')),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    expires_at timestamptz
);
CREATE INDEX IF NOT EXISTS orders_pending ON orders (expires_at) WHERE status = 'pending';

CREATE TABLE IF NOT EXISTS order_items (
    order_id text COLLATE "C" NOT NULL,
    sku text COLLATE "C" NOT NULL,
    quantity bigint NOT NULL CHECK (quantity > 0)
);
CREATE INDEX IF NOT EXISTS order_items_order ON order_items (order_id);
