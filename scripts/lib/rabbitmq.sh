# RabbitMQ with its management API. Nodes are numbered from 1; only a cluster has more than one.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

case $VERSION in
    "" | 4.2 | 4.2.5) VERSION=4.2.5 DEFAULT_WATERMARK=0.6 ;;
    3.10 | 3.10.8) VERSION=3.10.8 DEFAULT_WATERMARK=0.4 ;;
    3.9 | 3.9.9) VERSION=3.9.9 DEFAULT_WATERMARK=0.4 ;;
    *) exit_with_usage ;;
esac

IMAGE=rabbitmq:$VERSION-management
IMAGE_USER=rabbitmq
STOP_SIGNAL=TERM
COMMAND=(rabbitmq-server)

install_server() {
    install_once "rabbitmq-$VERSION" install_from_conda "rabbitmq-server=$VERSION"
    PATH=$PREFIX/lib/rabbitmq/sbin:$PREFIX/bin:$PATH
}

get_node_name() { echo "rabbit$1@localhost"; }

configure_node() {
    has_command curl || die "rabbitmq requires curl, which is not on PATH; install it"
    AMQP_PORTS[$1]=$(reserve_port)
    HTTP_PORTS[$1]=$(reserve_port)
    if [[ $RUNTIME == local ]]; then ERLANG_PORTS[$1]=$(reserve_port); fi

    cp "$ROOT/deploy/rabbitmq/advanced.config" "$WORK_DIR"
    echo '[rabbitmq_management].' >"$WORK_DIR/enabled_plugins"
    cat >"$WORK_DIR/$1.conf" <<END
listeners.tcp.default = $LISTEN_ADDRESS:${AMQP_PORTS[$1]}
management.tcp.ip = $LISTEN_ADDRESS
management.tcp.port = ${HTTP_PORTS[$1]}
default_user = admin
default_pass = $PASSWORD
log.console = true
log.file = false
END
    # Disables busy waiting in the Erlang schedulers, which would take CPU time from the worker and the database.
    IMAGE_ENV=(
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+sbwt none +sbwtdcpu none +sbwtdio none"
        "RABBITMQ_ADVANCED_CONFIG_FILE=$SERVER_FILES_DIR/advanced.config"
        "RABBITMQ_ENABLED_PLUGINS_FILE=$SERVER_FILES_DIR/enabled_plugins"
        "RABBITMQ_CONFIG_FILE=$SERVER_FILES_DIR/1.conf"
        "RABBITMQ_NODENAME=$(get_node_name 1)"
    )
}

configure_server() {
    configure_node 1
    $TLS || return 0
    TLS_PORT=$(reserve_port)
    cat >>"$WORK_DIR/1.conf" <<END
listeners.ssl.default = $LISTEN_ADDRESS:$TLS_PORT
ssl_options.cacertfile = $SERVER_FILES_DIR/ca.pem
ssl_options.certfile = $SERVER_FILES_DIR/server.pem
ssl_options.keyfile = $SERVER_FILES_DIR/server.key
ssl_options.verify = verify_none
END
}

# Starts a private epmd on loopback. Otherwise Erlang starts a shared one that listens on every interface and never exits.
initialize_server() {
    ERL_EPMD_PORT=$(reserve_port)
    export ERL_EPMD_PORT ERL_EPMD_ADDRESS=127.0.0.1 HOME=$WORK_DIR LC_ALL=C.UTF-8 "${IMAGE_ENV[@]}"
    export ERL_FLAGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
    export RABBITMQ_CONF_ENV_FILE=$WORK_DIR/none RABBITMQ_MNESIA_BASE=$WORK_DIR/data RABBITMQ_LOG_BASE=$WORK_DIR/log
    unset XDG_CONFIG_HOME
    run_as_server_user sh -c "umask 077 && echo $PASSWORD >.erlang.cookie"
    spawn_node epmd epmd
    wait_until 10 is_listening "$ERL_EPMD_PORT"
}

launch_node() {
    spawn_node "$1" env RABBITMQ_NODENAME="$(get_node_name "$1")" RABBITMQ_CONFIG_FILE="$WORK_DIR/$1.conf" \
        RABBITMQ_DIST_PORT="${ERLANG_PORTS[$1]}" rabbitmq-server
}

get_amqp_url() { echo "amqp://admin:$PASSWORD@127.0.0.1:${AMQP_PORTS[$1]}"; }

get_management_url() { echo "http://admin:$PASSWORD@127.0.0.1:${HTTP_PORTS[$1]}"; }

check_health() { curl --disable --silent --fail --noproxy '*' --max-time 10 "$(get_management_url "$1")/api/health/checks/$2"; }

is_ready() {
    check_health "$1" "port-listener/${AMQP_PORTS[$1]}" && check_health "$1" virtual-hosts &&
        { ! $TLS || check_health "$1" "port-listener/$TLS_PORT"; }
}

print_endpoints() {
    echo "url=$(get_amqp_url 1)"
    echo "management=$(get_management_url 1)"
    if $TLS; then echo "tls_url=amqps://admin:$PASSWORD@localhost:$TLS_PORT"; fi
}

# eval_erlang NODE EXPRESSION: prints the value of EXPRESSION, without spaces. rabbitmqctl boots an Erlang VM
# for each call, which takes many seconds on a busy machine, so the local runtime uses erl_call.
eval_erlang() {
    local response
    if [[ $RUNTIME == local ]]; then
        response=$("$PREFIX/lib/erlang/bin/erl_call" -address "127.0.0.1:${ERLANG_PORTS[$1]}" -R -timeout 60 \
            -c "$PASSWORD" -e <<<"$2") || return
        [[ ${response// /} =~ ^\{ok,(.*)\}$ ]] && echo "${BASH_REMATCH[1]}"
    else
        run_as_server_user rabbitmqctl --quiet --node "$(get_node_name "$1")" eval "$2"
    fi
}

set_memory_alarm() {
    local watermark
    case $1 in
        on) watermark=0.0001 ;;
        off) watermark=$DEFAULT_WATERMARK ;;
        *) fail "invalid alarm state \"$1\"; expected on or off" || return ;;
    esac
    eval_erlang 1 "vm_memory_monitor:set_vm_memory_high_watermark($watermark)." >/dev/null &&
        wait_until 30 has_alarm_state "$1" && return
    fail "could not turn the memory alarm $1"
}

has_alarm_state() {
    if check_health 1 local-alarms; then [[ $1 == off ]]; else [[ $1 == on ]]; fi
}

handle_command() {
    case $1 in
        alarm) set_memory_alarm "$2" ;;
        *) handle_node_command 1 "$1${2:+ $2}" ;;
    esac
}
