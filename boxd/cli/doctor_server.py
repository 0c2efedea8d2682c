"""The server that `boxd doctor` runs in a sandbox. Nothing imports it.

Each request names one of the functions here, and the reply tells whether it worked. The source is passed to
`python3 -c`, so it must run on whichever Python the sandbox has, with only the standard library.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable

CONNECT_TIMEOUT_SEC = 5


def privileges() -> dict[str, object]:
    """Return whether this process has each privilege that a sandbox should deny it."""
    status = {}
    with open("/proc/self/status") as lines:
        for fields in map(str.split, lines):
            if len(fields) > 1:
                status[fields[0]] = fields[1]

    return {
        "root": os.getuid() == 0,
        "capabilities": int(status["CapEff:"], 16) != 0,
        "can gain privileges": status["NoNewPrivs:"] != "1",
        "no seccomp filter": status["Seccomp:"] != "2",
    }


def write(path: str) -> None:
    """Create a file, and remove it again."""
    with open(os.path.expanduser(path), "x"):
        os.remove(os.path.expanduser(path))


def read(path: str) -> None:
    """Open a file for reading."""
    with open(path, "rb"):
        pass


def set_mode(mode: int) -> None:
    """Give a new file this mode as it is made, or failing that afterwards. The file is empty, and is removed."""
    path = os.path.join(os.environ["TMPDIR"], "mode")
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, mode))
    except PermissionError:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        os.chmod(path, mode)
    finally:
        os.remove(path)


def gateway() -> str:
    """Return the address that the default route leads to."""
    with open("/proc/net/route") as routes:
        for line in routes:
            _interface, destination, address, *_ = line.split()
            if destination == "00000000":
                return socket.inet_ntoa(int(address, 16).to_bytes(4, sys.byteorder))
    raise LookupError("there is no default route")


def connect(host: str, port: int) -> None:
    socket.create_connection((host, port), CONNECT_TIMEOUT_SEC).close()


def allocate(megabytes: int) -> int:
    """Fill this much memory, and hold it for a moment."""
    block = b"x" * (megabytes * 2**20)
    time.sleep(1)  # A watchdog needs a moment.
    return len(block)


def spawn(count: int) -> None:
    """Run this many processes at once."""
    children = [subprocess.Popen(["sleep", "1"]) for _ in range(count)]
    for child in children:
        child.wait()


def spin(seconds: float) -> float:
    """Run a busy loop, and return the share of one core that it got."""
    started_at = time.monotonic()
    cpu_before = time.process_time()
    while time.monotonic() - started_at < seconds:
        pass
    return (time.process_time() - cpu_before) / (time.monotonic() - started_at)


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        action: Callable[..., object] = globals()[request["method"]]
        try:
            result = {"done": action(*request["params"])}
        except OSError as error:
            result = {"refused": error.strerror or "no answer"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)


if __name__ == "__main__":
    main()
