"""Drives systemd, and keeps the system service's file access in step with its mount roots."""

import os
import subprocess
from pathlib import Path

from boxd.cli import output, units
from boxd.cli.files import replace_text
from boxd.errors import InvalidRequestError
from boxd.policy.paths import PathPolicy
from boxd.spec.home import Home

SYSTEM_UNIT = Path("/etc/systemd/system/boxd.service")
_ROOTS = Path(f"{SYSTEM_UNIT}.d/20-mount-roots.conf")


def run(*argv: str, hint: str = "Correct that, and run this again.", check: bool = True) -> str | None:
    """The command's output. Unless `check`, a failure gives None."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise InvalidRequestError(f"This machine has no `{argv[0]}`.", "Without systemd, run `boxd serve`.") from None
    if done.returncode and check:
        raise InvalidRequestError(f"`{' '.join(argv)}` failed: {done.stderr.strip()}", hint)
    return None if done.returncode else done.stdout


def write_roots() -> list[str] | None:
    """Gives the roots that the unit did not have, or None if its drop-in was right already."""
    roots = PathPolicy(Home.system().load_config().allowed_mount_roots, []).roots
    old, new = _ROOTS.read_text("utf-8") if _ROOTS.exists() else "", units.roots_drop_in(roots)
    if old == new:
        return None
    replace_text(_ROOTS, new)
    had = old.splitlines()
    return [root for root in roots if os.path.exists(root) and units.bind_line(root) not in had]


def follow_roots() -> None:
    """Give the running service its new roots. One that was taken away stays mounted, and refused, until a restart."""
    if not SYSTEM_UNIT.exists() or (added := write_roots()) is None:
        return
    run("systemctl", "daemon-reload")
    if all(
        root != "/" and run("systemctl", "bind", "--mkdir", "boxd", root, check=False) is not None for root in added
    ):
        return
    output.note("The service is restarted, since it cannot be given that root while it runs.")
    # Under ExecReload, the restart waits for this very command to end.
    run("systemctl", "try-restart", *["--no-block"] * ("MAINPID" in os.environ), "boxd")
