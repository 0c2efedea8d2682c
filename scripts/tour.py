"""Shows a sandboxed server at work, and what its sandbox refuses it.

`scripts/demo` sets up a backend, and then runs this as `tour.py BACKEND WORK-DIRECTORY`.
"""

import asyncio
import contextlib
import shutil
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
from mcp import Client
from mcp.types import TextContent

from boxd.client import BoxError, box_client

EXAMPLE_PROJECT = Path(__file__).parents[1] / "examples/curious"


@dataclass(frozen=True)
class Attempt:
    """A call of a tool that a sandbox refuses by default."""

    description: str
    tool: str
    arguments: dict[str, object]
    # The option of the command line that allows it.
    option: str


def host_address(backend: str) -> str:
    """Return the address at which a sandbox with the network reaches this machine."""
    if backend == "bubblewrap":
        return "127.0.0.1"

    with contextlib.closing(docker.from_env(version="auto")) as engine:
        network = engine.networks.get("boxd-isolated")
    return str(network.attrs["IPAM"]["Config"][0]["Gateway"])


def print_progress(event: dict[str, Any]) -> None:
    # The installer prints such a line for each package, which is too much for a demo.
    if not event["message"].startswith(" + "):
        print(f"    {event['phase']:<8} {event['message']}")


async def call_tool(client: Client, tool: str, arguments: dict[str, object]) -> str:
    """Call a tool, and return the one text of its result."""
    result = await client.call_tool(tool, arguments)
    (content,) = result.content
    assert isinstance(content, TextContent)
    return content.text


async def compare(attempt: Attempt, confined: Client, granted: Client) -> bool:
    """Make an attempt on both copies of the server. Return whether it succeeded only on the one that was granted it."""
    confined_outcome = await call_tool(confined, attempt.tool, attempt.arguments)
    granted_outcome = await call_tool(granted, attempt.tool, attempt.arguments)
    print(f"    {attempt.description:<25}{confined_outcome:<38}with {attempt.option}: {granted_outcome}")
    return confined_outcome.startswith("refused") and granted_outcome == "done"


async def show_refusals(backend: str, diary: Path, confined: Client, granted: Client) -> bool:
    """Print the outcome of each attempt, and return whether all were as expected."""
    with socket.create_server((host_address(backend), 0)) as listener:
        host, port = listener.getsockname()
        attempts = [
            Attempt("Write in its project", "write", {"path": "new.txt"}, "--rw"),
            Attempt("Read a file outside it", "read", {"path": str(diary)}, "--mount"),
            Attempt("Connect to this machine", "connect", {"host": host, "port": port}, "--network on"),
        ]
        were_as_expected = [await compare(attempt, confined, granted) for attempt in attempts]
    return all(were_as_expected)


async def tour(backend: str, work_directory: Path) -> bool:
    """Run the demo, and return whether the sandbox behaved as it should."""
    project = shutil.copytree(EXAMPLE_PROJECT, work_directory / "allowed/curious")
    diary = work_directory / "allowed/diary.txt"
    diary.write_text("Dear diary")

    spec = {"command": "python", "args": [f"{project}/server.py"]}
    # The second copy has mounts, so it runs as their owner, and cannot share the first copy's HOME.
    grants = {"host_path_mode": "rw", "mounts": [str(diary)], "network": "on", "persist": False}

    print(f"==> Starting examples/curious with {backend}")
    async with Client(box_client(spec, on_progress=print_progress)) as confined:
        print("==> Calling a tool through the relay")
        answer = await call_tool(confined, "spell_size", {"size": 1234567})
        print(f"    spell_size(1234567) = {answer}")

        print("==> What the server is refused, beside a second copy that was granted each thing")
        async with Client(box_client(spec | {"box": grants})) as granted:
            return await show_refusals(backend, diary, confined, granted)


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    backend = sys.argv[1]
    work_directory = Path(sys.argv[2])

    try:
        has_passed = asyncio.run(tour(backend, work_directory))
    except BoxError as error:
        sys.exit(f"{error.log}\nerror: {error.message}\nhint: {error.hint}".strip())
    if not has_passed:
        sys.exit("error: The sandbox did not do as it was told. Run `boxd doctor`.")


if __name__ == "__main__":
    main()
