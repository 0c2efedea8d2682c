"""Turns a server's entry into the one that `boxd wrap` proposes, without the outside hosts."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from benchmarks.compatibility.servers import Server
from benchmarks.compatibility.stand_ins import WEB_HOST, StandIns
from tests.support.harness import Daemon


class NotWrappedError(Exception):
    """`boxd wrap` has refused an entry."""


@dataclass(frozen=True)
class Entry:
    """What an editor starts."""

    command: str
    args: list[str]
    env: dict[str, str]

    @property
    def options(self) -> list[str]:
        """The arguments of `boxd run` that come before the server's own command."""
        return self.args[: self.args.index("--")]

    def values_of(self, option: str) -> list[str]:
        return [self.options[place + 1] for place, word in enumerate(self.options) if word == option]


def wrap(daemon: Daemon, server: Server, project: Path) -> Entry:
    """Write the server into the project's file for Cursor, grant all that `wrap` proposes, and return the new entry."""
    command, *args = shlex.split(server.command)
    # `wrap` tests an entry unless it is switched off. That test would start it with its outside hosts.
    entry = {"command": command, "args": args, "env": server.env, "disabled": True}
    file = project / ".cursor/mcp.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"mcpServers": {server.name: entry}}, indent=2))

    done = daemon.cli("wrap", "--yes", file, cwd=project, check=False)
    if done.returncode != 0:
        raise NotWrappedError(done.stdout + done.stderr)

    wrapped = json.loads(file.read_text())["mcpServers"][server.name]
    # A server must never run outside a sandbox.
    assert Path(wrapped["command"]).name == "boxd", wrapped
    return Entry(wrapped["command"], wrapped["args"], wrapped["env"])


def without_outside_hosts(entry: Entry, stand_ins: StandIns) -> Entry:
    """Return the entry with no hosts but the stand-ins, and of those only the ones that `wrap` has proposed."""
    proposed = entry.values_of("--network")
    local_hosts = [f"localhost:{stand_ins.web_port}", f"localhost:{stand_ins.database_port}"]
    hosts = [host for host in proposed if host in local_hosts]
    if "*" in proposed:
        hosts.append(f"{WEB_HOST}:{stand_ins.web_port}=127.0.0.1")

    options = entry.options
    while "--network" in options:
        place = options.index("--network")
        del options[place : place + 2]
    assert not any(word.startswith("--network") for word in options), options
    for host in hosts or ["deny"]:
        options += ["--network", host]

    own_command = entry.args[len(entry.options) :]
    return Entry(entry.command, [*options, *own_command], entry.env)
