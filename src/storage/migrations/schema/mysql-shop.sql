CREATE TABLE IF NOT EXISTS inventory (
    sku varchar(255) PRIMARY KEY,
    available bigint NOT NULL DEFAULT 0,
    reserved bigint DEFAULT 0
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS orders (
    id varchar(255) PRIMARY KEY,
    status varchar(16) NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'paid', 'cancelled')),
    created_at datetime(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
    expires_at datetime(6),
    INDEX orders_pending (status, expires_at)
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_items (
    line bigint AUTO_INCREMENT,
    order_id varchar(255) NOT NULL,
    sku varchar(255) NOT NULL,
    quantity bigint NOT NULL CHECK (quantity > 0),
    PRIMARY KEY (order_id, line),
    INDEX order_items_line (line)
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
