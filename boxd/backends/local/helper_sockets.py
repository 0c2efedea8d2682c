"""Has `gate_helper` make sockets in a sandbox's network namespace, and receives them."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from boxd.errors import BoxdError
from boxd.files import short_path

# A function that runs `gate_helper` in the sandbox's network, and in the directory that `fetch_sockets` is given.
# It takes the arguments of `python -c`, and returns what the helper printed.
RunHelper = Callable[[list[str]], Awaitable[str]]

_HELPER_TIMEOUT_SEC = 60
# The most descriptors that the kernel passes in one message.
_MAX_SOCKETS = 253


class HelperFailedError(Exception):
    """The helper could not make its sockets. The argument says why."""


async def fetch_sockets(directory: Path, run_helper: RunHelper, orders: list[str]) -> list[socket.socket]:
    """Run the helper, and return the sockets that these orders make. It raises HelperFailedError.

    The sockets keep the sandbox's network namespace alive, so the caller must close them.
    """
    try:
        async with asyncio.timeout(_HELPER_TIMEOUT_SEC):
            descriptors = await _fetch_descriptors(directory, run_helper, orders)
    except BoxdError as error:
        raise HelperFailedError(str(error)) from None
    except OSError as error:
        raise HelperFailedError(error.strerror or "it timed out") from None

    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


async def _fetch_descriptors(directory: Path, run_helper: RunHelper, orders: list[str]) -> list[int]:
    helper_source = Path(__file__).with_name("gate_helper.py").read_text("utf-8")
    path = directory / "gate.sock"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as receiver:
        with short_path(path) as address:
            receiver.bind(address)
        try:
            # The helper may have another uid. The state directory keeps the host's users out.
            path.chmod(0o666)
            output = await run_helper([helper_source, *orders])
            _, descriptors, _, _ = socket.recv_fds(receiver, 1, _MAX_SOCKETS)
        except BlockingIOError:
            last_line = output.strip().rpartition("\n")[2]
            raise HelperFailedError(last_line or "its helper gave no reason") from None
        finally:
            path.unlink()
    return descriptors
