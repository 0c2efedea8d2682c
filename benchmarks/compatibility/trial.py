"""Tries one server: wraps its entry, starts that as an editor would, and checks the answers."""

import re
import secrets
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import anyio
from mcp import ClientSession, StdioServerParameters, stdio_client

from benchmarks.compatibility.servers import Call, Server
from benchmarks.compatibility.stand_ins import WEB_HOST, StandIns, make_project
from benchmarks.compatibility.wrapping import Entry, NotWrappedError, without_outside_hosts, wrap
from tests.support.harness import Daemon, write

# boxd's own limit for a start is shorter, so this only ends the wait for something that hangs.
_START_TIMEOUT_SEC = 900
_CALL_TIMEOUT_SEC = 90
# With these `boxd run` tells of a runtime that is not the sandbox's usual one, and of older dependencies.
_OTHER_RUNTIME = re.compile(r"image +Using ((?:Python|Node) [\d.]+)")
_HELD_BACK = re.compile(r"it runs on those of ([\d-]+)")


class WrongResultError(Exception):
    """A tool has failed, or its result lacks what was expected."""


@dataclass
class Outcome:
    """How far a server got."""

    server: Server
    tool_count: int = 0
    failure: str = ""
    # What boxd gave it that `npx` or `uvx` would not have.
    additions: list[str] = field(default_factory=list)


def try_server(daemon: Daemon, server: Server, folder: Path) -> Outcome:
    """Try a server in a new project in `folder`. What it prints is left there too, in `stderr.log`."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    project = folder / "project"
    certificate = folder / "certificates/ca.pem"
    # No server can know this word unless it has really read its file or its stand-in.
    word = f"word{secrets.token_hex(6)}"
    outcome = Outcome(server)

    with ExitStack() as stack:
        stand_ins = StandIns(stack, word)
        values = {
            "word": word,
            "project": project,
            "certificate": certificate,
            "api": f"http://localhost:{stand_ins.web_port}",
            "page": f"http://{WEB_HOST}:{stand_ins.web_port}/page.html",
            "database": f"localhost:{stand_ins.database_port}",
        }
        server = server.filled_in(values)
        stand_ins.replies = server.replies
        make_project(project, word)
        write(project, server.files)
        write(certificate.parent, {certificate.name: stand_ins.authority.cert_pem.bytes()})

        try:
            entry = without_outside_hosts(wrap(daemon, server, project), stand_ins)
        except NotWrappedError as error:
            outcome.failure = f"`wrap` refused it: {error}"
            return outcome

        stderr = stack.enter_context((folder / "stderr.log").open("w"))
        print(entry, file=stderr, flush=True)
        parameters = StdioServerParameters(command=entry.command, args=entry.args, env=entry.env, cwd=project)
        try:
            anyio.run(_use, parameters, stderr, server.calls, outcome)
        except* Exception as group:
            outcome.failure = _first_message(group)

    printed = (folder / "stderr.log").read_text(errors="replace")
    outcome.additions = _find_additions(entry, printed)
    if outcome.failure:
        outcome.failure = _explain(server, outcome.failure, printed)
    return outcome


async def _use(parameters: StdioServerParameters, stderr: TextIO, calls: list[Call], outcome: Outcome) -> None:
    async with stdio_client(parameters, stderr) as streams, ClientSession(*streams) as session:
        with anyio.fail_after(_START_TIMEOUT_SEC):
            await session.initialize()
            listing = await session.list_tools()
        outcome.tool_count = len(listing.tools)
        if not listing.tools:
            raise WrongResultError("It lists no tools.")

        for call in calls:
            with anyio.fail_after(_CALL_TIMEOUT_SEC):
                await _check_call(session, call)


async def _check_call(session: ClientSession, call: Call) -> None:
    result = await session.call_tool(call.tool, call.arguments)
    text = "\n".join(part.text for part in result.content if part.type == "text")
    if result.is_error:
        raise WrongResultError(f"`{call.tool}` failed: {text}")
    if call.expect and call.expect not in text:
        raise WrongResultError(f"The result of `{call.tool}` lacks {call.expect}: {text}")
    if call.expect_image and not any(part.type == "image" for part in result.content):
        raise WrongResultError(f"The result of `{call.tool}` has no image: {text}")


def _first_message(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


def _explain(server: Server, error: str, printed: str) -> str:
    """Return the reason for a failure if it is a known one, and otherwise the error itself."""
    for sign, reason in server.known_failure.items():
        if sign in error or sign in printed:
            return reason
    return error


def _find_additions(entry: Entry, printed: str) -> list[str]:
    additions = entry.values_of("--package")
    if "--browser" in entry.options:
        additions.append("Chromium")
    additions += _OTHER_RUNTIME.findall(printed)
    additions += [f"dependencies of {day}" for day in _HELD_BACK.findall(printed)]
    return list(dict.fromkeys(additions))
