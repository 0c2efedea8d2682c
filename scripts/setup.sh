# What scripts/demo and scripts/test both set up. They source this in the checkout.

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
