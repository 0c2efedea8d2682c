"""The commands about the daemon itself: `serve`, `allow`, `reload`, `gc` and `shutdown`."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxd.cli import output
from boxd.cli.connection import ask, ask_if_running, find_daemon
from boxd.cli.policy_file import add_root, reload_policy
from boxd.client import BoxError, query
from boxd.errors import BoxdError, InvalidRequestError
from boxd.model.home import Home

_SHUTDOWN_WAIT_SEC = 60
_SHUTDOWN_POLL_SEC = 0.05


def serve(
    config: Annotated[Path | None, Option(metavar="FILE", help="The policy, instead of boxd.toml.")] = None,
    system: Annotated[bool, Option("--system", help="Use the files of the system's service.")] = False,
    personal: Annotated[bool, Option("--personal", hidden=True)] = False,
) -> None:
    """Run the daemon in the foreground. Other commands start one in the background when they need it."""
    # A client starts a personal daemon. The fork makes the daemon no child of that client, and lets it outlive it.
    if personal and os.fork():
        os._exit(0)

    from boxd import daemon

    if not personal:
        daemon.serve(Home.system(config) if system else Home.find(config))
        return
    try:
        daemon.serve(Home.find(config), lambda: _report_to_starter(None))
    except BoxdError as error:
        _report_to_starter(error)
        raise


def allow(directory: Annotated[Path, Argument(metavar="DIR", help="It covers all that is under it.")]) -> None:
    """Let servers be given a directory, by adding it to allowed_mount_roots in boxd.toml."""
    root = os.path.realpath(directory.expanduser())
    if not os.path.isdir(root):
        raise InvalidRequestError(f"{root} is not a directory.", "Create it first, or correct the path.")
    add_root(root)


def reload() -> None:
    """Have the daemon read boxd.toml again. It stops the servers that are no longer allowed."""
    if reload_policy():
        output.note("The daemon has read its policy again.")
    else:
        output.note("No daemon is running.")


def gc(
    unsaved_days: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Also delete the data of unsaved servers that have not run for N days."),
    ] = None,
) -> None:
    """Remove idle sessions, staged copies, unused environments, images and bundles, and removed servers' HOMEs."""
    removed = ask("POST", f"/v1/daemon/gc{query(unsaved_days=unsaved_days)}")
    for owner in removed["homes_of"]:
        output.note(f"Deleted the HOME of {owner}.")

    counts = ", ".join(f"{kind}: {removed[kind]}" for kind in ("sessions", "environments", "homes"))
    for kind in ("images", "bundles"):
        if removed.get(kind):
            counts += f", {kind}: {removed[kind]}"
    output.note(f"Removed {counts}; and the staged copies of projects.")
    if removed["unsaved_homes_kept"]:
        output.note(
            f"HOMEs kept for servers that are not saved: {removed['unsaved_homes_kept']}. "
            "`boxd gc --unsaved-days N` deletes those that have not run for N days."
        )


def shutdown() -> None:
    """Stop the daemon and all that it runs."""
    if ask_if_running("POST", "/v1/daemon/shutdown") is None:
        output.note("No daemon is running.")
        return

    socket = find_daemon().socket
    if socket is None:
        output.note("The daemon is stopping.")
        return

    # The daemon removes its socket when it has stopped, and gives no other sign.
    deadline = time.monotonic() + _SHUTDOWN_WAIT_SEC
    while socket.exists():
        if time.monotonic() > deadline:
            raise BoxError("daemon_unavailable", "run", "The daemon has not stopped yet.", "Look at its output.")
        time.sleep(_SHUTDOWN_POLL_SEC)
    output.note("The daemon has stopped.")


def _report_to_starter(error: BoxdError | None) -> None:
    """Tell the client that started this personal daemon whether it runs.

    That client reads stdout to its end, so stdout is then closed, by pointing it at stderr.
    """
    report = {"error": error.as_json() if error else None}
    with contextlib.suppress(OSError):  # The client may have given up.
        os.write(sys.stdout.fileno(), json.dumps(report).encode())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
