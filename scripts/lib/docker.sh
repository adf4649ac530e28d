# The Docker runtime: runs a server from its official image, with equal host and container ports.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LISTEN_ADDRESS=0.0.0.0
SERVER_FILES_DIR=/order-release

prepare_runtime() {
    WORK_DIR=$(mktemp -d "${TMPDIR:-/tmp}/order-release-$SERVER_NAME.XXXXXX")
    CONTAINER=$(basename "$WORK_DIR")
}

# Files are copied, not mounted, so that the image's user can own them and the host's user can still delete them.
create_server() {
    local port setting options=()
    while read -r port; do options+=(--publish "127.0.0.1:$port:$port"); done <"$WORK_DIR/ports"
    for setting in "${IMAGE_ENV[@]}"; do options+=(--env "$setting"); done
    docker create --name "$CONTAINER" --label order-release.throwaway --shm-size 256m \
        "${options[@]}" --entrypoint sh "$IMAGE" \
        -c "chown -R $IMAGE_USER $SERVER_FILES_DIR && exec docker-entrypoint.sh \"\$@\"" sh "${COMMAND[@]}" >/dev/null
    docker cp "$WORK_DIR/." "$CONTAINER:$SERVER_FILES_DIR" >/dev/null
}

run_as_server_user() { docker exec --user "$IMAGE_USER" "$CONTAINER" "$@"; }

is_running() { [[ $(docker inspect --format '{{.State.Running}}' "$CONTAINER") == true ]]; }

start_node() { docker start "$CONTAINER" >/dev/null; }

stop_node() { docker stop -t "$NODE_TIMEOUT_SECONDS" "$CONTAINER" >/dev/null; }

kill_node() { docker kill "$CONTAINER" >/dev/null && docker wait "$CONTAINER" >/dev/null; }

show_log() { docker logs --tail 40 "$CONTAINER"; }

remove_server() { docker rm --force --volumes "$CONTAINER" &>/dev/null; }
