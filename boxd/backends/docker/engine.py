"""The connection to the engine: the blocking SDK kept off the event loop, and attached streams."""

import asyncio
import contextlib
import json
import os
import re
import struct
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeVar

import docker
import docker.errors

from boxd.diagnostics import UseBubblewrap
from boxd.errors import BackendUnavailableError, BoxdError, SessionFailedError
from boxd.streams import send
from boxd.tasks import in_thread

T = TypeVar("T")

# The first version that has non-recursive binds and one-shot statistics (Docker 20.10).
_OLDEST_API = (1, 41)
_FRAME_HEADER = struct.Struct(">B3xI")
_WITHOUT_DOCKER = UseBubblewrap(purpose="To do without")


def engine_socket() -> Path:
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not host.startswith("unix://"):
        raise BackendUnavailableError(
            f"DOCKER_HOST is a {host.partition(':')[0]} address, and boxd needs an engine on this machine.",
            "Unset DOCKER_HOST, or point it at a unix:// socket.",
        )
    return Path(host.removeprefix("unix://"))


async def check_engine() -> Path:
    """Return the engine's socket, or raise BackendUnavailableError if boxd cannot use that engine."""
    socket = engine_socket()
    with contextlib.closing(Engine(socket)) as engine:
        await engine.describe()
    return socket


def group_of_socket(socket: Path) -> str:
    """Return the name of the group whose members may open the engine's socket."""
    with contextlib.suppress(KeyError):
        if socket.stat().st_gid:
            return socket.group()
    raise BackendUnavailableError(
        f"{socket} has no group of its own, so a service that is not root cannot open it.",
        "Run `groupadd --system docker`, and restart Docker. Or pass --backend bubblewrap.",
    )


def shortcoming(info: dict[str, Any], api_version: str) -> str | None:
    """Why an engine with this `info` cannot enforce a plan, as the rest of a sentence about it."""
    security = ",".join(info.get("SecurityOptions") or ())
    is_rootless = "name=rootless" in security or info.get("Rootless")  # The second is Podman's way to tell.
    if tuple(map(int, api_version.split("."))) < _OLDEST_API:
        return "is older than Docker 20.10"
    if info.get("KernelVersion") != os.uname().release:
        return "runs on another kernel, as Docker Desktop's does"
    if is_rootless and str(info.get("CgroupVersion", 1)).endswith("1"):
        return "is rootless on cgroups v1, where it accepts CPU, memory and pids limits and ignores them"
    if is_rootless or "name=userns" in security:
        return "is rootless or remaps user ids"
    if "BuildahVersion" in info:
        return "is Podman, which drops the setting that keeps sessions with a network apart"
    if "name=seccomp" not in security or "profile=unconfined" in security:
        return "has no seccomp filter"
    if missing := [key for key in ("MemoryLimit", "PidsLimit", "CpuCfsQuota") if not info.get(key)]:
        return f"cannot enforce limits (it lacks {', '.join(missing)})"
    return None


class EngineRefusedError(SessionFailedError):
    def __init__(self, explanation: str, http_status: int | None) -> None:
        super().__init__(f"Docker refused: {explanation}", "Remove that cause, then connect again.")
        self.explanation = explanation
        self.http_status = http_status


class Stream:
    """The output of a container or an exec. Closing it also closes a container's stdin."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while frame := await self.read_frame():
            yield frame[1]

    async def read_frame(self) -> tuple[bool, bytes] | None:
        """Whether it is of stderr, and its bytes. None at the end."""
        try:
            source, size = _FRAME_HEADER.unpack(await self._reader.readexactly(_FRAME_HEADER.size))
            return source == 2, await self._reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self.writer.transport.abort()


class Engine:
    def __init__(self, socket: Path) -> None:
        self._socket = socket
        self._api: docker.APIClient | None = None
        self._left_behind: set[str] = set()

    async def call(self, request: Callable[[docker.APIClient], T]) -> T:
        return await in_thread(self.call_blocking, request)

    def call_blocking(self, request: Callable[[docker.APIClient], T]) -> T:
        try:
            if self._api is None:
                self._api = docker.APIClient(f"unix://{self._socket}", version="auto", max_pool_size=32)
                # The SDK keeps connections for each URL, and most have an id that is never used again.
                self._api.headers["Connection"] = "close"
            return request(self._api)
        except docker.errors.APIError as error:
            raise EngineRefusedError(str(error.explanation), error.status_code) from None
        except (docker.errors.DockerException, OSError):
            raise self._unavailable() from None

    async def find(self, request: Callable[[docker.APIClient], T]) -> T | None:
        """Like `call`, but None where the engine has no such object."""
        try:
            return await self.call(request)
        except EngineRefusedError as error:
            if error.http_status != 404:
                raise
            return None

    async def remove(self, container: str) -> None:
        """One that cannot be removed now, as while the engine is down, is left to `sweep`."""
        self._left_behind.discard(container)
        try:
            await self._remove(container)
        except BaseException:
            self._left_behind.add(container)
            raise

    async def _remove(self, container: str) -> None:
        for _ in range(600):
            try:
                await self.find(lambda api: api.remove_container(container, force=True, v=True))
                return
            except EngineRefusedError as error:
                if error.http_status != 409:  # 409: it is removing itself already.
                    raise
            await asyncio.sleep(0.05)
        raise SessionFailedError(f"Docker did not remove the container {container}.", "Look at the engine's own log.")

    async def discard(self, container: str) -> None:
        with contextlib.suppress(BoxdError):
            await self.remove(container)

    async def sweep(self) -> None:
        for container in list(self._left_behind):
            await self.discard(container)

    async def attach(self, path: str, body: object = None) -> Stream:
        """Make a request that turns into a stream.

        The SDK's version reads the reply through a buffer that can swallow the stream's first bytes.
        """
        payload = b"" if body is None else json.dumps(body).encode()
        assert self._api
        request = (
            f"POST /v{self._api.api_version}{path} HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n"
        )
        try:
            reader, writer = await asyncio.open_unix_connection(os.fspath(self._socket))
            try:
                send(writer, request.encode() + payload)
                head = await reader.readuntil(b"\r\n\r\n")
                if (status := int(head.split()[1])) not in (101, 200):
                    length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
                    said = (await reader.readexactly(int(length[1]) if length else 0)).decode(errors="replace")
                    raise EngineRefusedError(f"HTTP {status} {said}".strip(), status)
            except BaseException:
                writer.close()
                raise
        except (OSError, asyncio.IncompleteReadError):
            raise self._unavailable() from None
        return Stream(reader, writer)

    async def describe(self) -> dict[str, Any]:
        """The engine's `info`, once it is known to be able to enforce a plan."""
        info: dict[str, Any] = await self.call(lambda api: api.info())
        assert self._api
        if problem := shortcoming(info, self._api.api_version):
            raise BackendUnavailableError(
                f"The engine at {self._socket} {problem}, so boxd cannot keep its promises on it.",
                "Use Docker Engine 20.10 or later, running as root on this machine with its default settings.",
                fixes=[_WITHOUT_DOCKER],
            )
        return info

    def close(self) -> None:
        if self._api:
            self._api.close()

    def _unavailable(self) -> BackendUnavailableError:
        if os.path.exists(self._socket) and not os.access(self._socket, os.R_OK | os.W_OK):
            return BackendUnavailableError(
                f"The daemon's user may not open {self._socket}.",
                "Add it to the docker group (`sudo usermod -aG docker $USER`), log in again and restart boxd.",
            )
        return BackendUnavailableError(
            f"No Docker engine answers at {self._socket}.",
            "Install and start Docker, or set DOCKER_HOST to its unix:// socket.",
            fixes=[_WITHOUT_DOCKER],
        )
