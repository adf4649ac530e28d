# Redis 8.8 or Valkey 9.1, as one node. Every write is on disk before its reply, so a kill loses nothing acknowledged.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

case $SERVER_NAME in
    redis) VERSION=8.8 IMAGE=redis:8.8 ;;
    valkey) VERSION=9.1 IMAGE=valkey/valkey:9.1 ;;
esac
IMAGE_USER=$SERVER_NAME
IMAGE_ENV=()
STOP_SIGNAL=TERM

NODES=(1)
PORTS=()
# The certificate names only localhost.
if $TLS; then HOST=localhost SCHEME=rediss; else HOST=127.0.0.1 SCHEME=redis; fi

# The minimal ACL of docs/redis.md.
WORKER_ACL='~* +eval +evalsha +time +get +set +exists +hexists +incrby +hincrby +srem +del +select +info +role +ping +cluster|slots'

install_server() {
    install_once "$SERVER_NAME-$VERSION" install_from_conda "$SERVER_NAME-server=$VERSION"
    PATH=$PREFIX/bin:$PATH
}

# configure_listener NODE: reserves a port, and starts the configuration file of NODE.
configure_listener() {
    PORTS[$1]=$(reserve_port)
    mkdir "$WORK_DIR/$1"
    {
        echo "bind $LISTEN_ADDRESS"
        echo "dir $SERVER_FILES_DIR/$1"
        echo "requirepass $PASSWORD"
        if $TLS; then
            printf '%s\n' "port 0" "tls-port ${PORTS[$1]}" "tls-auth-clients no" "tls-replication yes" "tls-cluster yes" \
                "tls-ca-cert-file $SERVER_FILES_DIR/ca.pem" "tls-cert-file $SERVER_FILES_DIR/server.pem" \
                "tls-key-file $SERVER_FILES_DIR/server.key"
        else
            echo "port ${PORTS[$1]}"
        fi
    } >"$WORK_DIR/$1.conf"
}

# configure_data_node NODE [DIRECTIVE...]
configure_data_node() {
    configure_listener "$1"
    printf '%s\n' "appendonly yes" "appendfsync always" 'save ""' "masterauth $PASSWORD" "repl-diskless-sync-delay 0" \
        "user worker on >$PASSWORD $WORKER_ACL" "${@:2}" >>"$WORK_DIR/$1.conf"
}

configure_server() {
    configure_data_node 1
    COMMAND=("$SERVER_NAME-server" "$SERVER_FILES_DIR/1.conf")
}

initialize_server() { :; }

launch_node() { spawn_node "$1" "$SERVER_NAME-server" "$WORK_DIR/$1.conf"; }

# run_client NODE ARGUMENT...
run_client() {
    local options=(-h "$HOST" -p "${PORTS[$1]}" -a "$PASSWORD" --no-auth-warning)
    if $TLS; then options+=(--tls --cacert "$SERVER_FILES_DIR/ca.pem"); fi
    run_as_server_user "$SERVER_NAME-cli" "${options[@]}" "${@:2}"
}

is_ready() { [[ $(run_client "$1" ping) == PONG ]]; }

# print_node_urls NODE...: prints the URLs of the data nodes, for the user that has every privilege.
print_node_urls() {
    local node urls=()
    for node in "$@"; do urls+=("$SCHEME://default:$PASSWORD@$HOST:${PORTS[node]}"); done
    (IFS=, && echo "nodes=${urls[*]}")
}

print_endpoints() {
    echo "url=$SCHEME://worker:$PASSWORD@$HOST:${PORTS[1]}"
    print_node_urls 1
}

handle_command() {
    local node
    if [[ -n $2 ]]; then
        [[ " ${NODES[*]} " == *" $2 "* ]] || fail "unknown node \"$2\"; expected one of ${NODES[*]}" || return
        handle_node_command "$2" "$1"
    else
        for node in "${NODES[@]}"; do handle_node_command "$node" "$1" || return; done
    fi
}
