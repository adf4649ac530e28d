-- Times are microseconds since the epoch, by the database's clock.
CREATE TABLE IF NOT EXISTS order_release_timers (
    order_id text PRIMARY KEY NOT NULL,
    state text NOT NULL,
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
    answer text,
    answered_at bigint
);
CREATE INDEX IF NOT EXISTS order_release_timers_next ON order_release_timers (lane, next_look_at);

CREATE TABLE IF NOT EXISTS order_release_log (
    id integer PRIMARY KEY AUTOINCREMENT,
    at bigint NOT NULL,
    order_id text NOT NULL,
    kind text NOT NULL,
    detail text NOT NULL
);
CREATE INDEX IF NOT EXISTS order_release_log_order ON order_release_log (order_id);

CREATE TABLE IF NOT EXISTS order_release_outbox (
    id integer PRIMARY KEY AUTOINCREMENT,
    at bigint NOT NULL,
    size bigint NOT NULL,
    claimed_until bigint NOT NULL DEFAULT 0,
    events text NOT NULL
);

CREATE TABLE IF NOT EXISTS order_release_unreadable (
    digest text PRIMARY KEY NOT NULL,
    parked_at bigint NOT NULL,
    due_at bigint,
    vouched bigint NOT NULL,
    size bigint NOT NULL,
    reason text NOT NULL,
    body text NOT NULL
);
CREATE INDEX IF NOT EXISTS order_release_unreadable_age ON order_release_unreadable (parked_at);

CREATE TABLE IF NOT EXISTS order_release_tallies (
    minute bigint PRIMARY KEY,
    released bigint NOT NULL,
    lateness_sum bigint NOT NULL,
    lateness_max bigint NOT NULL
);

CREATE TABLE IF NOT EXISTS order_release_state (
    id bigint PRIMARY KEY,
    version bigint NOT NULL,
    installed_at bigint NOT NULL,
    paused_at bigint,
    resumes_at bigint,
    resume_grace bigint
);
