"""Drives systemd, and keeps the system service's file access in step with its mount roots."""

import os
import subprocess
from pathlib import Path

from boxd.cli import output, units
from boxd.cli.files import replace_text
from boxd.errors import InvalidRequestError
from boxd.model.home import Home
from boxd.policy.paths import PathPolicy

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


def write_roots() -> list[str]:
    roots = PathPolicy(Home.system().load_config().allowed_mount_roots, []).roots
    if not _ROOTS.exists() or _ROOTS.read_text("utf-8") != units.roots_drop_in(roots):
        replace_text(_ROOTS, units.roots_drop_in(roots))
    return roots


def follow_roots() -> None:
    """Give the running service its roots. One that was taken away stays mounted, and refused, until a restart."""
    if not SYSTEM_UNIT.exists():
        return
    before, roots = _ROOTS.exists() and _ROOTS.read_bytes(), write_roots()
    if _ROOTS.read_bytes() != before:
        run("systemctl", "daemon-reload")
    pid = (run("systemctl", "show", "--value", "--property=MainPID", "boxd") or "").strip()
    for root in roots:
        if root != "/" and _lacks(pid, root):
            run("systemctl", "bind", "--mkdir", "boxd", root, check=False)
    if any(_lacks(pid, place) for root in roots for place in (root, *units.hidden_under(root))):
        output.note("The service is restarted, since it cannot be given that root while it runs.")
        # Under ExecReload, the restart waits for this very command to end.
        run("systemctl", "try-restart", *["--no-block"] * ("MAINPID" in os.environ), "boxd")


def _lacks(pid: str, directory: str) -> bool:
    """Whether the service cannot write there, or still has a directory that has been replaced since."""
    inside = f"/proc/{pid}/root{directory}"
    if not os.path.exists(directory):
        return False
    if not os.path.exists(inside) or not os.path.samefile(inside, directory):
        return True
    return directory != "/" and bool(os.statvfs(inside).f_flag & ~os.statvfs(directory).f_flag & os.ST_RDONLY)
