# PgBouncer in transaction mode, as a connection pooler for the server of postgres.sh.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

LOCAL_ONLY=true

# The first version that supports prepared statements in transaction mode.
MIN_PGBOUNCER_VERSION=1.21

install_server() {
    install_once pgbouncer download_pgbouncer
    local libraries loaders
    libraries=$PREFIX/usr/lib/$(uname -m)-linux-gnu
    loaders=("$libraries"/ld-linux*)
    if [[ -e ${loaders[0]} ]]; then
        POOLER_COMMAND=("${loaders[0]}" --library-path "$libraries" "$PREFIX/usr/sbin/pgbouncer")
    else
        POOLER_COMMAND=(env "LD_LIBRARY_PATH=$libraries" "$PREFIX/usr/sbin/pgbouncer")
    fi
    install_postgres
}

# Debian 12's package is older than MIN_PGBOUNCER_VERSION. In that case this downloads Debian 13's package
# and all its libraries from the same mirror.
download_pgbouncer() {
    local mirror
    has_command apt-get || die_missing_dependency "the apt-get of Debian or Ubuntu"
    update_apt_lists
    if run_private_apt satisfy --simulate "pgbouncer (>= $MIN_PGBOUNCER_VERSION)" &>/dev/null; then
        install_from_debian pgbouncer
        return
    fi

    # shellcheck disable=SC2016 # apt expands this
    mirror=$(run_private_apt indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ -n $mirror ]] || die "pgbouncer needs a distribution with PgBouncer $MIN_PGBOUNCER_VERSION, or Debian 12"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$PREFIX/sources.list"
    APT_OPTIONS+=(-o Dir::Etc::SourceList="$PREFIX/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null)
    install_from_debian pgbouncer
}

configure_server() {
    configure_postgres
    POOLER_PORT=$(reserve_port)
    POOLER_URL=postgres://postgres:$PASSWORD@127.0.0.1:$POOLER_PORT/postgres
    echo "\"postgres\" \"$PASSWORD\"" >"$WORK_DIR/users.txt"
    cat >"$WORK_DIR/pgbouncer.ini" <<END
[databases]
* = host=127.0.0.1 port=$PORT auth_user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $POOLER_PORT
unix_socket_dir =
auth_type = scram-sha-256
auth_file = $WORK_DIR/users.txt
admin_users = postgres
pool_mode = transaction
max_prepared_statements = 200
max_client_conn = 500
server_login_retry = 1
END
}

launch_node() {
    case $1 in
        pooler) spawn_node pooler "${POOLER_COMMAND[@]}" "$WORK_DIR/pgbouncer.ini" ;;
        *) launch_postgres "$1" ;;
    esac
}

is_ready() {
    case $1 in
        pooler) accepts_queries "$POOLER_URL" ;;
        *) accepts_queries "$URL" ;;
    esac
}

print_endpoints() {
    echo "url=$POOLER_URL"
    echo "direct_url=$URL"
}

start_all_nodes() { handle_command start ""; }

handle_command() { handle_node_command 1 "$1${2:+ $2}" && handle_node_command pooler "$1"; }
