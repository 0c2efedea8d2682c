"""Makes a stored bundle the project of a server.

The command line and the variables of such a server come from a stranger's manifest. So nothing in them may make boxd
read a file of the host, or grant anything.
"""

import os
import posixpath
from pathlib import Path

from boxd.diagnostics import BoxKey, UnsetOption
from boxd.errors import InvalidSpecError, NotFoundError
from boxd.model.bundle import BUNDLE_PATH, FILES
from boxd.policy.invocation import Invocation
from boxd.policy.paths import HostPath, check_size, is_within, normalize
from boxd.policy.plan import Project
from boxd.policy.project import ProjectLocation


def check_invocation(invocation: Invocation) -> None:
    """Raise if a server that has a bundle asks for what a bundle may not have. No I/O."""
    command = invocation.command
    if command is None:
        raise _refusal("command", "start a container")
    if command.env_files or command.file_options or invocation.project_settings:
        raise _refusal("args", "name a file of variables or of an installer's settings")
    python_path = command.python if "/" in (command.python or "") else None
    for path in (command.directory, command.project, command.local_tool, python_path, *command.editables):
        if path and _inside(_absolute(path, BUNDLE_PATH, "args")) is None:
            raise _refusal("args", "name a project or a Python outside the bundle")

    if invocation.asked.host_path:
        raise InvalidSpecError(
            "box.host_path: the server's project is its bundle.", fixes=[UnsetOption(BoxKey.HOST_PATH)]
        )
    if invocation.asked.host_path_mode == "rw":
        raise InvalidSpecError(
            "box.host_path_mode: a bundle is always read-only.",
            "The server can write in its HOME and in writable mounts.",
            fixes=[UnsetOption(BoxKey.HOST_PATH_MODE)],
        )


def find_bundle(digest: str, invocation: Invocation, cwd: str | None, bundles: Path | None) -> ProjectLocation:
    """Return a bundle as a project, and the directory that its server works in. This blocks."""
    command = invocation.command
    assert command  # `check_invocation` has passed.
    workdir = _absolute(command.directory or ".", _absolute(cwd or ".", BUNDLE_PATH, "cwd"), "args")

    def inside(path: str | None) -> str | None:
        return _inside(_absolute(path, workdir, "args")) if path else None

    script = inside(command.script)
    script_directory = posixpath.dirname(script) if script else None
    named_project = inside(command.local_tool or command.project)
    # These launchers install before they run. With any other program, a bundle brings its own dependencies.
    installs = command.uv_run is not None or command.tool or (command.manager and command.ecosystem == "python")
    project = Project(
        source=_stored_files(digest, bundles),
        live=False,
        manifest_directory=named_project or script_directory or inside(".") or ".",
        script=script,
        bundle=digest,
        has_its_dependencies=not installs,
    )
    return ProjectLocation(project, workdir)


def missing_bundle_error(digest: str) -> NotFoundError:
    """Return the error for a digest under which the daemon has nothing."""
    return NotFoundError(
        f"box.bundle: this daemon does not have the bundle {digest}.",
        "Give it the .mcpb file with `boxd bundle FILE`, or install the server again.",
    )


def _stored_files(digest: str, bundles: Path | None) -> HostPath:
    if bundles is None:
        raise missing_bundle_error(digest)
    resolved = os.path.realpath(bundles / digest / FILES)
    try:
        status = os.stat(resolved)
    except FileNotFoundError:
        raise missing_bundle_error(digest) from None
    return HostPath(BUNDLE_PATH, resolved, status.st_dev, status.st_ino, status.st_uid, status.st_gid, True)


def _absolute(path: str, start: str, field: str) -> str:
    check_size(path, field)
    return normalize(posixpath.join(start, path))


def _inside(path: str) -> str | None:
    """Return a path relative to the bundle, or None if it lies outside."""
    return posixpath.relpath(path, BUNDLE_PATH) if is_within(path, BUNDLE_PATH) else None


def _refusal(field: str, action: str) -> InvalidSpecError:
    return InvalidSpecError(
        f"{field}: the command of a bundle may not {action}.",
        "If you trust that command, save it without the bundle, with `boxd add`.",
    )
