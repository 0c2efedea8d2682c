# What scripts/demo, scripts/test, .ci/run and benchmarks/run set up. They source this in the checkout.

python=${PYTHON:-python3}
bin=$PWD/.venv/bin
PATH=$PATH:/usr/sbin:/sbin

say() { echo "==> $*"; }
fail() { echo "$0: $*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }
is_root() { [ "$(id -u)" = 0 ]; }

install_packages() {
    [ $# -gt 0 ] || return 0
    say "Installing with the system's package manager: $*"
    sudo=
    is_root || sudo=sudo
    is_root || have sudo || fail "install these as root, then run this again: $*"
    if have apt-get; then
        $sudo apt-get update -qq || say "Some package lists could not be updated"
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
    elif have dnf; then
        $sudo dnf install --quiet --assumeyes "$@"
    elif have pacman; then
        $sudo pacman --sync --needed --noconfirm "$@"
    elif have zypper; then
        $sudo zypper --quiet --non-interactive install "$@"
    else
        fail "install these, then run this again: $*"
    fi
}

# With --constraint, requirements-dev.txt only pins what boxd needs. With --requirement, all of it is installed.
set_up_python() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "set PYTHON to Python 3.11 or later"
    for installed in "$1" --requirement; do
        if cat pyproject.toml requirements-dev.txt | cmp -s - ".venv/installed$installed"; then return; fi
    done
    "$python" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    say "Installing boxd into .venv, with the versions in requirements-dev.txt"
    [ -x "$bin/pip" ] || "$python" -m venv --clear .venv
    "$bin/pip" install --quiet --disable-pip-version-check "$1" requirements-dev.txt --editable .
    cat pyproject.toml requirements-dev.txt >".venv/installed$1"
}

engine_answers() {
    "$bin/python" -c 'from tests.support.harness import engine; engine().ping()' 2>/dev/null
}

start_engine() {
    engine=$(mktemp -d /var/tmp/boxd-engine.XXXXXX)
    chmod 711 "$engine" # One test reaches the socket as a plain member of the docker group.
    export DOCKER_HOST="unix://$engine/docker.sock"
    say "Starting a throwaway Docker engine in $engine"
    dockerd --host "$DOCKER_HOST" --data-root "$engine/data" --exec-root "$engine/run" --pidfile "$engine/pid" \
        >"$engine/log" 2>&1 &
    engine_pid=$!
    for _ in $(seq 60); do
        if engine_answers; then return; fi
        sleep 1
    done
    tail "$engine/log" >&2
    fail "the engine did not start"
}

stop_engine() {
    say "Stopping the throwaway engine"
    docker network prune --force >/dev/null 2>&1 || true # Or its bridges would stay on the host.
    kill "$engine_pid" 2>/dev/null || true
    wait "$engine_pid" || true
    grep -o " $engine/[^ ]*" /proc/mounts | sort -r | xargs -r umount
    rm -rf "$engine"
}

set_up_engine() {
    if ! engine_answers && is_root && [ -z "${DOCKER_HOST:-}" ]; then
        have dockerd || install_packages docker.io iptables
        engine_answers || start_engine # Under systemd, installing it has started it.
    fi
    if ! engine_answers; then
        [ "${CI:-}" != true ] || fail "no Docker engine answers, and with CI=true that is a failure"
        say "No Docker engine answers, so its tests will be SKIPPED. Start one, or run this as root"
        return
    fi
    set --
    have docker || set -- "$@" docker-cli
    have systemd-nspawn || ! is_root || set -- "$@" systemd-container
    have mmdebstrap || set -- "$@" mmdebstrap debian-archive-keyring
    install_packages "$@"
    say "Missing test images (boxd-test-*) are made from Debian packages, which takes a few minutes"
}

set_up_browser() {
    have chromium || have chromium-browser || [ -n "${CHROMIUM:-}" ] || install_packages chromium
}

set_up_bubblewrap() {
    set --
    have bwrap || set -- "$@" bubblewrap
    have git || set -- "$@" git
    have npm || set -- "$@" nodejs npm
    [ -x /usr/bin/python3 ] || set -- "$@" python3
    install_packages "$@"
}
