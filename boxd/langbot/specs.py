"""LangBot's sessions, commands and processes, as boxd's specs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from boxd.commandline.command import parse_command
from boxd.errors import InvalidSpecError
from boxd.langbot.services import LangBotServices
from boxd.langbot.wire import USUAL_IMAGE, ProcessSpec, SessionSpec
from boxd.model.hosts import INDEXES
from boxd.model.raw import escape
from boxd.policy.paths import within

# The directory is made in the sandbox, where a link that a server has planted leads nowhere else.
_ENTER = 'mkdir -p -- "$1" && cd -- "$1" || exit 125; shift; '
_EXEC = _ENTER + 'exec "$@"'
# A script comes on stdin: it may be longer than an argument can be, and may hold a secret.
_EVAL = 'eval "$(cat)" </dev/null'
# LangBot's copy of a read-only project is read-only too, and it counts on a root that ignores modes.
_UNLOCK = "chmod -R u+w . 2>/dev/null; "
_STEERS_AN_INSTALLER = re.compile(r"(?i)(uv|pip|npm_config)_|(https?|all)_proxy$")


def command_spec(services: LangBotServices, session: SessionSpec) -> dict[str, Any]:
    workdir = _place(session, session.workdir or session.mount_path)
    script = _ENTER + _UNLOCK * bool(installed_server(session)) + _EVAL
    return _spec(["sh", "-lc", script, "sh", workdir], session.env, _box(services, session))


def server_spec(services: LangBotServices, session: SessionSpec, process: ProcessSpec) -> dict[str, Any]:
    box, argv = (
        _box(services, session) | {"memory_mb": process.memory_mb or session.memory_mb},
        [process.command, *process.args],
    )
    if session.workspace and process.cwd == session.mount_path and _boxd_can_install(argv, process.env, process.cwd):
        return _spec(argv, process.env, box) | {"cwd": process.cwd}
    return _spec(["sh", "-c", _EXEC, "sh", _place(session, process.cwd), *argv], process.env, box)


def installed_server(session: SessionSpec) -> str | None:
    """The id of the process that a command installs for. LangBot runs that where it has put the server's files."""
    found = re.fullmatch(re.escape(session.mount_path) + r"/\.mcp/([^/]+)/workspace", session.workdir or "")
    return found[1] if found and session.session_id.startswith("mcp-shared") else None


def _spec(argv: Sequence[str], env: Mapping[str, str], box: dict[str, Any]) -> dict[str, Any]:
    """All is escaped, or LangBot's users could name boxd's secrets."""
    escaped = {name: escape(value) for name, value in env.items()}
    return {"command": argv[0], "args": list(map(escape, argv[1:])), "env": escaped, "box": box}


def _box(services: LangBotServices, session: SessionSpec) -> dict[str, Any]:
    config = services.config()
    mounts = [(session.workspace, session.mount_path, session.host_path_mode)] if session.workspace else []
    mounts += session.other_mounts
    # LangBot cannot name hosts, so its "on" means those of the profile, if that has a list.
    usual = config.profiles[config.langbot.profile].defaults
    has_hosts = usual.network not in ("on", "off")
    return {
        "profile": config.langbot.profile,
        "session": "private",
        "image": None if session.image == USUAL_IMAGE else session.image,
        "network": None if has_hosts and session.network == "on" else session.network,
        "install_network": usual.network if has_hosts and usual.install_network in ("on", INDEXES) else None,
        "mounts": [{"source": path, "target": at, "mode": mode} for path, at, mode in mounts if mode != "none"],
        "cpus": session.cpus,
        "memory_mb": session.memory_mb,
        "pids_limit": session.pids_limit,
        # It asks for a writable root for every server. Without an image, the root is the host's own programs.
        "read_only_rootfs": session.read_only_rootfs or not services.backend.abilities.images,
        "persist": False,
    }


def _place(session: SessionSpec, directory: str) -> str:
    """Where nothing is mounted, HOME stands for the workspace."""
    is_unmounted = not session.workspace and within(directory, session.mount_path)
    return "." + directory.removeprefix(session.mount_path) if is_unmounted else directory


def _boxd_can_install(argv: Sequence[str], env: Mapping[str, str], workspace: str) -> bool:
    """Then the package is cached, and its install sees no `env` and no workspace. Otherwise it installs itself."""
    if argv[0] not in ("uvx", "npx") or any(map(_STEERS_AN_INSTALLER.match, env)):
        return False
    try:
        command = parse_command(argv)
    except InvalidSpecError:
        return False
    sources = (command.tool or "", *command.packages, *command.installer_options)
    is_local = any(source.startswith((".", "/")) or workspace in source for source in sources)
    return not (is_local or command.python or command.directory or command.project)
