"""The server that `boxd doctor` runs in a sandbox: it tries what each request names, and tells what came of it.

Its source is passed to `python3 -c`, on whichever Python the sandbox has.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable


def privileges() -> dict[str, object]:
    with open("/proc/self/status") as lines:
        status = dict(line.split()[:2] for line in lines if len(line.split()) > 1)
    return {
        "root": os.getuid() == 0,
        "capabilities": int(status["CapEff:"], 16) != 0,
        "can gain privileges": status["NoNewPrivs:"] != "1",
        "no seccomp filter": status["Seccomp:"] != "2",
    }


def write(path: str) -> None:
    with open(os.path.expanduser(path), "x"):
        os.remove(os.path.expanduser(path))


def read(path: str) -> None:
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
    with open("/proc/net/route") as routes:
        (address, *_) = (fields[2] for fields in map(str.split, routes) if fields[1] == "00000000")
    return socket.inet_ntoa(int(address, 16).to_bytes(4, sys.byteorder))


def connect(host: str, port: int) -> None:
    socket.create_connection((host, port), 5).close()


def allocate(megabytes: int) -> int:
    block = b"x" * (megabytes << 20)
    time.sleep(1)  # A watchdog needs a moment.
    return len(block)


def spawn(count: int) -> None:
    children = [subprocess.Popen(["sleep", "1"]) for _ in range(count)]
    for child in children:
        child.wait()


def spin(seconds: float) -> float:
    """The share of one core that it got."""
    began, used = time.monotonic(), time.process_time()
    while time.monotonic() - began < seconds:
        pass
    return (time.process_time() - used) / (time.monotonic() - began)


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        action: Callable[..., object] = globals()[request["method"]]
        try:
            result = {"done": action(*request["params"])}
        except OSError as error:
            result = {"refused": error.strerror or "no answer"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
