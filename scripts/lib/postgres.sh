# PostgreSQL 18.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

IMAGE=postgres:18
IMAGE_USER=postgres
# SIGTERM would wait for every client to disconnect.
STOP_SIGNAL=INT

# pgbouncer.sh overrides these hooks and calls the functions that they delegate to.
install_server() { install_postgres; }
configure_server() { configure_postgres; }
launch_node() { launch_postgres "$1"; }
is_ready() { accepts_queries "$URL"; }

install_postgres() {
    install_once postgresql-18 install_from_conda postgresql=18
    PATH=$PREFIX/bin:$PATH
}

configure_postgres() {
    PORT=$(reserve_port)
    URL=postgres://postgres:$PASSWORD@127.0.0.1:$PORT/postgres
    IMAGE_ENV=("POSTGRES_PASSWORD=$PASSWORD" "PGPORT=$PORT" "POSTGRES_INITDB_ARGS=--auth-host=scram-sha-256")
    COMMAND=(postgres -p "$PORT" -c "listen_addresses=$LISTEN_ADDRESS" -c max_connections=500)
    if $TLS; then
        COMMAND+=(-c ssl=on -c "ssl_cert_file=$SERVER_FILES_DIR/server.pem" -c "ssl_key_file=$SERVER_FILES_DIR/server.key")
    fi
    echo "$PASSWORD" >"$WORK_DIR/password"
}

initialize_server() {
    run_as_server_user initdb --pgdata "$WORK_DIR/data" --username postgres --pwfile "$WORK_DIR/password" \
        --auth scram-sha-256 --encoding UTF8 --locale C.UTF-8 --no-sync
}

# With mmap, a killed server leaves its shared memory in the data directory instead of /dev/shm.
launch_postgres() {
    spawn_node "$1" "${COMMAND[@]}" -D "$WORK_DIR/data" -c unix_socket_directories= -c dynamic_shared_memory_type=mmap
}

accepts_queries() { run_as_server_user psql --no-psqlrc "$1" --command 'SELECT 1'; }

print_endpoints() { echo "url=$URL"; }

# A killed server also leaves a System V shared memory segment, whose id is on line 7 of postmaster.pid.
remove_shared_memory() {
    local segment
    segment=$(awk 'NR == 7 { print $2 }' "$WORK_DIR/data/postmaster.pid" 2>/dev/null)
    [[ -z $segment ]] || ipcrm -m "$segment"
}
