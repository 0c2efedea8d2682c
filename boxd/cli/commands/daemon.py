"""Commands about the daemon itself."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from boxd.cli import output, systemd
from boxd.cli.connection import ask, ask_if_running
from boxd.cli.files import edit_config
from boxd.client import BoxError
from boxd.client._address import Address, query
from boxd.client._http import follow
from boxd.errors import BoxdError, ForbiddenError, InvalidRequestError
from boxd.model.config import read_config
from boxd.model.home import Home
from boxd.policy.paths import PathPolicy

image = typer.Typer(help="Manage boxd's default image.", no_args_is_help=True)

_SHUTDOWN_WAIT_SEC = 60


def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The policy, instead of boxd.toml.")] = None,
    system: Annotated[bool, typer.Option("--system", help="Use the files of the system's service.")] = False,
    personal: Annotated[bool, typer.Option("--personal", hidden=True)] = False,
) -> None:
    """Run the daemon in the foreground. Other commands start one in the background when they need it."""
    if personal and os.fork():
        os._exit(0)
    from boxd import daemon

    if not personal:
        return daemon.serve(Home.system(config) if system else Home.find(config))
    try:
        return daemon.serve(Home.find(config), lambda: _tell_the_starter(None))
    except BoxdError as error:
        _tell_the_starter(error)
        raise


def _tell_the_starter(error: BoxdError | None) -> None:
    """The client that started a personal daemon reads its stdout to the end."""
    with contextlib.suppress(OSError):  # It may have given up.
        os.write(1, json.dumps({"error": error and error.as_json()}).encode())
    os.dup2(2, 1)


def allow(directory: Annotated[Path, typer.Argument(metavar="DIR", help="It covers all that is under it.")]) -> None:
    """Let servers be given a directory, by adding it to allowed_mount_roots in boxd.toml."""
    root = os.path.realpath(directory.expanduser())
    if not os.path.isdir(root):
        raise InvalidRequestError(f"{root} is not a directory.", "Create it first, or correct the path.")
    add_root(root)


def config_file() -> Path:
    """The policy of the daemon that runs here, or else of the one that would be started."""
    if (socket := Address.find(None, None).socket) is None:
        raise ForbiddenError("No call can change a daemon's policy.", "Run this on the daemon's own machine.")
    if socket == Home.system().socket:  # Root is to write this file, so the service is not asked which it is.
        return Home.system().config
    return Path(about["config"]) if (about := ask_if_running("GET", "/v1/daemon")) else Home.find().config


def add_root(root: str) -> None:
    file = config_file()
    if added := root not in read_config(file, required=False).allowed_mount_roots:
        edit_config(file, lambda document: document.setdefault("allowed_mount_roots", []).append(root))
    if reason := PathPolicy([], []).protection(root):
        output.note(f"warning: {root} itself is never given to a server: {reason}.")
    _reload()
    output.note(
        f"{'Added' if added else 'Already there:'} {root} {'to' if added else 'in'} allowed_mount_roots in {file}"
    )


def reload() -> None:
    """Have the daemon read boxd.toml again. It stops the servers that are no longer allowed."""
    output.note("The daemon has read its policy again." if _reload() else "No daemon is running.")


def _reload() -> bool:
    if (reply := ask_if_running("POST", "/v1/daemon/reload")) is None:
        return False
    for key in reply.get("needs_restart", ()):
        output.warning(f"{key} changes only when the daemon is restarted.")
    if Address.find(None, None).socket == Home.system().socket and os.geteuid() == 0:
        systemd.follow_roots()
    return True


@image.command()
def build(
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="A Debian-like image to build on.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Install the newest system packages.")] = False,
) -> None:
    """Build the default image now. Otherwise it is built on first use."""
    body = {"base": base, "no_cache": no_cache}
    asyncio.run(follow(Address.find(None, None), "/v1/image/build", output.Progress(), body))


def gc(
    unsaved_days: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Also delete the data of unsaved servers that have not run for N days."),
    ] = None,
) -> None:
    """Remove idle sessions, staged copies, unused environments and the HOMEs of removed servers."""
    removed = ask("POST", f"/v1/daemon/gc{query(unsaved_days=unsaved_days)}")
    for owner in removed["homes_of"]:
        output.note(f"Deleted the HOME of {owner}.")
    counts = ", ".join(f"{kind}: {removed[kind]}" for kind in ("sessions", "environments", "homes"))
    output.note(f"Removed {counts}; and the staged copies of projects.")
    if removed["unsaved_homes_kept"]:
        output.note(
            f"HOMEs kept for servers that are not saved: {removed['unsaved_homes_kept']}. "
            "`boxd gc --unsaved-days N` deletes those that have not run for N days."
        )


def shutdown() -> None:
    """Stop the daemon and all that it runs."""
    if ask_if_running("POST", "/v1/daemon/shutdown") is None:
        return output.note("No daemon is running.")
    socket, deadline = Address.find(None, None).socket, time.monotonic() + _SHUTDOWN_WAIT_SEC
    while socket and socket.exists():
        if time.monotonic() > deadline:
            raise BoxError("daemon_unavailable", "run", "The daemon has not stopped yet.", "Look at its output.")
        time.sleep(0.05)
    return output.note("The daemon has stopped." if socket else "The daemon is stopping.")
