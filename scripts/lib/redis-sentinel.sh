# Overrides functions of redis.sh to run a primary (node 1), its replica (node 2) and one Sentinel (node 3).
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LOCAL_ONLY=true
NODES=(1 2 3)

configure_server() {
    configure_data_node 1 "replica-announce-ip $HOST"
    configure_data_node 2 "replica-announce-ip $HOST" "replicaof $HOST ${PORTS[1]}"
    configure_listener 3
    printf 'sentinel %s\n' "resolve-hostnames yes" "announce-hostnames yes" "monitor shop $HOST ${PORTS[1]} 1" \
        "auth-pass shop $PASSWORD" "down-after-milliseconds shop 2000" "failover-timeout shop 5000" >>"$WORK_DIR/3.conf"
}

launch_node() {
    local options=()
    if [[ $1 == 3 ]]; then options=(--sentinel); fi
    spawn_node "$1" "$SERVER_NAME-server" "$WORK_DIR/$1.conf" "${options[@]}"
}

is_replica_linked() { [[ $(run_client 2 info replication) == *master_link_status:up* ]]; }

is_replica_monitored() { [[ $(run_client 3 sentinel replicas shop) == *$'master-link-status\nok'* ]]; }

# The Sentinel starts last, because it searches for new replicas only every 10 seconds.
start_all_nodes() {
    handle_node_command 1 start && handle_node_command 2 start || return
    wait_until "$NODE_TIMEOUT_SECONDS" is_replica_linked || fail "the replica did not connect to the primary" || return
    handle_node_command 3 start || return
    wait_until "$NODE_TIMEOUT_SECONDS" is_replica_monitored || fail "the Sentinel did not find the replica"
}

print_endpoints() {
    echo "url=$SCHEME+sentinel://worker:$PASSWORD@$HOST:${PORTS[3]}/shop?sentinel_password=$PASSWORD"
    print_node_urls 1 2
}
