# Overrides the single-node functions of rabbitmq.sh to run a three-node cluster.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LOCAL_ONLY=true
NODES=(1 2 3)

configure_server() {
    local node peer
    for node in "${NODES[@]}"; do
        configure_node "$node"
        {
            echo "cluster_formation.peer_discovery_backend = classic_config"
            for peer in "${NODES[@]}"; do
                echo "cluster_formation.classic_config.nodes.$peer = $(get_node_name "$peer")"
            done
            # Without this, 3.10 stays partitioned after the nodes reconnect.
            if [[ $VERSION == 3.* ]]; then echo "cluster_partition_handling = autoheal"; fi
        } >>"$WORK_DIR/$node.conf"
    done
}

# Starts all nodes before waiting for any, because a node waits for its peers to boot.
start_all_nodes() {
    local node
    for node in "${NODES[@]}"; do is_running "$node" || start_node "$node"; done
    for node in "${NODES[@]}"; do wait_until_ready "$node" || return; done
    wait_for_cluster
}

# join_node_values FUNCTION: prints the output of FUNCTION for nodes 1 to 3, comma-separated.
join_node_values() { echo "$("$1" 1),$("$1" 2),$("$1" 3)"; }

print_endpoints() {
    echo "url=$(join_node_values get_amqp_url)"
    echo "management=$(join_node_values get_management_url)"
    echo "nodes=$(join_node_values get_node_name)"
}

# eval_if_running NODE EXPRESSION: evaluates the Erlang EXPRESSION on NODE. Succeeds without effect if NODE is stopped.
eval_if_running() { ! is_running "$1" || eval_erlang "$1" "$2" >/dev/null || fail "node $1 did not respond to erl_call"; }

# partition_node NODE: disconnects NODE from its peers. Each side gets a different invalid Erlang cookie
# for the other, so every reconnection attempt is rejected.
partition_node() {
    local node isolated_node
    isolated_node="'$(get_node_name "$1")'"
    for node in "${NODES[@]}"; do
        [[ $node == "$1" ]] || eval_if_running "$node" "erlang:set_cookie($isolated_node, majority)." || return
    done
    eval_if_running "$1" "Peers = $(format_erlang_node_list) -- [node()],
        [erlang:set_cookie(Peer, minority) || Peer <- Peers],
        [erlang:disconnect_node(Peer) || Peer <- Peers]."
}

heal_partition() {
    local node
    for node in "${NODES[@]}"; do
        eval_if_running "$node" "[{erlang:set_cookie(Peer, erlang:get_cookie()), net_adm:ping(Peer)}
            || Peer <- $(format_erlang_node_list) -- [node()]]." || return
    done
    wait_for_cluster
}

format_erlang_node_list() { echo "['$(get_node_name 1)', '$(get_node_name 2)', '$(get_node_name 3)']"; }

wait_for_cluster() {
    wait_until "$NODE_TIMEOUT_SECONDS" is_cluster_formed ||
        fail "the nodes did not form one cluster within $NODE_TIMEOUT_SECONDS seconds"
}

# Succeeds if every running node is ready, lists all running nodes as members, and reports no partition.
is_cluster_formed() {
    local node running_nodes=()
    for node in "${NODES[@]}"; do
        if is_running "$node"; then running_nodes+=("$node"); fi
    done
    for node in "${running_nodes[@]}"; do
        is_ready "$node" || return
        [[ $(eval_erlang "$node" "{length(rabbit_nodes:all_running()), rabbit_node_monitor:partitions()}.") == "{${#running_nodes[@]},[]}" ]] || return
    done
}

handle_command() {
    local node
    case "$1 $2" in
        "kill "[123] | "stop "[123] | "start "[123]) handle_node_command "$2" "$1" ;;
        "kill " | "stop ") for node in "${NODES[@]}"; do handle_node_command "$node" "$1" || return; done ;;
        "start ") start_all_nodes ;;
        "partition "[123]) partition_node "$2" ;;
        "heal ") heal_partition ;;
        "alarm "*) set_memory_alarm "$2" ;;
        *) fail "unknown command \"$1${2:+ $2}\"; expected kill, stop or start [1-3], partition 1-3, heal, or alarm on|off" ;;
    esac
}
