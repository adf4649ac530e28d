# The start, stop and kill commands, common to all servers. A failing command sets FAILURE_REASON.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

# The timeout for a node to start or stop. It is long because a broker may have a million messages to recover.
NODE_TIMEOUT_SECONDS=180

is_ready_or_exited() { is_ready "$1" || ! is_running "$1"; }

wait_until_ready() {
    wait_until "$NODE_TIMEOUT_SECONDS" is_ready_or_exited "$1" && is_running "$1" && return
    show_log "$1"
    fail "$SERVER_NAME exited or was not ready within $NODE_TIMEOUT_SECONDS seconds; its log is on standard error"
}

# handle_node_command NODE ACTION: ACTION is start, stop or kill. Each is idempotent.
handle_node_command() {
    case $2 in
        start)
            is_running "$1" || start_node "$1" || fail "$SERVER_NAME could not be started" || return
            wait_until_ready "$1"
            ;;
        stop) ! is_running "$1" || stop_node "$1" || fail "$SERVER_NAME did not stop within $NODE_TIMEOUT_SECONDS seconds" ;;
        kill) ! is_running "$1" || kill_node "$1" || fail "$SERVER_NAME is still running after SIGKILL" ;;
        *) fail "unknown command \"$2\"; expected start, stop or kill" ;;
    esac
}

start_all_nodes() { handle_node_command 1 start; }

handle_command() { handle_node_command 1 "$1${2:+ $2}"; }
