"""The routes that list and read the files in a server's kept HOME."""

import contextlib
import posixpath
import shlex
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Annotated, TypeVar
from urllib.parse import parse_qs

from fastapi import Depends, Query, Request

from boxd.api.openapi import Router
from boxd.api.parameters import ADMINS_ONLY, CallerParam, NameParam, ServicesParam
from boxd.api.replies import ClosingStream, JsonLines
from boxd.api.schemas.files import FileJson
from boxd.backends import VolumeEntry
from boxd.errors import ForbiddenError
from boxd.provision.home_files import FoundHome, find_home

router = Router(prefix="/v1/servers/{name}/files", tags=["servers"], dependencies=ADMINS_ONLY)

Item = TypeVar("Item")
Sent = TypeVar("Sent")

_BYTES = "application/octet-stream"
_PathQuery = Annotated[str, Query(max_length=4096, description="From the top of the HOME, or as the server sees it.")]


async def _get_home(services: ServicesParam, name: NameParam, caller: CallerParam) -> FoundHome:
    volumes = services.choice.backend.storage.volumes
    return await find_home(
        volumes, services.servers.label(name), caller.agent, is_saved=services.servers.is_saved(name)
    )


async def _get_written_path(request: Request, path: _PathQuery = ".") -> str:
    # A file's name need not be UTF-8, and the framework has replaced such bytes in `path`.
    values = parse_qs(request.scope["query_string"].decode(errors="surrogateescape"), errors="surrogateescape")
    return str(values.get("path", ["."])[-1])


_HomeParam = Annotated[FoundHome, Depends(_get_home)]
_WrittenPathParam = Annotated[str, Depends(_get_written_path)]


@router.get("")
async def list_files(
    services: ServicesParam, name: NameParam, caller: CallerParam, home: _HomeParam, written: _WrittenPathParam
) -> JsonLines[FileJson]:
    """List `path` in a server's kept HOME, and all that is below it. A directory comes before its entries."""
    path = home.relative_path(written)
    with _advising_a_shell(name, caller.agent, posixpath.join(home.path, path)):
        return JsonLines(await _begun(services.choice.backend.storage.volumes.walk(home.volume, path), _file_json))


@router.get("/content", responses={200: {"description": "The file's bytes.", "content": {_BYTES: {"schema": {}}}}})
async def read_file(
    services: ServicesParam, name: NameParam, caller: CallerParam, home: _HomeParam, written: _WrittenPathParam
) -> ClosingStream:
    """Read a plain file of a server's kept HOME. No link is followed."""
    path = home.relative_path(written)
    with _advising_a_shell(name, caller.agent, posixpath.join(home.path, path)):
        pieces = await _begun(services.choice.backend.storage.volumes.read_file(home.volume, path), bytes)
    # A copy may have thousands of files, so this is kept where it cannot push out a change.
    services.monitor.audit.record("process", "file_read", server=name, agent=caller.agent, path=ascii(path)[1:-1])
    # A browser must never take a server's file for a page of the console's origin.
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return ClosingStream(pieces, headers=headers, media_type=_BYTES)


@contextlib.contextmanager
def _advising_a_shell(name: str, agent: str | None, path_in_sandbox: str) -> Iterator[None]:
    """If the server has closed a file to the daemon's user, give the command that reads it as the server."""
    try:
        yield
    except ForbiddenError as error:
        as_agent = ["--agent", agent] if agent else []
        command = shlex.join(["boxd", "shell", name, *as_agent, "--", "cat", path_in_sandbox])
        raise ForbiddenError(error.message, f"To read a file as the server, run `{command} > FILE`.") from None


async def _begun(items: AsyncGenerator[Item], convert: Callable[[Item], Sent]) -> AsyncGenerator[Sent]:
    """Wait for the first item, so that a wrong path still gets an error's status, and return all the items."""
    first = await anext(items, None)

    async def all_items() -> AsyncGenerator[Sent]:
        async with contextlib.aclosing(items):
            if first is not None:
                yield convert(first)
            async for item in items:
                yield convert(item)

    return all_items()


def _file_json(entry: VolumeEntry) -> FileJson:
    value: FileJson = {"path": entry.path, "kind": entry.kind, "size": entry.size, "modified_at": entry.modified_at}
    if entry.why_not_listed:
        value["why_not_listed"] = entry.why_not_listed
    return value
