# Overrides functions of redis.sh to run a Cluster of three primaries.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LOCAL_ONLY=true
NODES=(1 2 3)
BUS_PORTS=()

configure_server() {
    local node
    for node in "${NODES[@]}"; do
        BUS_PORTS[node]=$(reserve_port)
        configure_data_node "$node" "cluster-enabled yes" "cluster-port ${BUS_PORTS[node]}" "cluster-require-full-coverage no"
        if $TLS; then
            printf '%s\n' "cluster-announce-hostname $HOST" "cluster-preferred-endpoint-type hostname" >>"$WORK_DIR/$node.conf"
        fi
    done
}

is_cluster_formed() {
    local node
    for node in "${NODES[@]}"; do
        [[ $(run_client "$node" cluster info) == *cluster_state:ok*cluster_slots_ok:16384* ]] || return
    done
}

start_all_nodes() {
    local node
    handle_command start "" || return
    for node in "${NODES[@]}"; do
        run_client "$node" cluster addslotsrange $(((node - 1) * 16384 / 3)) $((node * 16384 / 3 - 1)) >/dev/null
        run_client "$node" cluster meet 127.0.0.1 "${PORTS[node % 3 + 1]}" "${BUS_PORTS[node % 3 + 1]}" >/dev/null
    done
    wait_until "$NODE_TIMEOUT_SECONDS" is_cluster_formed ||
        fail "the nodes did not form one cluster within $NODE_TIMEOUT_SECONDS seconds"
}

print_endpoints() {
    echo "url=$SCHEME+cluster://worker:$PASSWORD@$HOST:${PORTS[1]},$HOST:${PORTS[2]},$HOST:${PORTS[3]}"
    print_node_urls "${NODES[@]}"
}
