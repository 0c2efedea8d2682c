"""Changes the daemon's boxd.toml, and has the daemon read it again.

No route can change the policy, so these functions edit the file itself, with the rights of the user who runs them.
"""

import os
from pathlib import Path

from boxd.cli import output, systemd
from boxd.cli.connection import ask_if_running, find_daemon, is_system_service
from boxd.cli.files import edit_config
from boxd.errors import ForbiddenError
from boxd.model.config import read_config
from boxd.model.home import Home
from boxd.policy.paths import PathPolicy


def add_root(root: str) -> None:
    """Add a directory to allowed_mount_roots, and put that into force."""
    file = _find_config_file()
    is_new = root not in read_config(file, required=False).allowed_mount_roots
    if is_new:
        edit_config(file, lambda document: document.setdefault("allowed_mount_roots", []).append(root))

    protection = PathPolicy([], []).protection(root)
    if protection:
        output.warning(f"{root} itself is never given to a server: {protection}.")

    reload_policy()
    if is_new:
        output.note(f"Added {root} to allowed_mount_roots in {file}")
    else:
        output.note(f"Already there: {root} in allowed_mount_roots in {file}")


def reload_policy() -> bool:
    """Have the daemon read boxd.toml again. Return False if no daemon runs."""
    reply = ask_if_running("POST", "/v1/daemon/reload")
    if reply is None:
        return False

    for key in reply.get("needs_restart", ()):
        output.warning(f"{key} changes only when the daemon is restarted.")
    if is_system_service() and os.geteuid() == 0:
        systemd.follow_roots()
    return True


def _find_config_file() -> Path:
    """Return the boxd.toml of the daemon that runs here, or else of the one that would be started."""
    if find_daemon().socket is None:
        raise ForbiddenError("No call can change a daemon's policy.", "Run this on the daemon's own machine.")
    # Root is about to write this file, so the service must have no say in which file it is.
    if is_system_service():
        return Home.system().config

    about = ask_if_running("GET", "/v1/daemon")
    return Path(about["config"]) if about else Home.find().config
