"""Runs the gate's helper in a sandbox's network namespace. The helper sees none of the sandbox's files or processes."""

import subprocess
from pathlib import Path

from boxd.backends.bubblewrap import namespaces
from boxd.backends.local.helper_sockets import HelperFailedError
from boxd.tasks import in_thread

_TIMEOUT_SEC = 30


async def run_helper(pid: int, directory: Path, arguments: list[str]) -> str:
    """Run the helper in `directory` and in the network of the process `pid`, and return its error output.

    `arguments` are the helper's source and then its orders. With the first two parameters bound, this is a `RunHelper`.
    """
    source, *orders = arguments
    try:
        return await in_thread(_run_in_network_of, pid, directory, source, orders)
    except namespaces.SameNamespaceError:
        raise HelperFailedError("the sandbox has the host's network") from None
    except subprocess.TimeoutExpired:
        raise TimeoutError from None


def _run_in_network_of(pid: int, directory: Path, source: str, orders: list[str]) -> str:
    with namespaces.open_for_joining(pid, "net") as descriptors:
        join_order = "join:" + ":".join(map(str, descriptors))
        finished = subprocess.run(
            [*namespaces.RUN_PYTHON_SOURCE, source, join_order, *orders],
            cwd=directory,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SEC,
        )
    return finished.stderr.decode(errors="replace")
