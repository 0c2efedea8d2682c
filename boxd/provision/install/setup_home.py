"""Carries what a setup wrote in its HOME over to the HOME of each server that uses the environment.

The setup's HOME is a directory of the environment, so a path that it recorded still leads somewhere afterwards. But an
environment is read-only, and a server must be able to write in its HOME. So the server gets a copy of each small file,
which it may change, and a link to each large one, which costs neither time nor room.

The environment has these directories and files for that:

    home        the setup's HOME
    home-seed   the same files, with a link into `home` in the place of each large one
    home-sums   the checksums of the small files
"""

from collections.abc import Sequence

HOME_FOLDER = "home"

# This runs after the setup, in the environment's directory, and makes the seed and the checksums.
MAKE_SEED = """
set -e
cp -RPl home home-seed
cd home-seed
find . -type f -size +1024k -exec sh -c 'for file; do ln -sf "$0/${file#./}" "$file"; done' "$HOME" {} +
find . -type f -exec sha256sum {} + >../home-sums
"""

# This runs in the server's sandbox, with the environment's path and then the server's command as its arguments.
#
# A kept HOME is filled once for each environment. Its file .boxd-setup has that environment's path, and then the
# checksums. When the environment changes, the old links go, and so do the copies that the server has not changed.
# Nothing that the server wrote is ever replaced.
#
# The work is done in a subshell, so that no variable of the server's changes, and it cannot read the server's input.
_FILL_HOME = """
(
    fill() {
        for source in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            [ -e "$source" ] || [ -L "$source" ] || continue
            target=$2/${source##*/}
            if [ ! -e "$target" ]; then
                rm -f "$target" && cp -RP "$source" "$target" || return
            elif [ -d "$source" ] && [ ! -L "$source" ] && [ -d "$target" ]; then
                fill "$source" "$target" || return
            fi
        done
    }
    is_filled() { [ -f .boxd-setup ] && read -r filled_from <.boxd-setup && [ "$filled_from" = "$1" ]; }

    cd "$HOME" || exit
    is_filled "$1" && exit
    # Several processes of the server may start at once.
    exec 9<.
    flock 9 2>/dev/null
    is_filled "$1" && exit

    if [ -f .boxd-setup ]; then
        sed 1d .boxd-setup | LC_ALL=C sha256sum -c | sed -n 's/: OK$//p' | tr '\\n' '\\0' | xargs -0 rm -f
        find . -type l -lname "$filled_from/home/*" -delete
    fi 2>/dev/null
    fill "$1/home-seed" . && { echo "$1" && cat "$1/home-sums"; } >.boxd-setup
) </dev/null >&2 || { echo "What box.setup downloaded could not be put into HOME." >&2; exit 1; }
shift
exec "$@"
"""


def fill_home_first(argv: Sequence[str], environment: str) -> tuple[str, ...]:
    """Return a command that fills HOME from the environment at this path, and then becomes `argv`."""
    return "/bin/sh", "-c", _FILL_HOME, "boxd", environment, *argv


def servers_own_command(argv: Sequence[str]) -> Sequence[str]:
    """Return a command without what `fill_home_first` may have put before it."""
    wrapper = fill_home_first((), environment="")
    return argv[len(wrapper) :] if _FILL_HOME in argv else argv


def with_another_command(argv: Sequence[str], command: Sequence[str]) -> tuple[str, ...]:
    """Return what runs `command` in the place of a server's own, and fills HOME first if the server's `argv` does."""
    wrapper_length = len(argv) - len(servers_own_command(argv))
    return *argv[:wrapper_length], *command
