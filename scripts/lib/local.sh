# The local runtime: runs servers as child processes. A node is one named process and its descendants.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LISTEN_ADDRESS=127.0.0.1

# PostgreSQL refuses to run as root, and no other server needs root.
SETPRIV_COMMAND=(setpriv)
if [[ $EUID -eq 0 ]]; then
    SETPRIV_COMMAND+=(--reuid 65534 --regid 65534 --clear-groups)
fi

prepare_runtime() {
    local tool
    for tool in flock setpriv setsid pgrep; do
        has_command "$tool" || die_missing_dependency "Linux's util-linux and procps ($tool is missing)"
    done
    install_server
    run_as_server_user test -x "${TMPDIR:-/tmp}" || export TMPDIR=/tmp
    WORK_DIR=$(mktemp -d "${TMPDIR:-/tmp}/order-release-$SERVER_NAME.XXXXXX")
    SERVER_FILES_DIR=$WORK_DIR
    cd "$WORK_DIR" || exit
    # The caller's environment must not configure the temporary servers or their clients.
    unset "${!PG@}" "${!MYSQL@}" "${!MARIADB@}" "${!RABBITMQ@}" "${!ERL@}"
}

create_server() {
    if [[ $EUID -eq 0 ]]; then chown -R 65534:65534 "$WORK_DIR"; fi
    initialize_server &>"$WORK_DIR/initialize.log" && return
    show_log initialize
    die "could not initialize the data directory of $SERVER_NAME; its log is on standard error"
}

run_as_server_user() { "${SETPRIV_COMMAND[@]}" "$@"; }

# spawn_node NODE COMMAND...: runs COMMAND in the background. The parent-death signal stops it even if this script gets SIGKILL.
spawn_node() {
    local node=$1
    shift
    setsid "${SETPRIV_COMMAND[@]}" --pdeathsig "$STOP_SIGNAL" "$@" >>"$WORK_DIR/$node.log" 2>&1 3>&- 4<&- &
    echo $! >"$WORK_DIR/$node.pid"
    disown
}

start_node() { launch_node "$1"; }

# is_any_alive PID[,PID...]: a zombie counts as exited once its last thread has ended (no `l` flag in its
# ps state), because it then holds no port and no lock.
is_any_alive() { ps -o stat= -p "$1" | grep -v '^Z[^l]*$' >/dev/null; }
have_all_exited() { ! is_any_alive "$1"; }

is_running() { [[ -f $WORK_DIR/$1.pid ]] && is_any_alive "$(<"$WORK_DIR/$1.pid")"; }

stop_node() {
    local pid
    pid=$(<"$WORK_DIR/$1.pid")
    kill -s "$STOP_SIGNAL" "$pid" && wait_until "$NODE_TIMEOUT_SECONDS" have_all_exited "$pid" && rm "$WORK_DIR/$1.pid"
}

# PostgreSQL's and Erlang's children leave the process group, so this walks the process tree.
# Each level gets SIGSTOP first, so that no process forks or runs cleanup code before the SIGKILL.
kill_node() {
    local level_pids process_tree=()
    level_pids=$(<"$WORK_DIR/$1.pid")
    while [[ -n $level_pids ]]; do
        local pids
        read -ra pids <<<"$level_pids"
        kill -STOP "${pids[@]}" 2>/dev/null
        process_tree+=("${pids[@]}")
        level_pids=$(pgrep -d ' ' -P "${level_pids// /,}")
    done
    kill -KILL "${process_tree[@]}" 2>/dev/null
    local killed_pids=${process_tree[*]}
    wait_until 30 have_all_exited "${killed_pids// /,}" && rm "$WORK_DIR/$1.pid"
}

show_log() { tail -n 40 "$WORK_DIR/$1.log"; }

remove_server() {
    local file node
    for file in "$WORK_DIR"/*.pid; do
        node=$(basename "$file" .pid)
        if is_running "$node"; then kill_node "$node"; fi
    done
    if declare -F remove_shared_memory >/dev/null; then remove_shared_memory; fi
}
