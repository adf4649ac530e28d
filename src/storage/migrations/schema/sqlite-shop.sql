CREATE TABLE IF NOT EXISTS inventory (
    sku text PRIMARY KEY NOT NULL,
    available integer NOT NULL DEFAULT 0,
    reserved integer DEFAULT 0
);

CREATE TABLE IF NOT EXISTS orders (
    id text PRIMARY KEY NOT NULL,
    status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'paid', 'cancelled')),
    created_at text NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now')),
    expires_at text
);
CREATE INDEX IF NOT EXISTS orders_pending ON orders (julianday(expires_at)) WHERE status = 'pending';

CREATE TABLE IF NOT EXISTS order_items (
    order_id text NOT NULL,
    sku text NOT NULL,
    quantity integer NOT NULL CHECK (quantity > 0)
);
CREATE INDEX IF NOT EXISTS order_items_order ON order_items (order_id);
