"""Keeps what servers can write off the daemon's PATH.

The daemon runs some programs outside any sandbox, such as `node` and `npm`, to ask them about themselves. It inherits
its PATH from a shell or an editor, where that often leads into a project's `.venv/bin` or `node_modules/.bin`.
"""

import logging
import os
from collections.abc import Sequence

from boxd.policy.paths import follow_all_links, is_within, normalize, resolve_if_trusted

logger = logging.getLogger("boxd")

_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/run")


def drop_mount_roots_from_path(mount_roots: Sequence[str]) -> None:
    """Take each directory off this process's PATH in which a server could have put a program."""
    roots = follow_all_links(mount_roots)
    kept = []
    for directory in os.get_exec_path():
        if _is_trusted(directory, roots):
            kept.append(directory)
        elif os.path.isabs(directory):
            logger.info("No program is run from %s, which is on the PATH, since a server could write there", directory)
    # An empty PATH would stand for the working directory.
    os.environ["PATH"] = os.pathsep.join(kept) or os.defpath


def _is_trusted(directory: str, roots: Sequence[str]) -> bool:
    if not os.path.isabs(directory):
        return False

    home = normalize(os.path.expanduser("~"))
    written = normalize(directory)
    is_hidden_in_home = written.startswith(f"{home}/.")
    if is_hidden_in_home or any(is_within(written, system) for system in _SYSTEM_DIRECTORIES):
        # People allow all of their home for the projects in it. They do not mean the likes of ~/.volta/bin by that.
        real_home = os.path.realpath(home)
        roots = [root for root in roots if not is_within(real_home, root)]
    return resolve_if_trusted(directory, roots) is not None
