"""The bubblewrap backend. It needs no engine: each process gets a sandbox of its own, made of the host's programs.

These files implement the protocol, and are the ones to read first:

    backend.py           sets the backend up, tries one sandbox, and opens sessions
    session.py           makes a session's files, and takes each command through its start
    process.py           runs bwrap once, and stops all that is inside it

These decide what a sandbox can see and do:

    host.py              finds the host's programs, which stand in for an image
    arguments.py         builds bwrap's command line: the namespaces, the user and the mounts
    filters.py           builds the seccomp filter, which refuses system calls
    abstract_sockets.py  shuts sandboxes out of the host's abstract Unix sockets
    devices.py           makes device files for a sandbox that runs as root
    limits.py            says what enforces limits, which is either cgroups.py or watchdog.py

These act on a sandbox after it is made, and before its command runs:

    propagation.py       keeps out what the host mounts later
    helper.py            runs the gate's helper in the sandbox's network
    namespaces.py        opens the namespaces that those two join

If no sandbox can be made on this machine, failures.py explains why.
"""

from boxd.backends.bubblewrap.backend import BubblewrapBackend

__all__ = ["BubblewrapBackend"]
