# Logging, polling, the cache directory and port reservation.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

# Under root, servers run as the user `nobody`, which cannot read root's home directory.
if [[ $EUID -eq 0 ]]; then
    CACHE_DIR=/var/cache/order-release
else
    CACHE_DIR=${XDG_CACHE_HOME:-$HOME/.cache}/order-release
fi

PASSWORD=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')

log_message() { echo "servers: $*" >&2; }

die() {
    log_message "$@"
    exit 1
}

# fail MESSAGE: stores MESSAGE in FAILURE_REASON and returns 1.
fail() {
    FAILURE_REASON=$*
    return 1
}

has_command() { command -v "$1" >/dev/null; }

# wait_until TIMEOUT_SECONDS COMMAND...: retries COMMAND until it succeeds. Returns 1 on timeout.
wait_until() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

is_listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# Prints a free port. It is below the ephemeral range and reserved by a directory in CACHE_DIR/ports, so that
# neither an outgoing connection nor another instance of this script binds it while the server is stopped.
reserve_port() {
    local port
    mkdir -p "$CACHE_DIR/ports"
    for _ in {1..100}; do
        port=$((20000 + RANDOM % 12000))
        if ! is_listening "$port" && mkdir "$CACHE_DIR/ports/$port" 2>/dev/null; then
            echo "$port" | tee -a "$WORK_DIR/ports"
            return
        fi
    done
    die "no free port found in 100 attempts; check that $CACHE_DIR/ports is writable, and remove stale reservations from it"
}

release_ports() {
    local port
    [[ -f $WORK_DIR/ports ]] || return 0
    while read -r port; do rmdir "$CACHE_DIR/ports/$port"; done <"$WORK_DIR/ports"
}
