"""The `boxd files` command, which lists or copies out what is in a server's kept HOME."""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from boxd.cli import output
from boxd.cli.connection import find_daemon
from boxd.cli.destination import Destination
from boxd.cli.parameters import AsAgent, AsJson, ServerName
from boxd.client import Address, BoxError, json_lines, query, route, stream_reply
from boxd.errors import InvalidRequestError

_MEGABYTE = 1024 * 1024
_MARKS = {"directory": "/", "link": " (a link)", "special": " (a special file)"}

Entry = dict[str, Any]


def files(
    name: ServerName,
    path: Annotated[str, Argument(metavar="[PATH]", help="In the HOME, or as the server printed it.")] = ".",
    to: Annotated[Path | None, Option(metavar="DIR", help="Copy it into this directory.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the files that DIR has.")] = False,
    max_mb: Annotated[int, Option(metavar="N", min=1, help="The most to copy.")] = 1024,
    agent: AsAgent = None,
    as_json: AsJson = False,
) -> None:
    """List what is in a server's kept HOME, or copy it out. Exits with 1 if something is left out."""
    home = _RemoteHome(find_daemon(), name, agent)
    if to is None:
        is_complete = asyncio.run(_list(home, path, as_json=as_json))
    else:
        is_complete = asyncio.run(_HomeCopy(home, to, max_mb, overwrite=force).run(path, as_json=as_json))
    if not is_complete:
        raise Exit(1)


@dataclass(frozen=True)
class _RemoteHome:
    """A kept HOME, as the daemon's routes show it."""

    address: Address
    server: str
    agent: str | None

    def entries(self, path: str) -> AsyncGenerator[Entry]:
        return json_lines(self.address, "GET", self._url("", path))

    def content(self, path: str) -> AsyncGenerator[bytes]:
        # The "./" keeps a name like "~" from being taken for more than a name.
        return stream_reply(self.address, "GET", self._url("/content", f"./{path}"), None, {})

    def _url(self, suffix: str, path: str) -> str:
        return f"{route('servers', self.server)}/files{suffix}{query(path=os.fsencode(path), agent=self.agent)}"


async def _list(home: _RemoteHome, path: str, *, as_json: bool) -> bool:
    """Print the entries, and tell whether those are all."""
    is_complete = True
    entry_count = 0
    for_json = []
    async for entry in home.entries(path):
        is_complete &= _check_is_listed(entry)
        if entry["path"] == ".":
            continue
        entry_count += 1
        if as_json:
            for_json.append(entry)
        else:
            output.result(_describe(entry))

    if as_json:
        output.as_json(for_json)
    elif is_complete and not entry_count:
        output.note("Its HOME is empty.")
    return is_complete


def _describe(entry: Entry) -> str:
    try:
        modified = output.format_time(entry["modified_at"])
    except (OverflowError, OSError, ValueError):  # The server can give a file any time.
        modified = "?"
    size = entry["size"] if entry["kind"] == "file" else "-"
    return f"{size:>10}  {modified:<19}  {output.one_line(entry['path'])}{_MARKS.get(entry['kind'], '')}"


def _check_is_listed(entry: Entry) -> bool:
    if "why_not_listed" in entry:
        output.warning(f"What is in {output.one_line(entry['path'])} is left out. {entry['why_not_listed']}")
    return "why_not_listed" not in entry


class _HomeCopy:
    """One copy out of a HOME. As with `cp -r`, what is copied keeps its own name inside the directory."""

    def __init__(self, home: _RemoteHome, directory: Path, max_mb: int, *, overwrite: bool) -> None:
        self._home = home
        self._directory = directory
        self._overwrite = overwrite
        self._max_mb = max_mb
        self._bytes_left = max_mb * _MEGABYTE

    async def run(self, path: str, *, as_json: bool) -> bool:
        """Copy a file or a directory, print where each file went, and tell whether all of them were copied."""
        entries = [entry async for entry in self._home.entries(path)]
        top = entries[0]
        if top["kind"] not in ("file", "directory"):
            raise InvalidRequestError(f"{path!r} is not a plain file or a directory.", "Links are never followed.")
        if sum(entry["size"] for entry in entries) > self._bytes_left:
            raise self._too_large()

        destination = Destination(self._directory)
        parent = posixpath.dirname(top["path"])
        is_complete = True
        copied = []
        for entry in entries:
            target = entry["path"].removeprefix(f"{parent}/")
            is_complete &= _check_is_listed(entry)
            if not await self._try_to_copy(entry, destination, target):
                is_complete = False
            elif entry["kind"] == "file":
                copied.append(entry | {"copied_to": str(self._directory / target)})
                if not as_json:
                    output.result(output.one_line(self._directory / target))
        if as_json:
            output.as_json(copied)
        return is_complete

    async def _try_to_copy(self, entry: Entry, destination: Destination, target: str) -> bool:
        """Copy one entry. If that fails, say why and return False."""
        shown = output.one_line(entry["path"])
        try:
            if entry["kind"] == "file":
                await self._copy_file(entry["path"], destination, target)
            elif entry["kind"] != "directory":
                output.note(f"Skipped {shown}{_MARKS.get(entry['kind'], '')}.")
            elif target != ".":
                destination.make_directory(target)
        except FileExistsError:
            reason = f"{output.one_line(self._directory / target)} exists. --force overwrites it."
        except OSError as error:
            reason = f"Cannot write {output.one_line(self._directory / target)}: {error.strerror}."
        except BoxError as error:
            if error.code not in ("not_found", "forbidden", "invalid_request"):
                raise
            reason = str(error)
        else:
            return True
        output.warning(f"{shown} is not copied. {reason}")
        return False

    async def _copy_file(self, path: str, destination: Destination, target: str) -> None:
        with destination.new_file(target, overwrite=self._overwrite) as file:
            async with contextlib.aclosing(self._home.content(path)) as pieces:
                async for piece in pieces:
                    # The server may have made the file larger since it was listed.
                    self._bytes_left -= len(piece)
                    if self._bytes_left < 0:
                        raise self._too_large()
                    file.write(piece)

    def _too_large(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"The files have more than {self._max_mb} MB.", "Name a narrower path, or raise --max-mb."
        )
