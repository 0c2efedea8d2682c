"""The parts that backends on the daemon's own machine share. Only those backends import them.

These keep a backend's `Storage` on the daemon's disk:

    storage.py           joins artifacts and volumes, and finds the directories that a session mounts
    artifacts.py         keeps artifacts as directories, which directory_update.py writes
    volumes.py           lends volumes to processes. volume_files.py says how they lie on the disk
    tree_cache.py        makes the copies of artifacts that sandboxes mount
    disk_usage.py        measures what sandboxes have written
    files.py             works on directories that sandboxes wrote, without following their links

These connect a sandbox to its gate:

    gate_sockets.py      serves the sockets that the daemon holds inside a sandbox's network
    sandbox_loopback.py  connects to a port inside a sandbox
    gate_helper.py       is the script that makes the sockets for both
    helper_sockets.py    runs that script, and receives its sockets
    dns_answers.py       answers the DNS queries that arrive on them

These are about a sandbox's processes, and what they may reach:

    users.py             chooses their users, and writes /etc/passwd
    pipes.py             turns their stdio into streams
    process_tree.py      finds, measures and signals them
    setuid.py            is the rule that keeps them from making setuid files
    submounts.py         finds the file systems below their mounts, and refuses protected ones
"""
