"""Translates LangBot's commands and managed processes into boxd's specs."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from boxd.backends import Backend
from boxd.commandline.parsing import parse_command
from boxd.errors import InvalidSpecError
from boxd.langbot.wire import LANGBOT_DEFAULT_IMAGE, ProcessSpec, SessionSpec
from boxd.model.config import Config
from boxd.model.hosts import INDEXES
from boxd.model.raw import escape
from boxd.policy.paths import is_within

# A spec as a user would write it, before it is parsed.
RawSpec = dict[str, Any]

# The next four are pieces of a shell script, whose first argument is the working directory.

# A server may have planted a link on the way to the directory. Inside the sandbox, such a link leads nowhere else, so
# that is where the directory is made.
_ENTER_DIRECTORY = 'mkdir -p -- "$1" && cd -- "$1" || exit 125; shift; '
# LangBot's copy of a read-only project is read-only too, because LangBot counts on a root user that ignores modes.
_MAKE_WRITABLE = "chmod -R u+w . 2>/dev/null; "
_RUN_ARGUMENTS = 'exec "$@"'
# A command's script may be longer than an argument can be, and may hold a secret. So it comes on stdin.
_RUN_STDIN = 'eval "$(cat)" </dev/null'

_INSTALLER_VARIABLE = re.compile(r"(?i)(uv|pip|npm_config)_|(https?|all)_proxy$")


class SpecTranslator:
    """Makes the spec for each command and server that LangBot runs, under the profile in force for LangBot."""

    def __init__(self, config: Callable[[], Config], backend: Backend) -> None:
        self._config = config
        self._backend = backend

    def command_spec(self, session: SessionSpec) -> RawSpec:
        """Return the spec of a shell that runs the script that it is given on stdin."""
        script = _ENTER_DIRECTORY
        if process_being_installed(session):
            script += _MAKE_WRITABLE
        script += _RUN_STDIN

        directory = _working_directory(session, session.workdir or session.mount_path)
        return _make_spec(["sh", "-lc", script, "sh", directory], session.env, self._box(session))

    def server_spec(self, session: SessionSpec, process: ProcessSpec) -> RawSpec:
        """Return the spec of a managed process."""
        argv = [process.command, *process.args]
        box = self._box(session)
        if process.memory_mb:
            box["memory_mb"] = process.memory_mb

        runs_in_workspace_root = session.workspace and process.cwd == session.mount_path
        if runs_in_workspace_root and _can_boxd_install(argv, process.env, process.cwd):
            return _make_spec(argv, process.env, box) | {"cwd": process.cwd}

        script = _ENTER_DIRECTORY + _RUN_ARGUMENTS
        directory = _working_directory(session, process.cwd)
        return _make_spec(["sh", "-c", script, "sh", directory, *argv], process.env, box)

    def _box(self, session: SessionSpec) -> dict[str, Any]:
        """Return the `box` table of a spec. A key whose value is None gets the profile's default."""
        config = self._config()
        defaults = config.profiles[config.langbot.profile].defaults

        # LangBot cannot name hosts. So if the profile has a list of them, LangBot's "on" means that list.
        has_host_list = defaults.network not in ("on", "off")
        uses_host_list = has_host_list and session.network == "on"
        installs_use_host_list = has_host_list and defaults.install_network in ("on", INDEXES)

        # LangBot asks for a writable root for every server. Without an image, the root is the host's own programs.
        has_read_only_root = session.read_only_rootfs or not self._backend.capabilities.images

        return {
            "profile": config.langbot.profile,
            "session": "private",
            "image": None if session.image == LANGBOT_DEFAULT_IMAGE else session.image,
            "network": None if uses_host_list else session.network,
            "install_network": defaults.network if installs_use_host_list else None,
            "mounts": _mounts(session),
            "cpus": session.cpus,
            "memory_mb": session.memory_mb,
            "pids_limit": session.pids_limit,
            # LangBot checks its own quota only between commands. One above the profile's bound must still be reachable.
            "disk_mb": session.workspace_quota_mb if session.workspace_quota_mb > (defaults.disk_mb or 0) else None,
            "read_only_rootfs": has_read_only_root,
            "persist": False,
        }


def process_being_installed(session: SessionSpec) -> str | None:
    """If a command installs the project of a managed process, return the id of that process.

    LangBot does not say so. But it runs an install in its servers' session, in the directory that it has copied the
    project to.
    """
    if not session.session_id.startswith("mcp-shared"):
        return None
    project_directory = re.escape(session.mount_path) + r"/\.mcp/([^/]+)/workspace"
    found = re.fullmatch(project_directory, session.workdir or "")
    return found[1] if found else None


def _make_spec(argv: Sequence[str], env: Mapping[str, str], box: dict[str, Any]) -> RawSpec:
    # A spec can refer to boxd's secrets, and LangBot's users must not. So every argument and value is escaped.
    return {
        "command": argv[0],
        "args": [escape(argument) for argument in argv[1:]],
        "env": {name: escape(value) for name, value in env.items()},
        "box": box,
    }


def _mounts(session: SessionSpec) -> list[dict[str, str]]:
    mounts = []
    if session.workspace:
        mounts.append({"source": session.workspace, "target": session.mount_path, "mode": session.host_path_mode})
    for mount in session.ordinary_mounts:
        if mount.mode != "none":
            mounts.append({"source": mount.host_path, "target": mount.mount_path, "mode": mount.mode})
    return mounts


def _working_directory(session: SessionSpec, directory: str) -> str:
    """Return the directory to enter. If no workspace is mounted, HOME, where a process starts, takes its place."""
    if not session.workspace and is_within(directory, session.mount_path):
        return "." + directory.removeprefix(session.mount_path)
    return directory


def _can_boxd_install(argv: Sequence[str], env: Mapping[str, str], workspace: str) -> bool:
    """Tell whether boxd can install the package that a command names, with the result that the command would have.

    If so, the package is cached, and its install sees neither `env` nor the workspace. If not, the command runs as it
    is written, and installs the package itself.
    """
    if argv[0] not in ("uvx", "npx"):
        return False
    if any(_INSTALLER_VARIABLE.match(name) for name in env):
        return False

    try:
        command = parse_command(argv)
    except InvalidSpecError:
        return False
    if command.python or command.directory or command.project:
        return False

    sources = (command.tool or "", *command.packages, *command.installer_options)
    names_a_local_path = any(source.startswith((".", "/")) or workspace in source for source in sources)
    return not names_a_local_path
