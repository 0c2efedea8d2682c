"""Finds a server's project directory, its working directory and its script."""

import contextlib
import json
import os
import posixpath
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import NamedTuple

import yaml

from boxd.commandline.command import Command, Ecosystem
from boxd.diagnostics import AddMount, BoxKey, SetOption
from boxd.errors import InvalidSpecError
from boxd.model.config import MEGABYTE
from boxd.model.server import BoxOptions
from boxd.policy.paths import HostPath, PathPolicy, check_size, is_within, normalize, resolve
from boxd.policy.plan import Mount, Project

_PYTHON_MANIFESTS = ("pyproject.toml", "requirements.txt", "setup.py", "setup.cfg", "Pipfile", "pylock.toml")
# The files that mark a directory as a project. None stands for a command of no known ecosystem.
_MANIFESTS: dict[Ecosystem | None, tuple[str, ...]] = {
    "python": _PYTHON_MANIFESTS,
    "node": ("package.json",),
    None: (*_PYTHON_MANIFESTS, "package.json"),
}
# The names that a package's build script may have, best first.
BUILD_SCRIPTS = ("build", "compile")
_IMAGE_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib")
# A build may put a package.json of its own into one of these, and that does not make it a project.
_BUILD_DIRECTORIES = ("dist", "build", "out", "lib")


class ProjectLocation(NamedTuple):
    """A server's project and its working directory. It may have either without the other."""

    project: Project | None
    cwd: str | None


def find_project(
    command: Command | None, cwd: str | None, box: BoxOptions, mounts: Sequence[Mount], paths: PathPolicy
) -> ProjectLocation:
    """Return the project that `box.host_path` names, or else the one that the command runs in. This blocks."""
    return _ProjectSearch(command or Command(()), cwd, box, mounts, paths).run()


def relative_to(project: HostPath, path: str) -> str | None:
    """Return `path` relative to the project, or None if it lies outside. Either may be spelled through a link."""
    for candidate in (path, resolve(path)):
        for root in (project.written, project.resolved):
            if is_within(candidate, root):
                return posixpath.relpath(candidate, root)
    return None


def has_build_script(project: Project) -> bool:
    """Tell whether a package.json around a project's script has a script that may make that file. This blocks."""
    for directory in PurePosixPath(project.script or ".").parents:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            scripts = json.loads(_read_manifest(project.source.resolved / directory / "package.json"))["scripts"]
            if any(name in scripts for name in BUILD_SCRIPTS):
                return True
    return False


class _ProjectSearch:
    """One search for a project, from the paths that a spec and its command name."""

    def __init__(
        self, command: Command, cwd: str | None, box: BoxOptions, mounts: Sequence[Mount], paths: PathPolicy
    ) -> None:
        self._command = command
        self._cwd = cwd
        self._box = box
        self._mounts = mounts
        self._paths = paths
        self._live = box.host_path_mode == "rw"
        self._written_project = command.local_tool or command.project

        # Each of these is an absolute path. It is None if nothing names it, or if nothing says where it starts.
        self._workdir = _join(box.host_path, cwd, command.directory)
        self._script = _join(self._workdir, command.script) if command.script else None
        self._named_project = _join(self._workdir, self._written_project) if self._written_project else None

    def run(self) -> ProjectLocation:
        check_size(self._workdir or "", "cwd")
        check_size(self._script or self._command.script or "", "args")
        check_size(self._named_project or self._written_project or "", "args")
        self._check_workdir_is_known()
        source: HostPath | None
        if self._box.host_path:
            source = self._paths.check(self._box.host_path, "box.host_path", writable=self._live)
        else:
            source = self._infer_source()
        if source is None:
            return ProjectLocation(None, self._workdir)
        if not source.is_directory:
            raise InvalidSpecError(f"box.host_path: {source.written} is a file.", "Name the directory that holds it.")

        self._check_is_visible("cwd", self._workdir, source)
        self._check_is_visible("args", self._script, source)
        self._check_is_visible("args", self._named_project, source)
        return ProjectLocation(self._make_project(source), self._workdir or source.written)

    def _check_workdir_is_known(self) -> None:
        if self._box.host_path or (self._cwd or "").startswith("/"):
            return
        for directory in (self._cwd, self._command.directory):
            if directory and not directory.startswith("/"):
                raise _relative_path_error(directory)

    def _infer_source(self) -> HostPath | None:
        # With an image of its own, a relative path starts in the image's working directory.
        if not self._box.image:
            if self._command.script and not self._script:
                raise _relative_path_error(self._command.script)
            if self._written_project and not self._named_project:
                raise _relative_path_error(self._written_project)

        names_code = self._script or self._named_project
        if self._workdir and self._is_mounted(self._workdir) and not names_code:
            return None

        start = self._choose_start()
        if start:
            return self._search_upwards(start)
        if self._live:
            raise InvalidSpecError(
                "box.host_path_mode: there is no project to make writable.", fixes=[SetOption(BoxKey.HOST_PATH)]
            )
        return None

    def _choose_start(self) -> str | None:
        """Return the host path from which to search: the project that the command names, its cwd or its script."""
        candidates = (self._named_project, self._workdir, self._script)
        on_host = [path for path in candidates if path and self._is_on_host(path)]
        if not on_host:
            return None

        # A script that lies outside the working directory belongs to another project.
        script = self._script
        if script and script in on_host and not self._named_project and not is_within(script, on_host[0]):
            return script
        return on_host[0]

    def _search_upwards(self, start: str) -> HostPath:
        first = start if os.path.isdir(start) else posixpath.dirname(start)
        root = _find_root(PurePosixPath(first), self._command.ecosystem, self._paths)
        source = self._paths.check(root, "box.host_path (inferred from the command)", writable=self._live)

        writable_sources = [mount.source.resolved for mount in self._mounts if mount.writable]
        is_writable = self._live or any(is_within(resolve(first), path) for path in writable_sources)
        if is_writable and root != first:
            # By deleting its manifest, the server could otherwise be given the next project up.
            raise InvalidSpecError(
                f"box.host_path: the server can write its project, so boxd does not look for it above {first}.",
                f"The project seems to be {root}.",
                fixes=[SetOption(BoxKey.HOST_PATH, root, purpose="If so")],
            )
        return source

    def _check_is_visible(self, field: str, path: str | None, source: HostPath) -> None:
        if not path or relative_to(source, path) is not None:
            return
        if self._is_on_host(path) and not self._is_mounted(path):
            raise InvalidSpecError(
                f"{field}: {path} is outside the project {source.written}, so the server would not see it.",
                fixes=[
                    SetOption(BoxKey.HOST_PATH, purpose="To make the project a directory that holds both"),
                    AddMount(path, purpose="To give it that path alone instead"),
                ],
            )

    def _make_project(self, source: HostPath) -> Project:
        def inside(path: str | None) -> str | None:
            return relative_to(source, path) if path else None

        script = inside(self._script)
        script_directory = posixpath.dirname(script) if script else None
        manifest_directory = inside(self._named_project) or script_directory or inside(self._workdir) or "."
        return Project(source, self._live, manifest_directory, script)

    def _is_mounted(self, path: str) -> bool:
        return any(is_within(path, mount.target) for mount in self._mounts)

    def _is_on_host(self, path: str) -> bool:
        """Tell a host path from one that only the sandbox has, in its image or at a mount's own target."""
        if any(is_within(path, mount.target) and mount.target != mount.source.written for mount in self._mounts):
            return False
        if any(is_within(path, directory) for directory in _IMAGE_DIRECTORIES):
            return self._paths.under_a_root(resolve(path))
        return not self._box.image or os.path.lexists(path)


def _join(*parts: str | None) -> str | None:
    """Join the parts that are given. Return None unless that makes an absolute path."""
    joined = posixpath.join("", *filter(None, parts))
    return normalize(joined) if joined.startswith("/") else None


def _relative_path_error(path: str) -> InvalidSpecError:
    return InvalidSpecError(
        f"box.host_path: {path!r} is a relative path, and nothing says where it starts.",
        "Write the path in full.",
        fixes=[SetOption(BoxKey.HOST_PATH, purpose="To name the project's directory instead")],
    )


def _find_root(first: PurePosixPath, ecosystem: Ecosystem | None, paths: PathPolicy) -> str:
    """Return the nearest directory at or above `first` that has a manifest, or the workspace that lists that one.

    If there is none, the project is `first` itself.
    """
    starts_under_a_root = paths.under_a_root(resolve(first))
    nearest = None
    for directory in (first, *first.parents):
        resolved = resolve(directory)
        # A search that starts outside the roots goes on, so that the refusal names the directory to allow.
        has_left_the_roots = starts_under_a_root and not paths.under_a_root(resolved)
        if paths.protection(resolved) or has_left_the_roots:
            break

        if nearest is None:
            if _is_project(directory, ecosystem):
                nearest = directory
        elif _is_workspace_of(directory, nearest, ecosystem):
            return str(directory)

        if os.path.exists(directory / ".git"):
            break
    return str(nearest or first)


def _is_project(directory: PurePosixPath, ecosystem: Ecosystem | None) -> bool:
    if directory.name in _BUILD_DIRECTORIES and os.path.exists(directory.parent / "package.json"):
        return False
    return any(os.path.exists(directory / name) for name in _MANIFESTS[ecosystem])


def _is_workspace_of(directory: PurePosixPath, member: PurePosixPath, ecosystem: Ecosystem | None) -> bool:
    """Return whether `directory` is a workspace of uv, npm, pnpm or Yarn that lists `member`."""
    patterns: list[object] = []
    for name in _MANIFESTS[ecosystem]:
        # A manifest that is missing, is broken or declares no workspace lists no member.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if name == "pyproject.toml":
                patterns += tomllib.loads(_read_manifest(directory / name))["tool"]["uv"]["workspace"]["members"]
            elif name == "package.json":
                listed = json.loads(_read_manifest(directory / name))["workspaces"]
                patterns += listed["packages"] if isinstance(listed, dict) else listed

    if ecosystem != "python":
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError, yaml.YAMLError):
            listed = yaml.safe_load(_read_manifest(directory / "pnpm-workspace.yaml"))["packages"]
            patterns += [pattern for pattern in listed if isinstance(pattern, str)]

    relative = str(member.relative_to(directory))
    exclusions = [str(pattern)[1:] for pattern in patterns if str(pattern).startswith("!")]
    if any(fnmatch(relative, posixpath.normpath(pattern)) for pattern in exclusions):
        return False
    return any(fnmatch(relative, posixpath.normpath(str(pattern))) for pattern in patterns)


def _read_manifest(path: PurePosixPath) -> str:
    # A server may have put a link or a pipe in its place.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), encoding="utf-8-sig") as file:
        return file.read(MEGABYTE)
