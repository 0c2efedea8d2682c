"""The shell that boxd runs inside a container. These are constants: all else arrives as an argument.

`tool` runs one of the usual utilities, wherever the session has them (see `kit`).
"""

KEEP_ALIVE = "read -r _"

STARTED = b"boxd-started\n"

# Arguments: the FIFOs' directory if it has one, the process's own directory, its working directory, its umask, then
# its argv. It sets no variable, since that would overwrite one of the same name in the server's environment.
_LAUNCH = f"""
umask 077
tool %s "$2" "$2/home" "$2/tmp" || exit 125
umask "$4"
cd "$3" || exit 125
exec 3>&1
[ -z "$1" ] || exec <"$1/stdin" >"$1/stdout" 2>"$1/stderr"
shift 4
echo $$ {STARTED.decode().strip()} >&3
exec "$@" 3>&-
"""
LAUNCH = _LAUNCH % "mkdir"
# For a shell's commands, which share their own directory.
LAUNCH_BESIDE = _LAUNCH % "mkdir -p"

# Arguments: the working directory, then the argv.
RUN = 'cd "$1" && shift && exec "$@"'

IDENTIFY = 'tool stat -c %d:%i -- "$@"'

# Arguments: the signal's number, and a pid. `-1` is every process of the caller's uid.
SIGNAL = 'kill "-$1" "$2"'

# Argument: the signal's number. The processes of a server with a kept HOME have one uid, but each has a gid of its own,
# which all that it starts inherit and none can change.
SIGNAL_GROUP = """
for process in /proc/[0-9]*; do
    if [ -G "$process" ] && [ "$process" != "/proc/$$" ]; then kill "-$1" "${process#/proc/}"; fi
done 2>/dev/null
"""

# How often the session ran into its limits, under either version of cgroups. It works where nothing can fork.
COUNTERS = """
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

KILLED = "boxd-killed"
KILL = f"kill -KILL -1 2>/dev/null; echo {KILLED}; {COUNTERS}"

# Like KILL, for the caller's gid alone. Each is stopped first, so that none forks meanwhile.
KILL_GROUP = f"""
doomed=" " found=1
while [ "$found" ]; do
    found=
    for process in /proc/[0-9]*; do
        pid=${{process#/proc/}}
        case "$doomed$$ " in
            *" $pid "*) ;;
            *) if [ -G "$process" ]; then kill -STOP "$pid"; doomed="$doomed$pid " found=1; fi ;;
        esac
    done
done 2>/dev/null
kill -KILL $doomed 2>/dev/null
echo {KILLED}; {COUNTERS}
"""

# Argument: the pid of a shell's command. If that still runs, this kills it, its descendants and its orphans, which it
# knows by their session id. Each is stopped first, so that none forks meanwhile.
KILL_ONE = f"""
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
echo {KILLED}; {COUNTERS}
"""

# To follow a kill. Never for a session with live mounts, which may lie under /tmp and belong to the caller.
CLEAN = """
exec >/dev/null 2>&1
set --
for path in /tmp/* /tmp/.[!.]* /tmp/..?* /dev/shm/* /dev/shm/.[!.]* /dev/shm/..?* end; do
    if [ -G "$path" ] && [ ! -L "$path" ] && [ "$path" != end ]; then set -- "$@" "$path"; fi
    if [ $# = 200 ] || { [ "$path" = end ] && [ $# != 0 ]; }; then
        tool chmod -R u+rwX "$@"
        tool rm -rf "$@"
        set --
    fi
done
"""
