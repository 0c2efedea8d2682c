"""Finds each Python and Node on the daemon's machine, for a backend whose sandboxes run its programs."""

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from boxd.backends import Image
from boxd.commandline.command import Ecosystem
from boxd.policy.paths import follow_all_links, resolve, resolve_if_trusted
from boxd.provision.runtimes.runtime import Inventory, Platform, Runtime, installed_runtime

_TIMEOUT_SEC = 20
_PRINTED_VERSION = re.compile(r"(?:Python |v)(\d+\.\d+\.\d+)\+?")
_PROGRAM_NAME = {"python": re.compile(r"python3(\.\d+)?"), "node": re.compile(r"node(js)?")}
_NAMES_ON_PATH = {"python": ("python3", "python3.[0-9]", "python3.[0-9][0-9]"), "node": ("node",)}
_NODES_PROGRAMS = ("npm", "npx", "corepack")
# For each version manager: the variable that names its directory, the default, and its versions' prefixes in there.
_MANAGERS = {
    "python": (
        ("PYENV_ROOT", "~/.pyenv", "versions/*"),
        ("UV_PYTHON_INSTALL_DIR", "{data}/uv/python", "cpython-*"),
        ("ASDF_DATA_DIR", "~/.asdf", "installs/python/*"),
        ("MISE_DATA_DIR", "{data}/mise", "installs/python/*"),
    ),
    "node": (
        ("NVM_DIR", "~/.nvm", "versions/node/*"),
        ("FNM_DIR", "{data}/fnm", "node-versions/*/installation"),
        ("FNM_DIR", "~/.fnm", "node-versions/*/installation"),
        ("VOLTA_HOME", "~/.volta", "tools/image/node/*"),
        ("NODENV_ROOT", "~/.nodenv", "versions/*"),
        ("N_PREFIX", "/usr/local", "n/versions/node/*"),
        ("ASDF_DATA_DIR", "~/.asdf", "installs/nodejs/*"),
        ("MISE_DATA_DIR", "{data}/mise", "installs/node/*"),
    ),
}


class HostInstallations:
    """The host's runtimes. Each program is asked for its version once. The methods block, so call them in a thread."""

    def __init__(self) -> None:
        # The version of each program, by its path and the time of its last change.
        self._versions: dict[tuple[str, int], Version | None] = {}

    def inventory(self, image: Image, language: Ecosystem) -> Inventory:
        """Return the host's platform, and the version of one runtime that sandboxes usually get."""
        if language == "python":
            version: Version | None = Version(".".join(map(str, sys.version_info[:3])))
        else:
            node = shutil.which("node", path=image.path)
            version = self._version_of(resolve(node)) if node else None

        libc = "gnu" if "CS_GNU_LIBC_VERSION" in os.confstr_names and _has_glibc() else "musl"
        return Inventory(Platform(os.uname().machine, libc), {language: version} if version else {})

    def others(
        self, image: Image, language: Ecosystem, untrusted: Sequence[str], mount_roots: Sequence[str]
    ) -> list[Runtime]:
        """Return all the installations of one runtime that work, except for those in the `untrusted` directories.

        Asking for a version runs the program outside any sandbox. A PATH often leads into a project, which some server
        may write. So under the `mount_roots`, only what a version manager has installed counts.
        """
        on_path = _trusted_files(_on_path(image, language), [*untrusted, *follow_all_links(mount_roots)])
        managed = _trusted_files(_of_version_managers(language), untrusted)

        runtimes = []
        for executable in dict.fromkeys([*on_path, *managed]):
            version = self._version_of(executable) if _is_the_program_itself(executable, language) else None
            if version is None:
                continue
            runtime = replace(installed_runtime(language, version, executable), is_on_the_host=True)
            runtimes.append(_describe_python(runtime, image) if language == "python" else _describe_node(runtime))
        return runtimes

    def _version_of(self, executable: str) -> Version | None:
        try:
            key = (executable, os.stat(executable).st_ctime_ns)
            if key not in self._versions:
                done = subprocess.run([executable, "--version"], capture_output=True, cwd="/", timeout=_TIMEOUT_SEC)
                self._versions[key] = parse_printed_version(done.stdout.decode(errors="replace"))
        except (OSError, subprocess.TimeoutExpired):
            return None
        return self._versions[key]


def parse_printed_version(output: str) -> Version | None:
    """Return the version that `--version` has printed. None for a prerelease, and for another kind of Python."""
    found = _PRINTED_VERSION.fullmatch(output.strip())
    return Version(found[1]) if found else None


def _has_glibc() -> bool:
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except OSError:
        return False


def _trusted_files(programs: Iterable[str], untrusted: Sequence[str]) -> Iterator[str]:
    """Yield the file that each program is, unless a server that writes in `untrusted` could have put it there."""
    for program in programs:
        file = resolve_if_trusted(os.path.abspath(program), untrusted)
        if file:
            yield file


def _on_path(image: Image, language: Ecosystem) -> Iterator[str]:
    """Yield the programs on a sandbox's PATH and on the daemon's."""
    for directory in dict.fromkeys([*image.path.split(":"), *os.get_exec_path()]):
        if os.path.isabs(directory):
            for name in _NAMES_ON_PATH[language]:
                yield from sorted(glob.glob(f"{glob.escape(directory)}/{name}"))


def _of_version_managers(language: Ecosystem) -> Iterator[str]:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    for variable, default, prefixes in _MANAGERS[language]:
        directory = os.path.expanduser(os.environ.get(variable) or default.format(data=data))
        yield from sorted(glob.glob(f"{glob.escape(directory)}/{prefixes}/bin/{_NAMES_ON_PATH[language][0]}"))


def _is_the_program_itself(executable: str, language: Ecosystem) -> bool:
    """Tell a runtime from a version manager's shim, and from the copy in a virtual environment."""
    path = Path(executable)
    if not _PROGRAM_NAME[language].fullmatch(path.name):
        return False
    return path.parent.name == "bin" and not os.path.exists(path.parent.parent / "pyvenv.cfg")


def _describe_python(runtime: Runtime, image: Image) -> Runtime:
    on_path = shutil.which(f"python{runtime.version.major}.{runtime.version.minor}", path=image.path)
    return replace(runtime, is_on_path=on_path is not None and resolve(on_path) == runtime.executable)


def _describe_node(runtime: Runtime) -> Runtime:
    assert runtime.executable
    directory = Path(runtime.executable).parent
    beside = {name: str(directory / name) for name in _NODES_PROGRAMS if os.path.exists(directory / name)}
    has_headers = os.path.exists(directory.parent / "include/node/node.h")
    return replace(runtime, links=runtime.links | beside, headers=str(directory.parent) if has_headers else None)
