"""The connection to the Docker engine.

Docker's SDK blocks, so each request is made in a thread. Its exceptions do not leave this module: a request that the
engine refuses raises EngineRefusedError, and one that does not reach the engine raises BackendUnavailableError.
"""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import docker
import docker.errors

from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.requirements import find_shortcoming
from boxd.diagnostics import UseBubblewrap
from boxd.errors import BackendUnavailableError, BoxdError, SessionFailedError
from boxd.streams import send
from boxd.tasks import in_thread
from boxd.turns import Turns

T = TypeVar("T")

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_MAX_POOLED_CONNECTIONS = 32
_CLEAN_UPS_FOR_A_CPU = 2
# Together these give a container half a minute to finish removing itself.
_REMOVAL_ATTEMPTS = 600
_REMOVAL_RETRY_SEC = 0.05
_CONTENT_LENGTH = re.compile(rb"(?i)\ncontent-length: *(\d+)")
_USE_BUBBLEWRAP = UseBubblewrap(purpose="To do without")


def engine_socket() -> Path:
    """Return the path of the engine's socket, or raise BackendUnavailableError if DOCKER_HOST names no such socket."""
    host = os.environ.get("DOCKER_HOST") or _DEFAULT_HOST
    if not host.startswith("unix://"):
        scheme = host.partition(":")[0]
        raise BackendUnavailableError(
            f"DOCKER_HOST is a {scheme} address, and boxd needs an engine on this machine.",
            "Unset DOCKER_HOST, or point it at a unix:// socket.",
        )
    return Path(host.removeprefix("unix://"))


async def check_engine() -> Path:
    """Return the engine's socket, or raise BackendUnavailableError if boxd cannot use that engine."""
    socket = engine_socket()
    with contextlib.closing(Engine(socket)) as engine:
        await engine.check()
    return socket


def group_of_socket(socket: Path) -> str:
    """Return the name of the group whose members may open the engine's socket."""
    if socket.stat().st_gid != 0:
        # A gid that has no name raises KeyError.
        with contextlib.suppress(KeyError):
            return socket.group()
    raise BackendUnavailableError(
        f"{socket} has no group of its own, so a service that is not root cannot open it.",
        "Run `groupadd --system docker`, and restart Docker. Or pass --backend bubblewrap.",
    )


class EngineRefusedError(SessionFailedError):
    """The engine answered a request with an error. `explanation` is the reason in the engine's own words."""

    def __init__(self, explanation: str, http_status: int | None) -> None:
        super().__init__(f"Docker refused: {explanation}", "Remove that cause, then connect again.")
        self.explanation = explanation
        self.http_status = http_status


class Engine:
    """A client of the engine at `socket`. It connects at its first request.

    A request is a function that is given the SDK's client, as in `await engine.call(lambda api: api.start(name))`.
    """

    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._api: docker.APIClient | None = None
        # These are the containers whose removal has failed. `retry_removals` tries them again.
        self._unremoved: set[str] = set()
        # The engine starts a program for each command. Hundreds at once, as when a tenant's clients all leave, would
        # leave no CPU for anyone else.
        self.clean_ups = Turns(_CLEAN_UPS_FOR_A_CPU * (os.cpu_count() or 1))

    async def check(self) -> dict[str, Any]:
        """Return the engine's `info`, or raise BackendUnavailableError if the engine cannot enforce a plan."""
        info: dict[str, Any] = await self.call(lambda api: api.info())
        shortcoming = find_shortcoming(info, self._api_version)
        if shortcoming:
            raise BackendUnavailableError(
                f"The engine at {self._socket} {shortcoming}, so boxd cannot keep its promises on it.",
                "Use Docker Engine 20.10 or later, running as root on this machine with its default settings.",
                fixes=[_USE_BUBBLEWRAP],
            )
        return info

    async def call(self, request: Callable[[docker.APIClient], T]) -> T:
        """Make a request in a thread, and return its result. A cancellation waits until the request is over."""
        return await in_thread(self.call_blocking, request)

    async def call_with_timeout(self, request: Callable[[docker.APIClient], T], seconds: int) -> T:
        """Do what `call` does, for a request whose reply may take longer than the SDK's usual minute."""

        def request_on_a_new_client(usual: docker.APIClient) -> T:
            api = docker.APIClient(f"unix://{self._socket}", version=usual.api_version, timeout=seconds)
            with contextlib.closing(api):
                return request(api)

        return await self.call(request_on_a_new_client)

    def call_blocking(self, request: Callable[[docker.APIClient], T]) -> T:
        """Make a request in the calling thread, and return its result."""
        try:
            return request(self._connect())
        except docker.errors.APIError as error:
            raise EngineRefusedError(str(error.explanation), error.status_code) from None
        except (docker.errors.DockerException, OSError):
            raise self._unavailable_error() from None

    async def call_if_found(self, request: Callable[[docker.APIClient], T]) -> T | None:
        """Make a request about a container or an image. The result is None if the engine has no such object."""
        try:
            return await self.call(request)
        except EngineRefusedError as error:
            if error.http_status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def attach(self, path: str, body: object = None) -> AttachedStream:
        """POST to a route that turns the connection into the stdio of a container or an exec.

        The SDK can do this too, but it reads the reply through a buffer that can swallow the stream's first bytes.
        """
        request = _upgrade_request(f"/v{self._api_version}{path}", body)
        try:
            reader, writer = await asyncio.open_unix_connection(os.fspath(self._socket))
            try:
                send(writer, request)
                await _read_upgrade_reply(reader)
            except BaseException:
                writer.close()
                raise
        except (OSError, asyncio.IncompleteReadError):
            raise self._unavailable_error() from None
        return AttachedStream(reader, writer)

    async def remove(self, container: str) -> None:
        """Kill and remove a container, and return once it is gone.

        If that fails, as it does while the engine is down, the container is remembered for `retry_removals`.
        """
        self._unremoved.discard(container)
        try:
            await self._remove_and_wait(container)
        except BaseException:
            self._unremoved.add(container)
            raise

    async def try_to_remove(self, container: str) -> None:
        """Do what `remove` does, but raise no error if it fails."""
        with contextlib.suppress(BoxdError):
            await self.remove(container)

    async def retry_removals(self) -> None:
        """Try again to remove each container whose removal has failed."""
        for container in list(self._unremoved):
            await self.try_to_remove(container)

    def close(self) -> None:
        """Close the SDK's connections. Attached streams stay open until their owners close them."""
        if self._api:
            self._api.close()

    @property
    def _api_version(self) -> str:
        assert self._api, "the version is agreed at the first call"
        return self._api.api_version

    def _connect(self) -> docker.APIClient:
        """Return the SDK's client. Making it blocks, because it asks the engine for its version."""
        if self._api is None:
            self._api = docker.APIClient(
                f"unix://{self._socket}", version="auto", max_pool_size=_MAX_POOLED_CONNECTIONS
            )
            # The SDK would keep a connection open for each URL, and most URLs have an id that is never used again.
            self._api.headers["Connection"] = "close"
            # A socket needs no proxy and no .netrc, and looking for those is a good part of each request's cost.
            self._api.trust_env = False
        return self._api

    async def _remove_and_wait(self, container: str) -> None:
        for _ in range(_REMOVAL_ATTEMPTS):
            try:
                await self.call_if_found(lambda api: api.remove_container(container, force=True, v=True))
                return
            except EngineRefusedError as error:
                # A conflict means that the container is already removing itself, so ask again until it is gone.
                if error.http_status != HTTPStatus.CONFLICT:
                    raise
            await asyncio.sleep(_REMOVAL_RETRY_SEC)
        raise SessionFailedError(f"Docker did not remove the container {container}.", "Look at the engine's own log.")

    def _unavailable_error(self) -> BackendUnavailableError:
        """Return the error for a request that did not reach the engine, with the likeliest cause."""
        if os.path.exists(self._socket) and not os.access(self._socket, os.R_OK | os.W_OK):
            return BackendUnavailableError(
                f"The daemon's user may not open {self._socket}.",
                "Add it to the docker group (`sudo usermod -aG docker $USER`), log in again and restart boxd.",
            )
        return BackendUnavailableError(
            f"No Docker engine answers at {self._socket}.",
            "Install and start Docker, or set DOCKER_HOST to its unix:// socket.",
            fixes=[_USE_BUBBLEWRAP],
        )


def _upgrade_request(path: str, body: object) -> bytes:
    """Build the HTTP request that asks the engine to turn the connection into a stream."""
    payload = b"" if body is None else json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\n"
        "Host: docker\r\n"
        "Connection: Upgrade\r\n"
        "Upgrade: tcp\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(payload)}\r\n"
        "\r\n"
    )
    return head.encode() + payload


async def _read_upgrade_reply(reader: asyncio.StreamReader) -> None:
    """Read the engine's reply up to the first byte of the stream, or raise EngineRefusedError if it is a refusal."""
    head = await reader.readuntil(b"\r\n\r\n")
    status = int(head.split()[1])
    if status in (HTTPStatus.SWITCHING_PROTOCOLS, HTTPStatus.OK):
        return

    content_length = _CONTENT_LENGTH.search(head)
    body_size = int(content_length[1]) if content_length else 0
    body = await reader.readexactly(body_size)
    explanation = f"HTTP {status} {body.decode(errors='replace')}"
    raise EngineRefusedError(explanation.strip(), status)
