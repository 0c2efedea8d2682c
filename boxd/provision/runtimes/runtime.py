"""One version of Python or Node that a sandbox can be given, and how it is added to an image."""

import hashlib
import os
from dataclasses import dataclass, field, replace

from packaging.version import Version

from boxd.backends import TREES, Image, Layer, Tree
from boxd.commandline.command import Ecosystem

# An image's id is followed by this sign and a name for each runtime that was added to it.
_ADDED = "+"
# This follows the name of a runtime that only an install has shown to be needed.
_LEARNED = "!"
# node-gyp takes Node's headers from the directory in this variable, and otherwise downloads them.
_HEADERS_VARIABLE = "npm_config_nodedir"


@dataclass(frozen=True)
class Platform:
    """What a program must be built for to run in an image."""

    # As `uname -m` prints it.
    machine: str
    # "gnu" or "musl".
    libc: str

    def __str__(self) -> str:
        return f"{self.machine} with {'musl' if self.libc == 'musl' else 'glibc'}"


@dataclass(frozen=True)
class Runtime:
    """An installation of Python or Node, other than the one that a sandbox has under the plain name."""

    language: Ecosystem
    version: Version
    # It has only lowercase letters, digits and hyphens. Environments are bound to it, so it never changes.
    name: str
    # The program, if it is installed in the image or on the host. None if it was downloaded.
    executable: str | None = None
    is_on_the_host: bool = False
    # Whether a sandbox finds it as it is, by a name like python3.12.
    is_on_path: bool = False
    # For an installed one, where each program of its `bin` leads.
    links: dict[str, str] = field(default_factory=dict)
    # The directory that has Node's `include`, if there is one.
    headers: str | None = None

    def __str__(self) -> str:
        return f"{self.language.title()} {self.version}"

    @property
    def directory(self) -> str:
        """Where a sandbox has its `bin`."""
        return f"{TREES}/{self.name}"


@dataclass(frozen=True)
class Inventory:
    """The runtimes that an image has by itself."""

    platform: Platform
    # The versions of `python3` and of `node`, where it has them.
    usual: dict[Ecosystem, Version]


def installed_runtime(language: Ecosystem, version: Version, executable: str) -> Runtime:
    """Describe a runtime that is installed. Its name leaves out the patch level, so an upgrade in place keeps it."""
    place = hashlib.sha256(os.fsencode(executable)).hexdigest()[:12]
    if language == "python":
        name = f"python-{version.major}-{version.minor}-at-{place}"
        programs = ["python", "python3", f"python{version.major}.{version.minor}"]
    else:
        name = f"node-{version.major}-at-{place}"
        programs = ["node"]
    return Runtime(language, version, name, executable, links=dict.fromkeys(programs, executable))


def with_runtime(image: Image, runtime: Runtime, files: Layer, *, is_learned: bool = False) -> Image:
    """Return the image with this runtime first on its PATH. `files` is the directory that has the runtime's `bin`."""
    env = dict(image.env)
    if runtime.language == "node":
        env.pop(_HEADERS_VARIABLE, None)
    if runtime.headers:
        env[_HEADERS_VARIABLE] = runtime.headers

    host_runtimes = image.host_runtimes
    if runtime.executable and runtime.is_on_the_host:
        host_runtimes += (runtime.executable,)

    return replace(
        image,
        id=f"{image.id}{_ADDED}{runtime.name}{_LEARNED if is_learned else ''}",
        base_id=image.base_id or image.id,
        name=f"{image.name}, with {runtime}",
        path=f"{runtime.directory}/bin:{image.path}",
        env=env,
        trees=(*image.trees, Tree(runtime.directory, (files,))),
        host_runtimes=host_runtimes,
    )


def added_runtimes(image_id: str) -> dict[str, bool]:
    """Return the names of the runtimes that were added to an image, and for each whether it is a learned one."""
    _, *names = image_id.split(_ADDED)
    return {name.removesuffix(_LEARNED): name.endswith(_LEARNED) for name in names}


def preference(language: Ecosystem, version: Version, usual: Version | None) -> tuple[object, ...]:
    """Return a key by which the best of several versions that all fit sorts first.

    That is the newest of the release nearest to the usual one. The very newest release is often one for which packages
    have no binaries yet. Node's odd releases come last, since few packages support them.
    """
    if language == "python":
        release = version.minor
        usual_release = usual.minor if usual else 12
    else:
        release = version.major
        usual_release = usual.major if usual else 22
    is_short_lived = language == "node" and release % 2 == 1
    newest_first = tuple(-number for number in version.release)
    return is_short_lived, release < usual_release, abs(release - usual_release), newest_first
