# Installs servers into CACHE_DIR. Needs no root privileges and changes no system package.

# install_once DIRECTORY COMMAND...: sets PREFIX to CACHE_DIR/DIRECTORY and runs COMMAND to install into it,
# unless PREFIX/.installed exists.
install_once() {
    PREFIX=$CACHE_DIR/$1
    shift
    [[ -e $PREFIX/.installed ]] && return
    (
        umask 022
        mkdir -p "$CACHE_DIR"
        # One lock for all installations, because the installers share their download caches.
        exec 9>"$CACHE_DIR/install.lock"
        flock 9
        [[ -e $PREFIX/.installed ]] && exit
        rm -rf "$PREFIX"
        "$@"
        touch "$PREFIX/.installed"
    )
}

die_missing_dependency() {
    if $LOCAL_ONLY; then die "this $SERVER_NAME setup runs only as local processes; install $1"; fi
    die "to run $SERVER_NAME, install either Docker (running, and able to pull images) or $1"
}

install_from_conda() {
    local tool
    for tool in "${MAMBA_EXE:-micromamba}" mamba "${CONDA_EXE:-conda}"; do
        has_command "$tool" || continue
        log_message "installing $* from conda-forge into $PREFIX"
        "$tool" create --quiet --yes --prefix "$PREFIX" --override-channels --channel conda-forge "$@" ||
            die "$tool could not install $*"
        return
    done
    die_missing_dependency "micromamba, mamba or conda"
}

APT_OPTIONS=(-qq -o Debug::NoLocking=true)

# Keeps apt's lists and downloads in PREFIX, so that it needs no root.
run_private_apt() {
    mkdir -p "$PREFIX/apt/lists/partial" "$PREFIX/apt/archives/partial"
    apt-get "${APT_OPTIONS[@]}" -o Dir::State::Lists="$PREFIX/apt/lists" -o Dir::Cache="$PREFIX/apt" \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

# Ignores errors, so that an unreachable third-party source is not fatal. A missing package fails the download instead.
update_apt_lists() { run_private_apt update 2>/dev/null || true; }

# install_from_debian PACKAGE...: unpacks each PACKAGE into PREFIX, with the dependencies that are not installed on the system.
install_from_debian() {
    local package
    has_command apt-get || die_missing_dependency "the apt-get of Debian or Ubuntu"
    log_message "unpacking $* into $PREFIX"
    update_apt_lists
    run_private_apt install --download-only --reinstall --no-install-recommends --yes "$@" ||
        die "apt-get could not download $*"
    for package in "$PREFIX"/apt/archives/*.deb; do dpkg -x "$package" "$PREFIX"; done
    rm -rf "$PREFIX/apt"
}
