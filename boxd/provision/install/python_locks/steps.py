"""Turns a recipe's lock file into the steps of an installer. The functions block, so call them in a thread."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name
from packaging.version import Version

from boxd.errors import InstallFailedError
from boxd.policy.plan import Project
from boxd.provision.install.manifests import Manifests
from boxd.provision.install.python import PythonRecipe
from boxd.provision.install.python_locks.finding import FORMATS, parse
from boxd.provision.install.python_locks.packages import (
    STRONG_HASH,
    GroupChoice,
    LockedPackage,
    MarkerValues,
    StaleLockError,
)

# This runs in the new environment, and prints its `MarkerValues`.
DESCRIBE_PYTHON = """
import json, os, platform, sys
print(json.dumps({
    "os_name": os.name,
    "sys_platform": sys.platform,
    "platform_machine": platform.machine(),
    "platform_python_implementation": platform.python_implementation(),
    "platform_release": platform.release(),
    "platform_system": platform.system(),
    "platform_version": platform.version(),
    "python_version": "%d.%d" % sys.version_info[:2],
    "python_full_version": platform.python_version(),
    "implementation_name": sys.implementation.name,
    "implementation_version": "%d.%d.%d" % sys.implementation.version[:3],
}))
"""

# An address or a path that a line of a requirements file can hold as it is.
_PLAIN_LOCATION = re.compile(r"[^\s\\;\0]+")
_MAX_REASON_CHARS = 300


@dataclass(frozen=True)
class LockedStep:
    """Locked packages that one command of an installer can take."""

    # The address of the index that they come from. None stands for the usual ones.
    index: str | None
    index_name: str | None
    # pip takes a file only if all of its packages have hashes, or none has.
    has_hashes: bool
    # The text of a requirements file.
    requirements: str


@dataclass(frozen=True)
class LockedInstall:
    """All that a lock file says to install here."""

    steps: list[LockedStep]
    # The installer's arguments for the local packages, and for the project itself if it is one.
    local: list[str]


def plan_locked_install(
    recipe: PythonRecipe, project: Project, files: Mapping[str, bytes], values: MarkerValues
) -> LockedInstall:
    """Return what to install from the recipe's lock file. `files` are the recipe's manifests."""
    assert recipe.lock_file
    lock_format = FORMATS[recipe.lock_file]
    manifests = Manifests(project.source)
    shown_path = posixpath.normpath(f"{project.source.written}/{recipe.directory}/{lock_format.name}")

    def parse_file(name: str) -> dict[str, object]:
        return parse(name, files.get(posixpath.normpath(f"{recipe.directory}/{name}"), b""))

    try:
        lock = parse_file(lock_format.name)
        packages = lock_format.read(lock, parse_file(lock_format.manifest), GroupChoice(recipe.lock_options), values)
        return _arrange(packages, recipe, manifests)
    except StaleLockError:
        raise InstallFailedError(
            f"{shown_path} is out of date: {lock_format.manifest} has changed since it was made.",
            f"Run `{lock_format.relock}` in that directory. Or delete the file, if it is no longer in use.",
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InstallFailedError(
            f"{shown_path} cannot be followed: {reason[:_MAX_REASON_CHARS]}.",
            f"Make it anew with `{lock_format.relock}`, or export it to requirements.txt.",
        ) from None


def unused_lock_files(recipe: PythonRecipe, project: Project) -> list[str]:
    """Return the names of the lock files that lie beside the recipe's manifests, and that it does not follow."""
    manifests = Manifests(project.source)
    return [name for name in FORMATS if name != recipe.lock_file and manifests.exists(recipe.directory, name)]


def _arrange(packages: Sequence[LockedPackage], recipe: PythonRecipe, manifests: Manifests) -> LockedInstall:
    lines_by_kind: dict[LockedStep, list[str]] = defaultdict(list)
    local = []
    for package in packages:
        hashes = [text for text in package.hashes if STRONG_HASH.fullmatch(text)]
        if package.path is None:
            requirement = _remote_requirement(package)
        else:
            path = manifests.resolve_path(recipe.directory, package.path, f"{recipe.lock_file}")
            requirement = "./" + posixpath.relpath(f"/{path}", f"/{recipe.directory}")
            if manifests.is_directory(path):
                local.append(f"--editable={requirement}")
                continue
            _check_location(requirement, package)

        index = _check_location(package.index, package) if package.index else None
        kind = LockedStep(index, package.index_name, bool(hashes), requirements="")
        lines_by_kind[kind].append(" --hash=".join([requirement, *hashes]))

    if recipe.installs_project:
        local.append("--editable=./.")
    steps = [replace(kind, requirements="\n".join(lines)) for kind, lines in lines_by_kind.items()]
    return LockedInstall(steps, list(dict.fromkeys(local)))


def _remote_requirement(package: LockedPackage) -> str:
    name = canonicalize_name(package.name, validate=True)
    if package.url:
        return f"{name} @ {_check_location(package.url, package)}"
    return f"{name}=={Version(package.version or '')}"


def _check_location(location: str, package: LockedPackage) -> str:
    if not _PLAIN_LOCATION.fullmatch(location):
        raise ValueError(f"the source of {package.name} has a space, a backslash or a semicolon in it")
    return location
