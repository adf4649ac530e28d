# MySQL 8.4 or 5.7.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

case $VERSION in
    "" | 8.4)
        VERSION=8.4 PACKAGES=(mysql-server=8.4 mysql-client=8.4)
        # conda-forge's build defaults to utf8mb3, unlike the official build.
        VERSION_OPTIONS=(--mysqlx=OFF --character-set-server=utf8mb4 --collation-server=utf8mb4_0900_ai_ci)
        ;;
    5.7)
        PACKAGES=(mysql=5.7)
        # The official build's defaults.
        VERSION_OPTIONS=(--character-set-server=latin1 --collation-server=latin1_swedish_ci)
        ;;
    *) exit_with_usage ;;
esac

IMAGE=mysql:$VERSION
IMAGE_USER=mysql
STOP_SIGNAL=TERM

install_server() {
    install_once "mysql-$VERSION" install_from_conda "${PACKAGES[@]}"
    PATH=$PREFIX/bin:$PATH
    # conda-forge's build of 5.7 does not find its error messages.
    if [[ $VERSION == 5.7 ]]; then VERSION_OPTIONS+=("--lc-messages-dir=$PREFIX/share/mysql"); fi
}

configure_server() {
    PORT=$(reserve_port)
    # A default installation has no time zone tables, so the container skips loading them too.
    IMAGE_ENV=("MYSQL_ROOT_PASSWORD=$PASSWORD" MYSQL_INITDB_SKIP_TZINFO=1)
    OPTIONS=("--port=$PORT" "--bind-address=$LISTEN_ADDRESS" --max-connections=500
        --log-bin-trust-function-creators=ON "--innodb-lock-wait-timeout=$LOCK_TIMEOUT" "${VERSION_OPTIONS[@]}")
    if $TLS; then
        OPTIONS+=("--ssl-ca=$SERVER_FILES_DIR/ca.pem" "--ssl-cert=$SERVER_FILES_DIR/server.pem"
            "--ssl-key=$SERVER_FILES_DIR/server.key")
    fi
    COMMAND=(mysqld "${OPTIONS[@]}")
    echo "ALTER USER root@localhost IDENTIFIED BY '$PASSWORD';" >"$WORK_DIR/init.sql"
}

initialize_server() {
    run_as_server_user mysqld --no-defaults --initialize-insecure --datadir="$WORK_DIR/data" --tmpdir="$WORK_DIR" \
        --init-file="$WORK_DIR/init.sql"
}

launch_node() {
    spawn_node "$1" mysqld --no-defaults --datadir="$WORK_DIR/data" --tmpdir="$WORK_DIR" --socket=mysql.sock "${OPTIONS[@]}"
}

is_ready() {
    run_as_server_user mysql --no-defaults --host=127.0.0.1 --port="$PORT" --user=root \
        --password="$PASSWORD" --execute 'SELECT 1'
}

print_endpoints() { echo "url=mysql://root:$PASSWORD@127.0.0.1:$PORT"; }
