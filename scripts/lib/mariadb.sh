# MariaDB 10.11. conda-forge has no package, so the local runtime uses the distribution's.
# shellcheck disable=SC2034 # read by the other files of scripts/servers

IMAGE=mariadb:10.11
IMAGE_USER=mysql
STOP_SIGNAL=TERM

install_server() {
    install_once mariadb install_from_debian mariadb-server-core mariadb-client-core
    local triplet
    triplet=$(uname -m)-linux-gnu
    PATH=$PREFIX/usr/sbin:$PREFIX/usr/bin:$PATH
    export LD_LIBRARY_PATH=$PREFIX/usr/lib/$triplet:$PREFIX/lib/$triplet
}

configure_server() {
    PORT=$(reserve_port)
    # A default installation has no time zone tables, so the container skips loading them too.
    IMAGE_ENV=("MARIADB_ROOT_PASSWORD=$PASSWORD" MARIADB_INITDB_SKIP_TZINFO=1)
    OPTIONS=("--port=$PORT" "--bind-address=$LISTEN_ADDRESS" --max-connections=500
        --character-set-server=utf8mb4 --collation-server=utf8mb4_general_ci)
    COMMAND=(mariadbd "${OPTIONS[@]}")
    cat >"$WORK_DIR/init.sql" <<END
FLUSH PRIVILEGES;
DELETE FROM mysql.global_priv WHERE user = 'root' AND host <> 'localhost';
ALTER USER root@localhost IDENTIFIED BY '$PASSWORD';
END
}

initialize_server() {
    run_as_server_user mariadb-install-db --no-defaults --basedir="$PREFIX/usr" --datadir="$WORK_DIR/data" \
        --tmpdir="$WORK_DIR" --auth-root-authentication-method=normal --skip-test-db --force \
        --extra-file="$WORK_DIR/init.sql"
}

launch_node() {
    spawn_node "$1" mariadbd --no-defaults --basedir="$PREFIX/usr" --datadir="$WORK_DIR/data" --tmpdir="$WORK_DIR" \
        --socket=mariadb.sock "${OPTIONS[@]}"
}

is_ready() {
    run_as_server_user mariadb --no-defaults --host=127.0.0.1 --port="$PORT" --user=root \
        --password="$PASSWORD" --execute 'SELECT 1'
}

print_endpoints() { echo "url=mysql://root:$PASSWORD@127.0.0.1:$PORT"; }
