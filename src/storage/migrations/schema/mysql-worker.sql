-- Times are microseconds since the epoch, by the database's clock.
CREATE TABLE IF NOT EXISTS order_release_timers (
    order_id varbinary(255) PRIMARY KEY NOT NULL,
    state varchar(16) NOT NULL,
    lane bigint NOT NULL,
    next_look_at bigint NOT NULL,
    due_at bigint,
    longest_window bigint,
    not_before bigint,
    since bigint,
    tries bigint NOT NULL,
    reason text,
    trace text,
    version bigint NOT NULL,
    answer varchar(16),
    answered_at bigint,
    INDEX order_release_timers_next (lane, next_look_at)
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_release_log (
    id bigint AUTO_INCREMENT PRIMARY KEY,
    at bigint NOT NULL,
    order_id varbinary(255) NOT NULL,
    kind varchar(16) NOT NULL,
    detail longtext NOT NULL,
    INDEX order_release_log_order (order_id)
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_release_outbox (
    id bigint AUTO_INCREMENT PRIMARY KEY,
    at bigint NOT NULL,
    size bigint NOT NULL,
    claimed_until bigint NOT NULL DEFAULT 0,
    events longtext NOT NULL
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_release_unreadable (
    digest varbinary(64) PRIMARY KEY NOT NULL,
    parked_at bigint NOT NULL,
    due_at bigint,
    vouched bigint NOT NULL,
    size bigint NOT NULL,
    reason text NOT NULL,
    body longtext NOT NULL,
    INDEX order_release_unreadable_age (parked_at)
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_release_tallies (
    minute bigint PRIMARY KEY,
    released bigint NOT NULL,
    lateness_sum bigint NOT NULL,
    lateness_max bigint NOT NULL
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS order_release_state (
    id bigint PRIMARY KEY,
    version bigint NOT NULL,
    installed_at bigint NOT NULL,
    paused_at bigint,
    resumes_at bigint,
    resume_grace bigint
) ENGINE = InnoDB CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
