"""The shell scripts that boxd runs inside a session's container.

They are constants. Whatever varies is passed as an argument, so no value from a spec is ever parsed as shell code.

A script runs as the user of the process that it concerns, and has no privileges. It may use the shell's built-in
commands, and the function `tool`, which runs a utility from wherever the session has it (see `host_tools`).
"""

from collections.abc import Mapping

# A launch script prints this after the pid, and then waits for a line on stdin before it becomes the process.
STARTED = b"boxd-started\n"
# A script that kills prints this once it has done so. Without it, the script itself may have been killed.
KILLED = "boxd-killed"


# Starting processes

# This is the container's main process. It waits until its stdin is closed.
KEEP_ALIVE = "read -r _"

# These variables choose which programs and libraries run. A package can install its own `sh` or `mkdir`, which would
# then run before the process is under its limits. So a launch script gets them under other names.
_HELD_NAMES = {
    name: f"BOXD_HELD_{name}" for name in ("PATH", "LD_PRELOAD", "LD_LIBRARY_PATH", "LD_AUDIT", "GCONV_PATH")
}
_RESTORE_HELD_NAMES = "\n".join(
    f'[ -z "${{{held}+set}}" ] || export {name}="${held}"; unset {held}' for name, held in _HELD_NAMES.items()
)


def launch_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which to start a launch script, so that its process gets those of `env`."""
    return {_HELD_NAMES.get(name, name): value for name, value in env.items()}


def _launch_script(mkdir: str) -> str:
    """Return a script that prepares a process's directories and stdio, and then becomes that process.

    Its arguments are:

        $1      the directory of the FIFOs, or "" if stdio goes through the engine
        $2      the process's own directory, which the script makes with the command `mkdir`
        $3      the working directory
        $4      the umask
        $5...   the command

    Descriptor 3 keeps the exec's own stdout, so that the script can report there after it has switched to the FIFOs.
    While it waits for its line, the daemon puts it under its limits.
    The script has no variable of its own, since that would overwrite one in the server's environment.
    """
    return f"""
umask 077
tool {mkdir} "$2" "$2/home" "$2/tmp" || exit 125
umask "$4"
cd "$3" || exit 125
exec 3>&1
[ -z "$1" ] || exec <"$1/stdin" >"$1/stdout" 2>"$1/stderr"
shift 4
echo $$ {STARTED.decode().strip()} >&3
read -r _ || exit 125
{_RESTORE_HELD_NAMES}
exec "$@" 3>&-
"""


# This launches a process, and fails if the process's own directory exists already.
LAUNCH = _launch_script("mkdir")
# This launches a command of a shell. Those commands share one directory, so it may exist.
LAUNCH_IN_A_SHELL = _launch_script("mkdir -p")

# This runs one step of an install. Its arguments are the working directory, and then the command.
RUN_INSTALL_STEP = 'cd "$1" && shift && exec "$@"'


# Looking at the container

# This prints DEVICE:INODE for each path among its arguments.
PRINT_INODES = 'tool stat -c %d:%i -- "$@"'

# This prints how often the session has run into its limits, as "memory=COUNT" and "pids=COUNT". It knows the files of
# both versions of cgroups. It uses only built-in commands, so it works in a session in which nothing can fork.
PRINT_LIMIT_COUNTS = """
for file in memory.events memory/memory.oom_control pids.events pids/pids.events; do
    [ -r "/sys/fs/cgroup/$file" ] || continue
    while read -r key count; do
        case "$file:$key" in
            memory*:oom_kill) echo "memory=$count" ;;
            pids*:max) echo "pids=$count" ;;
        esac
    done <"/sys/fs/cgroup/$file"
done
"""


# Sending signals, and killing processes
#
# A process that has a cgroup of its own is signalled and killed through that. These scripts are for the commands of a
# shell, and for a process that has a container to itself.

# This sends the signal whose number is $1 to the pid $2. A negative pid stands for a process group.
SIGNAL = 'kill "-$1" "$2"'

# Each script that kills ends by printing KILLED and the counts of the container's limits.
_REPORT_KILL = f"echo {KILLED}; {PRINT_LIMIT_COUNTS}"

# This kills every other process that has the script's uid, which is what the pid -1 stands for.
KILL_UID = f"kill -KILL -1 2>/dev/null; {_REPORT_KILL}"

# This kills the command of a shell whose pid is $1, if that still runs. It also kills the command's descendants, and
# its orphans, which it knows by their session id. It stops each one that it finds, so that it cannot fork meanwhile,
# and collects its pid in `doomed`. When a whole pass over /proc has found no more, it kills them all.
#
# `set --` splits a line of /proc/PID/stat, leaving out the program's name, which may contain spaces. After that, $1 is
# the pid, $3 is the parent's pid, and $5 is the session id.
KILL_SHELL_COMMAND = f"""
doomed=" $1 " found=
kill -STOP "$1" 2>/dev/null && found=1
while [ "$found" ]; do
    found=
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        set -- "${{line%% *}}" ${{line##*) }}
        case "$doomed" in
            *" $1 "*) ;;
            *" $3 "* | *" $5 "*) kill -STOP "$1"; doomed="$doomed$1 " found=1 ;;
        esac
    done
    [ "$found" ] || kill -KILL $doomed
done 2>/dev/null
{_REPORT_KILL}
"""


# Cleaning up

# This removes whatever has the script's gid at the top of each directory among its arguments. Each process has a gid of
# its own, even those that share a kept HOME and so a uid. The function collects the paths as its arguments and removes
# them 200 at a time, and the word `end` marks the last batch.
#
# Never give it a directory of a session that has mounts from the host. One may lie there and belong to the same user.
REMOVE_TEMPORARY_FILES = f"""
echo {KILLED}
exec >/dev/null 2>&1
clear_directory() {{
    directory=$1
    set --
    for path in "$directory"/* "$directory"/.[!.]* "$directory"/..?* end; do
        if [ -G "$path" ] && [ ! -L "$path" ] && [ "$path" != end ]; then set -- "$@" "$path"; fi
        if [ $# = 200 ] || {{ [ "$path" = end ] && [ $# != 0 ]; }}; then
            tool chmod -R u+rwX "$@"
            tool rm -rf "$@"
            set --
        fi
    done
}}
for each; do clear_directory "$each"; done
"""
