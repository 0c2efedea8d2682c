"""Runs systemd's commands, and keeps the system service's access to files in step with its mount roots."""

import os
import subprocess
from pathlib import Path

from boxd.cli import output, units
from boxd.cli.files import replace_text
from boxd.errors import InvalidRequestError
from boxd.model.home import Home
from boxd.policy.paths import PathPolicy

SYSTEM_UNIT = Path("/etc/systemd/system/boxd.service")
_ROOTS_DROP_IN = Path(f"{SYSTEM_UNIT}.d/20-mount-roots.conf")


def run(*argv: str, hint: str = "Correct that, and run this again.", check: bool = True) -> str | None:
    """Run a command and return its output. If it fails, raise with `hint`, or with `check=False` return None."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise InvalidRequestError(f"This machine has no `{argv[0]}`.", "Without systemd, run `boxd serve`.") from None

    if done.returncode == 0:
        return done.stdout
    if check:
        raise InvalidRequestError(f"`{' '.join(argv)}` failed: {done.stderr.strip()}", hint)
    return None


def write_roots() -> list[str]:
    """Write the drop-in that gives the system's service its mount roots, and return those roots."""
    roots = PathPolicy(Home.system().load_config().allowed_mount_roots, []).roots
    text = units.roots_drop_in(roots)
    if _read_roots_drop_in() != text:
        replace_text(_ROOTS_DROP_IN, text)
    return roots


def follow_roots() -> None:
    """Give the running service its mount roots, and restart it if that is the only way.

    A root that was taken away stays mounted until a restart. The daemon refuses it all the same.
    """
    if not SYSTEM_UNIT.exists():
        return

    before = _read_roots_drop_in()
    roots = write_roots()
    if _read_roots_drop_in() != before:
        run("systemctl", "daemon-reload")

    pid = (run("systemctl", "show", "--value", "--property=MainPID", "boxd") or "").strip()
    needed = []
    for root in roots:
        if root != "/" and _service_lacks(pid, root):
            run("systemctl", "bind", "--mkdir", "boxd", root, check=False)
        needed += [root, *units.hidden_under(root)]

    if any(_service_lacks(pid, directory) for directory in needed):
        output.note("The service is restarted, since it cannot be given that root while it runs.")
        # systemd sets MAINPID under ExecReload. A restart then waits for this very command to end.
        options = ["--no-block"] if "MAINPID" in os.environ else []
        run("systemctl", "try-restart", *options, "boxd")


def _read_roots_drop_in() -> str | None:
    return _ROOTS_DROP_IN.read_text("utf-8") if _ROOTS_DROP_IN.exists() else None


def _service_lacks(pid: str, directory: str) -> bool:
    """Return whether the service cannot write a directory, or still sees one that has been replaced since."""
    if not os.path.exists(directory):
        return False
    as_service_sees_it = f"/proc/{pid}/root{directory}"
    if not os.path.exists(as_service_sees_it) or not os.path.samefile(as_service_sees_it, directory):
        return True
    return directory != "/" and _is_read_only(as_service_sees_it) and not _is_read_only(directory)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
