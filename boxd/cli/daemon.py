"""Commands about the daemon itself."""

import asyncio
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from boxd.cli import output
from boxd.cli.connection import ask
from boxd.client import BoxError
from boxd.client._address import Address
from boxd.client._http import follow
from boxd.errors import ForbiddenError, InvalidConfigError, InvalidRequestError
from boxd.policy.paths import PathPolicy
from boxd.spec.config import parse_config, read_config_text
from boxd.spec.home import Home

image = typer.Typer(help="Manage boxd's default image.", no_args_is_help=True)

_SHUTDOWN_WAIT_SEC = 60


def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The policy, instead of boxd.toml.")] = None,
) -> None:
    """Run the daemon in the foreground."""
    from boxd import daemon

    daemon.serve(Home.find(config))


def allow(directory: Annotated[Path, typer.Argument(metavar="DIR", help="It covers all that is under it.")]) -> None:
    """Let servers be given a directory, by adding it to allowed_mount_roots in boxd.toml."""
    root = os.path.realpath(directory.expanduser())
    if not os.path.isdir(root):
        raise InvalidRequestError(f"{root} is not a directory.", "Create it first, or correct the path.")
    if Address.find(None, None).socket is None:
        raise ForbiddenError("No call can change a daemon's policy.", "Run `boxd allow` on the daemon's own machine.")
    try:
        file, running = Path(ask("GET", "/v1/daemon")["config"]), True
    except BoxError as error:
        if error.code != "daemon_unavailable" or os.environ.get("BOXD_URL"):
            raise
        file, running = Home.find().config, False
    added = _add_root(file, root)
    if reason := PathPolicy([], []).protection(root):
        output.note(f"warning: {root} itself is never given to a server: {reason}.")
    if running:
        ask("POST", "/v1/daemon/reload")
    output.note(
        f"{'Added' if added else 'Already there:'} {root} {'to' if added else 'in'} allowed_mount_roots in {file}"
    )


def _add_root(file: Path, root: str) -> bool:
    """Keeps the file's comments, layout, mode and owner, and writes through a link."""
    import tomlkit

    text = read_config_text(file, required=False)
    if root in parse_config(text, file).allowed_mount_roots:
        return False
    document = tomlkit.parse(text)
    document.setdefault("allowed_mount_roots", [])
    document["allowed_mount_roots"].append(root)
    changed, real = tomlkit.dumps(document), file.resolve()
    parse_config(changed, file)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=real.parent) as scratch:
            draft = Path(scratch, real.name)
            with draft.open("xb") as writer:
                writer.write(changed.encode())
                writer.flush()
                os.fsync(writer.fileno())
            model = real if real.exists() else real.parent
            if os.geteuid() == 0:
                os.chown(draft, model.stat().st_uid, model.stat().st_gid)
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise InvalidConfigError(f"Cannot write {file}: {error.strerror}.", "Run this as the file's owner.") from None
    return True


@image.command()
def build(
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="A Debian-like image to build on.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Install the newest system packages.")] = False,
) -> None:
    """Build the default image now. Otherwise it is built on first use."""
    body = {"base": base, "no_cache": no_cache}
    asyncio.run(follow(Address.find(None, None), "/v1/image/build", output.Progress(), body))


def gc() -> None:
    """Remove idle sessions, staged copies, unused environments and the HOMEs of removed servers."""
    removed = ask("POST", "/v1/daemon/gc")
    output.note("Removed " + ", ".join(f"{kind}: {count}" for kind, count in removed.items()) + ".")


def shutdown() -> None:
    """Stop the daemon and all that it runs."""
    ask("POST", "/v1/daemon/shutdown")
    socket, deadline = Address.find(None, None).socket, time.monotonic() + _SHUTDOWN_WAIT_SEC
    while socket and socket.exists():
        if time.monotonic() > deadline:
            raise BoxError("daemon_unavailable", "run", "The daemon has not stopped yet.", "Look at its output.")
        time.sleep(0.05)
    output.note("The daemon has stopped." if socket else "The daemon is stopping.")
