"""Runs the gate's helper in a sandbox's network namespace, and in none of its others."""

import contextlib
import fcntl
import os
import subprocess
import sys
from pathlib import Path

from boxd.backends.local.gate_sockets import GateFailedError
from boxd.tasks import in_thread

_NS_GET_USERNS = 0xB701
_TIMEOUT_SEC = 30


async def run_helper(pid: int, directory: Path, arguments: list[str]) -> str:
    return await in_thread(_run, pid, directory, arguments)


def _run(pid: int, directory: Path, arguments: list[str]) -> str:
    with contextlib.ExitStack() as opened:
        network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        opened.callback(os.close, network)
        if os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
            raise GateFailedError("the sandbox has the host's network")
        # The user who made a user namespace has every privilege in it, and so over the network that it owns.
        owner = [fcntl.ioctl(network, _NS_GET_USERNS)] if os.geteuid() else []
        for descriptor in owner:
            opened.callback(os.close, descriptor)
        source, *orders = arguments
        join = ":".join(map(str, ("join", *owner, network)))
        try:
            done = subprocess.run(
                [sys.executable, "-ISBc", source, join, *orders],
                cwd=directory,
                pass_fds=(*owner, network),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SEC,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
    return done.stderr.decode(errors="replace")
