"""Finds the host's programs, which stand in for an image: the system's own, and the Python and the Node in use."""

import copy
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from boxd.backends import TREES, Image
from boxd.diagnostics import BoxKey, Fix, InstallOnHost, SetOption
from boxd.errors import ImageUnavailableError
from boxd.nvm import nvm_default
from boxd.policy.paths import PathPolicy, is_within
from boxd.policy.plan import Plan

_DISTRIBUTION_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Every sandbox sees these directories of the host, read-only.
SYSTEM_DIRECTORIES = (*_DISTRIBUTION_DIRECTORIES, "/home/linuxbrew/.linuxbrew")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
# The directory of a sandbox that has uv, and links to the daemon's Python.
BIN = f"{TREES}/bin"

_USE_AN_IMAGE = SetOption(BoxKey.IMAGE, purpose="To use Docker and an image that has it instead")
# The system packages to suggest when a program is missing.
_PACKAGES = {"node": "nodejs npm", "npm": "npm", "java": "default-jre-headless", "go": "golang", "php": "php-cli"}
# No install brings these programs, so the host must have them.
_OTHER_RUNTIMES = ("java", "go", "php", "ruby", "dotnet", "cargo", "deno")

# This prints Node's major version and then its path, as in "22/usr/bin/node".
_DESCRIBE_NODE = "process.version.slice(1).split('.')[0] + process.execPath"
_NODE_TIMEOUT_SEC = 20
_NODE_ESSENTIALS = ("lib/node_modules/npm", "bin/np[mx]", "include/node")


@dataclass(frozen=True)
class RuntimePart:
    """A file or a directory of a runtime: where it is on the host, and where it appears in a sandbox."""

    source: Path
    target: Path


@dataclass(frozen=True)
class HostRuntime:
    """An installation of Python or Node on the host."""

    executable: Path
    # Environments are built again when this changes, so it leaves out the patch level.
    version: str
    # What a sandbox needs of it. There is nothing if it came with the distribution, since every sandbox has that.
    parts: tuple[RuntimePart, ...]


class Host:
    """The programs of this machine that a bubblewrap sandbox may see.

    Making one blocks and so does `image`, so do both in a thread. `own_files` are the daemon's own files, which no
    sandbox may get along with a runtime.
    """

    def __init__(self, own_files: Sequence[Path]) -> None:
        self._own_files = own_files
        self.python = self._find_python()
        self.node = self._find_node()
        self._searched_for_node = os.get_exec_path()
        self.uv = Path(find_uv_bin())
        self._others: list[HostRuntime] = []

    @property
    def runtimes(self) -> list[HostRuntime]:
        """The daemon's Python, Node if the host has it, and any others that were asked for."""
        usual = [self.python, self.node] if self.node else [self.python]
        return usual + self._others

    def including(self, executables: Sequence[str]) -> "Host":
        """Return the host as it is for a sandbox that also gets these installations of Python or Node. This blocks."""
        host = copy.copy(self)
        host._others = [self._describe_other(Path(executable)) for executable in executables]
        return host

    def image(self, plan: Plan) -> Image:
        """Describe the host as the image for a plan. Raise ImageUnavailableError if it lacks a program for that."""
        assert plan.command
        may_use_python = plan.command.ecosystem != "node"
        may_use_node = plan.command.ecosystem != "python"
        # Node may have been installed or replaced since it was last looked for, or a new mount root may hold it.
        lacks_node = may_use_node and not (self.node and self.node.executable.exists())
        daemons_path = os.get_exec_path()
        if lacks_node or daemons_path != self._searched_for_node:
            self.node = self._find_node()
            self._searched_for_node = daemons_path

        search_path = self._search_path()
        for program in self._required_programs(plan):
            if not shutil.which(program, path=search_path):
                raise ImageUnavailableError(
                    f"command: bubblewrap runs the host's programs, and the system has no `{program}`.",
                    fixes=_remedies(program),
                )

        releases = []
        if may_use_python:
            releases.append(f"Python {self.python.version}")
        if may_use_node and self.node:
            releases.append(f"Node {self.node.version}")
        description = " and ".join(releases)

        return Image(
            id=_image_id(description, self.python.executable if may_use_python else None),
            name=f"the host's {description}",
            path=search_path,
            remedies=_remedies("node" if plan.command.ecosystem == "node" and not self.node else None),
        )

    def _search_path(self) -> str:
        """Return a sandbox's PATH, on which the runtimes in use come before the system's."""
        directories = [str(runtime.executable.parent) for runtime in self.runtimes if runtime.parts]
        return ":".join([*directories, BIN, SYSTEM_PATH])

    def _required_programs(self, plan: Plan) -> list[str]:
        """Return the programs that a plan needs, and that no install will bring."""
        assert plan.command
        program = plan.command.argv[0]
        may_come_from_elsewhere = plan.command.ecosystem or plan.project or "/" in program

        if plan.command.ecosystem == "node":
            # The spec or the project may name a version of Node, which boxd then gets by itself.
            if plan.node or plan.project:
                return []
            return ["node", "npm"] if plan.command.tool else ["node"]
        if program in _OTHER_RUNTIMES or not may_come_from_elsewhere:
            return [program]
        return []

    def _find_python(self) -> HostRuntime:
        """Return the Python that the daemon runs on, and not its virtual environment."""
        executable = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        essentials = [f"lib/python{version}", "lib/libpython*"]
        return HostRuntime(executable, version, self._find_parts(executable, "python3", essentials))

    def _find_node(self) -> HostRuntime | None:
        """Return the first Node that works, or None if there is none."""
        for program in _node_candidates():
            try:
                return self._describe_node(program)
            except (OSError, subprocess.SubprocessError, ValueError):
                continue
        return None

    def _describe_other(self, executable: Path) -> HostRuntime:
        if executable.name.startswith("node"):
            parts = self._find_parts(executable, "node", _NODE_ESSENTIALS)
        else:
            parts = self._find_parts(executable, "python3", ["lib/python3.*", "lib/libpython*", "include/python3.*"])
        return HostRuntime(executable, version="", parts=parts)

    def _describe_node(self, program: str) -> HostRuntime:
        # The program may be a version manager's shim, whose path says nothing of where Node is. So Node is asked.
        output = subprocess.check_output([program, "-p", _DESCRIBE_NODE], cwd="/", timeout=_NODE_TIMEOUT_SEC)
        version, path_from_root = os.fsdecode(output).strip().split("/", 1)
        executable = Path(os.path.realpath(f"/{path_from_root}"))
        return HostRuntime(executable, version, self._find_parts(executable, "node", _NODE_ESSENTIALS))

    def _find_parts(self, executable: Path, command_name: str, essentials: Sequence[str]) -> tuple[RuntimePart, ...]:
        """Return what a sandbox needs to run an executable by the name `command_name`.

        `essentials` are patterns for the least that it needs from its prefix, which is the directory above its `bin`.
        """
        if _is_in_distribution(executable):
            return ()

        prefix = executable.parent.parent
        source_by_target = {}
        for pattern in self._visible_patterns(prefix, essentials):
            for path in prefix.glob(pattern):
                source_by_target[path] = path

        if executable.parent not in source_by_target:
            source_by_target[executable] = executable
            source_by_target[executable.with_name(command_name)] = executable
        return tuple(RuntimePart(source, target) for target, source in source_by_target.items())

    def _visible_patterns(self, prefix: Path, essentials: Sequence[str]) -> Sequence[str]:
        """Return the patterns for what a sandbox may see of a runtime's prefix.

        A prefix such as ~/.local holds much else of the user's, so only the essentials of it are shown. One that conda
        made holds only the runtime, and so does a version manager's, which is named after the version.
        """
        is_conda = (prefix / "conda-meta").is_dir()
        is_named_after_a_version = re.search(r"\d\.\d", prefix.name) is not None
        if not (is_conda or is_named_after_a_version):
            return essentials
        if PathPolicy([], self._own_files).protection(str(prefix)):
            return essentials

        patterns = ["bin", "lib", "lib64", "include"]
        if is_conda:
            patterns += ["ssl", "share/zoneinfo"]
        return patterns


def _remedies(program: str | None) -> tuple[Fix, ...]:
    """Return what to do about a program that the host lacks. None stands for one that is not known."""
    fixes: list[Fix] = [InstallOnHost(_PACKAGES.get(program or ""))]
    if program in ("node", "npm"):
        fixes.append(SetOption(BoxKey.NODE, "22", purpose="To have boxd download Node instead"))
    return *fixes, _USE_AN_IMAGE


def _node_candidates() -> list[str]:
    """Return the programs that may be Node, the best first.

    A shell's PATH has nvm's Node, and an editor's has the system's at most. A daemon should use the same Node whichever
    of them started it, so nvm's default comes before the system's.
    """
    on_path = shutil.which("node")
    candidates = [nvm_default(), on_path, shutil.which("node", path=SYSTEM_PATH)]
    if on_path and not _is_in_distribution(os.path.realpath(on_path)):
        candidates.insert(0, on_path)
    return [os.fspath(candidate) for candidate in candidates if candidate]


def _image_id(description: str, python: Path | None) -> str:
    """Return an id that changes whenever environments must be built again.

    A Python environment links to its interpreter, so that path counts. A Node environment depends on the version alone.
    """
    identity = ascii((description, python))
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return f"host:{digest[:32]}"


def _is_in_distribution(path: str | Path) -> bool:
    return any(is_within(str(path), directory) for directory in _DISTRIBUTION_DIRECTORIES)
