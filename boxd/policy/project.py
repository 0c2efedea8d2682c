"""Finds a server's project directory, its working directory and its script."""

import contextlib
import json
import os
import posixpath
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath

from boxd.commandline.command import Command, Ecosystem
from boxd.diagnostics import AddMount, BoxKey, SetOption
from boxd.errors import InvalidSpecError
from boxd.model.config import MEGABYTE
from boxd.model.server import BoxOptions
from boxd.policy.paths import HostPath, PathPolicy, normal, resolve, within
from boxd.policy.plan import Mount, Project

_PYTHON_MARKS = ("pyproject.toml", "requirements.txt", "setup.py", "setup.cfg")
MANIFESTS: dict[Ecosystem | None, tuple[str, ...]] = {
    "python": _PYTHON_MARKS,
    "node": ("package.json",),
    None: (*_PYTHON_MARKS, "package.json"),
}
_IMAGE_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib")
_BUILD_DIRECTORIES = ("dist", "build", "out", "lib")


def find_project(
    command: Command | None, cwd: str | None, box: BoxOptions, mounts: Sequence[Mount], paths: PathPolicy
) -> tuple[Project | None, str | None]:
    """The project, if there is one, and the working directory."""
    command = command or Command(())
    live = box.host_path_mode == "rw"
    for directory in (cwd, command.directory):
        if directory and not directory.startswith("/") and not box.host_path and not (cwd or "").startswith("/"):
            raise _no_base(directory)
    base = _join(box.host_path, cwd, command.directory)
    named = command.local_tool or command.project
    script, named_project = (_join(base, path) if path else None for path in (command.script, named))

    def on_host(path: str) -> bool:
        """Tells a host path from one in a mount or in the image."""
        if any(within(path, mount.target) and mount.target != mount.source.written for mount in mounts):
            return False
        if any(within(path, directory) for directory in _IMAGE_DIRECTORIES):
            return paths.under_a_root(resolve(path))
        return not box.image or os.path.lexists(path)

    if box.host_path:
        source = paths.check(box.host_path, "box.host_path", writable=live)
    else:
        for written, found in (command.script, script), (named, named_project):
            if written and not found and not box.image:
                raise _no_base(written)
        if base and any(within(base, mount.target) for mount in mounts) and not (script or named_project):
            return None, base
        starts = [path for path in (named_project, base, script) if path and on_host(path)]
        if script in starts and not within(script, starts[0]) and not named_project:
            starts = [script]
        if not starts:
            if live:
                raise InvalidSpecError(
                    "box.host_path_mode: there is no project to make writable.", fixes=[SetOption(BoxKey.HOST_PATH)]
                )
            return None, base
        source = _infer(starts[0], command.ecosystem, mounts, paths, live=live)
    if not source.is_directory:
        raise InvalidSpecError(f"box.host_path: {source.written} is a file.", "Name the directory that holds it.")

    def seen(path: str) -> bool:
        return not on_host(path) or any(within(path, mount.target) for mount in mounts)

    for what, path in ("cwd", base), ("args", script), ("args", named_project):
        if path and relative_to(source, path) is None and not seen(path):
            raise InvalidSpecError(
                f"{what}: {path} is outside the project {source.written}, so the server would not see it.",
                fixes=[
                    SetOption(BoxKey.HOST_PATH, purpose="To make the project a directory that holds both"),
                    AddMount(path, purpose="To give it that path alone instead"),
                ],
            )
    inside = [relative_to(source, path) if path else None for path in (named_project, script, base)]
    anchor = inside[0] or (inside[1] and posixpath.dirname(inside[1])) or inside[2] or "."
    return Project(source, live, anchor, inside[1]), base or source.written


def relative_to(project: HostPath, path: str) -> str | None:
    """`path` relative to the project, under either of the project's spellings."""
    for candidate in (path, resolve(path)):
        for root in (project.written, project.resolved):
            if within(candidate, root):
                return posixpath.relpath(candidate, root)
    return None


def _join(*parts: str | None) -> str | None:
    joined = posixpath.join("", *filter(None, parts))
    return normal(joined) if joined.startswith("/") else None


def _no_base(path: str) -> InvalidSpecError:
    return InvalidSpecError(
        f"box.host_path: {path!r} is a relative path, and nothing says where it starts.",
        "Write the path in full.",
        fixes=[SetOption(BoxKey.HOST_PATH, purpose="To name the project's directory instead")],
    )


def _infer(
    start: str, ecosystem: Ecosystem | None, mounts: Sequence[Mount], paths: PathPolicy, *, live: bool
) -> HostPath:
    first = start if os.path.isdir(start) else posixpath.dirname(start)
    root = _project_root(PurePosixPath(first), ecosystem, paths)
    source = paths.check(root, "box.host_path (inferred from the command)", writable=live)
    writable = live or any(within(resolve(first), each.source.resolved) for each in mounts if each.writable)
    if writable and root != first:
        # By deleting its manifest, the server could otherwise be given the next project up.
        raise InvalidSpecError(
            f"box.host_path: the server can write its project, so boxd does not look for it above {first}.",
            f"The project seems to be {root}.",
            fixes=[SetOption(BoxKey.HOST_PATH, root, purpose="If so")],
        )
    return source


def _project_root(first: PurePosixPath, ecosystem: Ecosystem | None, paths: PathPolicy) -> str:
    """The nearest directory at or above `first` that has a manifest, or the workspace that lists it; else `first`."""
    confined = paths.under_a_root(resolve(first))
    nearest = None
    for directory in (first, *first.parents):
        resolved = resolve(directory)
        # Outside the roots the search goes on, so that the refusal names the directory to allow.
        if paths.protection(resolved) or (confined and not paths.under_a_root(resolved)):
            break
        is_build_output = directory.name in _BUILD_DIRECTORIES and os.path.exists(directory.parent / "package.json")
        if nearest:
            member = str(nearest.relative_to(directory))
            if any(fnmatch(member, posixpath.normpath(pattern)) for pattern in _members(directory, ecosystem)):
                return str(directory)
        elif not is_build_output and any(os.path.exists(directory / name) for name in MANIFESTS[ecosystem]):
            nearest = directory
        if os.path.exists(directory / ".git"):
            break
    return str(nearest or first)


def _members(directory: PurePosixPath, ecosystem: Ecosystem | None) -> list[str]:
    """The member patterns of a uv or npm workspace. A manifest that is broken or declares none has none."""
    patterns: list[str] = []
    for name in MANIFESTS[ecosystem]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if name == "pyproject.toml":
                patterns += tomllib.loads(_head(directory / name))["tool"]["uv"]["workspace"]["members"]
            elif name == "package.json":
                listed = json.loads(_head(directory / name))["workspaces"]
                patterns += listed["packages"] if isinstance(listed, dict) else listed
    return list(map(str, patterns))


def _head(path: PurePosixPath) -> str:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), encoding="utf-8-sig") as file:
        return file.read(MEGABYTE)
