"""The host's programs, which stand in for an image: the system's, and the Python and the Node in use."""

import contextlib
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
from boxd.diagnostics import BoxKey, InstallOnHost, SetOption
from boxd.errors import ImageUnavailableError
from boxd.nvm import nvm_default
from boxd.policy.paths import PathPolicy, is_within
from boxd.policy.plan import Plan

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/home/linuxbrew/.linuxbrew")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin"
BIN = f"{TREES}/bin"

_USE_AN_IMAGE = SetOption(BoxKey.IMAGE, purpose="To use Docker and an image that has it instead")
_PACKAGES = {"node": "nodejs npm", "npm": "npm", "java": "default-jre-headless", "go": "golang", "php": "php-cli"}
_RUNTIMES = ("java", "go", "php", "ruby", "dotnet", "cargo", "deno")
_NODE_TIMEOUT_SEC = 20


@dataclass(frozen=True)
class HostRuntime:
    """An installation of Python or Node."""

    executable: Path
    # Environments are built again when this changes, so it leaves out the patch level.
    version: str
    # What a sandbox needs of it beyond SYSTEM: where each part is, and where it appears.
    parts: tuple[tuple[Path, Path], ...]


class Host:
    """Its methods block."""

    def __init__(self, own_files: Sequence[Path]) -> None:
        self._own_files = own_files
        python = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
        version = "{}.{}".format(*sys.version_info)
        self.python = self._runtime(python, version, "python3", [f"lib/python{version}", "lib/libpython*"])
        self.node = self._find_node()
        self.uv = Path(find_uv_bin())

    @property
    def runtimes(self) -> list[HostRuntime]:
        return [self.python, *filter(None, [self.node])]

    def image(self, plan: Plan) -> Image:
        """Raises if the host lacks what the plan's command needs."""
        assert plan.command
        ecosystem, program = plan.command.ecosystem, plan.command.argv[0]
        if ecosystem != "python" and not (self.node and self.node.executable.exists()):
            self.node = self._find_node()  # It may have been installed or replaced since.
        own = [str(runtime.executable.parent) for runtime in self.runtimes if runtime.parts]
        path = ":".join((*own, BIN, SYSTEM_PATH))
        if ecosystem == "node":
            needed = ["node", *(["npm"] if plan.command.tool else [])]
        else:
            # A project's install may yet bring the program, but not a runtime.
            is_the_hosts = program in _RUNTIMES or not (ecosystem or plan.project or "/" in program)
            needed = [program] * is_the_hosts
        if plan.python_release not in (None, self.python.version):
            needed.append(f"python{plan.python_release}")
        for name in needed:
            if not shutil.which(name, path=path):
                fixes = (InstallOnHost(_PACKAGES.get(name)), _USE_AN_IMAGE)
                raise ImageUnavailableError(
                    f"command: bubblewrap runs the host's programs, and the system has no `{name}`.",
                    fixes=fixes,
                )
        used = {
            "Python": self.python if ecosystem != "node" else None,
            "Node": self.node if ecosystem != "python" else None,
        }
        name = " and ".join(f"{kind} {runtime.version}" for kind, runtime in used.items() if runtime)
        # A Python environment links to its interpreter. Node's depends on the version alone.
        identity = ascii((name, used["Python"] and self.python.executable))
        remedies = (InstallOnHost(), _USE_AN_IMAGE)
        return Image(f"host:{hashlib.sha256(identity.encode()).hexdigest()[:32]}", f"the host's {name}", path, remedies)

    def _find_node(self) -> HostRuntime | None:
        on_path = shutil.which("node")
        # An editor's PATH has the system's Node at most, and a shell's has nvm's. Both should give the same.
        chosen = on_path if on_path and not _in_system(os.path.realpath(on_path)) else None
        for program in filter(None, (chosen, nvm_default(), on_path, shutil.which("node", path=SYSTEM_PATH))):
            # Asked, because a version manager's shim says nothing of where Node is.
            with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
                script = "process.version.slice(1).split('.')[0] + process.execPath"
                said = subprocess.check_output([program, "-p", script], cwd="/", timeout=_NODE_TIMEOUT_SEC)
                version, path = os.fsdecode(said).strip().split("/", 1)
                return self._runtime(
                    Path(os.path.realpath(f"/{path}")), version, "node", ["lib/node_modules/npm", "bin/np[mx]"]
                )
        return None

    def _runtime(self, executable: Path, version: str, name: str, essentials: list[str]) -> HostRuntime:
        prefix = executable.parent.parent
        if _in_system(str(executable)):
            return HostRuntime(executable, version, ())
        # A prefix like ~/.local or ~/dev holds much else of the user's. A version manager's is named after the version.
        is_conda = (prefix / "conda-meta").is_dir()
        is_its_own = is_conda or re.search(r"\d\.\d", prefix.name)
        patterns = essentials
        if is_its_own and not PathPolicy([], self._own_files).protection(str(prefix)):
            patterns = ["bin", "lib", "lib64", "include", *["ssl", "share/zoneinfo"] * is_conda]
        parts = {path: path for pattern in patterns for path in prefix.glob(pattern)}
        if executable.parent not in parts:
            parts |= {executable: executable, executable.with_name(name): executable}
        return HostRuntime(executable, version, tuple((source, target) for target, source in parts.items()))


def _in_system(path: str) -> bool:
    return any(is_within(path, directory) for directory in SYSTEM[:-1])
