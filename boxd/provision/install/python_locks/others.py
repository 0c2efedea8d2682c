"""Reads pdm.lock, Pipfile.lock and pylock.toml.

The functions raise ValueError, LookupError or TypeError for a file that is malformed, or that boxd cannot follow.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from boxd.provision.install.manifests import as_strings, get_table
from boxd.provision.install.python_locks.packages import (
    STRONG_HASH,
    GroupChoice,
    LockedPackage,
    MarkerValues,
    StaleLockError,
    git_url,
    marker_holds,
    normal_names,
    with_subdirectory,
)

_PDM_MAIN_GROUP = "default"


def read_pdm_lock(
    lock: dict[str, Any], pyproject: dict[str, Any], choice: GroupChoice, values: MarkerValues
) -> list[LockedPackage]:
    """Return the packages that `pdm sync` would install."""
    metadata = lock["metadata"]
    if "inherit_metadata" not in metadata.get("strategy", ()):
        raise ValueError("it does not say which groups and platforms each package is for")

    # PDM counts extras among the groups. It installs the others unasked, if they are locked.
    extras = normal_names(get_table(pyproject, "project", "optional-dependencies"))
    groups = normal_names(metadata["groups"]) - extras - {_PDM_MAIN_GROUP}
    chosen = choice.groups(groups, usual=groups) | choice.extras(normal_names(metadata["groups"]) & extras)
    if choice.has_main_dependencies:
        chosen.add(_PDM_MAIN_GROUP)

    packages = {}
    for entry in lock.get("package", []):
        if normal_names(entry["groups"]) & chosen and marker_holds(entry.get("marker"), values):
            # A package has a further entry for each choice of its extras.
            packages[canonicalize_name(entry["name"])] = _from_pdm(entry)
    _check_project_is_met(pyproject, list(packages.values()), choice, values)
    return list(packages.values())


def _from_pdm(entry: dict[str, Any]) -> LockedPackage:
    name = entry["name"]
    hashes = tuple(file["hash"] for file in entry.get("files", ()))
    if "git" in entry:
        return LockedPackage(name, url=git_url(entry["git"], entry["revision"], entry.get("subdirectory")))
    if "path" in entry:
        return LockedPackage(name, path=entry["path"], hashes=hashes)
    if "url" in entry:
        return LockedPackage(name, url=with_subdirectory(entry["url"], entry.get("subdirectory")), hashes=hashes)
    if entry.keys() & {"hg", "svn", "bzr"}:
        raise ValueError(f"{name} comes from a repository that is not git's")
    return LockedPackage(name, entry["version"], hashes=hashes)


def read_pipfile_lock(
    lock: dict[str, Any], pipfile: dict[str, Any], choice: GroupChoice, values: MarkerValues
) -> list[LockedPackage]:
    """Return the packages that `pipenv sync` would install."""
    index_by_name = {source["name"]: source["url"] for source in lock["_meta"]["sources"]}
    entries = dict(lock["default"])
    if choice.groups(["dev"], usual=()):
        entries = lock["develop"] | entries

    packages = []
    for name, entry in entries.items():
        if marker_holds(entry.get("markers"), values):
            packages.append(_from_pipenv(name, entry, index_by_name))

    for name, written in get_table(pipfile, "packages").items():
        versions = written if isinstance(written, str) else written.get("version", "*")
        if canonicalize_name(name) not in normal_names(entries):
            raise StaleLockError
        if versions.startswith(tuple("<>=!~")):
            _check_versions(Requirement(name + versions), packages)
    return packages


def _from_pipenv(name: str, entry: dict[str, Any], index_by_name: dict[str, str]) -> LockedPackage:
    hashes = tuple(entry.get("hashes", ()))
    location = entry.get("path") or entry.get("file")
    if "git" in entry:
        return LockedPackage(name, url=git_url(entry["git"], entry["ref"], entry.get("subdirectory")))
    if location and "://" in location:
        return LockedPackage(name, url=location, hashes=hashes)
    if location:
        return LockedPackage(name, path=location.removeprefix("file:"), hashes=hashes)

    # A package that names no index comes from the first.
    index_name = entry.get("index") or next(iter(index_by_name), None)
    index = index_by_name[index_name] if index_name else None
    return LockedPackage(name, entry["version"].removeprefix("=="), index=index, index_name=index_name, hashes=hashes)


def read_pylock(
    lock: dict[str, Any], pyproject: dict[str, Any], choice: GroupChoice, values: MarkerValues
) -> list[LockedPackage]:
    """Return the packages of a pylock.toml that apply here."""
    if not lock["lock-version"].startswith("1."):
        raise ValueError(f"its format {lock['lock-version']} is newer than boxd knows")

    groups = choice.groups(lock.get("dependency-groups", ()), usual=())
    if choice.has_main_dependencies:
        groups |= normal_names(lock.get("default-groups", ()))
    extras = choice.extras(lock.get("extras", ()))
    known: dict[str, str | set[str]] = {**values, "extras": extras, "dependency_groups": groups}

    packages = []
    for entry in lock.get("packages", []):
        if "marker" not in entry or Marker(entry["marker"]).evaluate(known, context="lock_file"):
            packages.append(_from_pylock(entry))
    _check_project_is_met(pyproject, packages, choice, values)
    return packages


def _from_pylock(entry: dict[str, Any]) -> LockedPackage:
    name = entry["name"]
    if "vcs" in entry:
        vcs = entry["vcs"]
        if vcs["type"] != "git":
            raise ValueError(f"{name} comes from a repository that is not git's")
        return LockedPackage(name, url=git_url(vcs["url"], vcs["commit-id"], vcs.get("subdirectory")))
    if "directory" in entry:
        return LockedPackage(name, path=entry["directory"]["path"])
    if "archive" in entry:
        archive = entry["archive"]
        if "path" in archive:
            return LockedPackage(name, path=archive["path"], hashes=_hashes_of([archive]))
        url = with_subdirectory(archive["url"], archive.get("subdirectory"))
        return LockedPackage(name, url=url, hashes=_hashes_of([archive]))

    files = list(entry.get("wheels", ()))
    if "sdist" in entry:
        files.append(entry["sdist"])
    hashes = _hashes_of(files)
    # pip names no index. Then only a hash keeps a public package from standing in for a private one.
    if files and "index" not in entry and not any(STRONG_HASH.fullmatch(text) for text in hashes):
        raise ValueError(f"it has neither an index nor a SHA-256 hash for {name}")
    return LockedPackage(name, entry["version"], index=entry.get("index"), hashes=hashes)


def _hashes_of(files: Iterable[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(f"{algorithm}:{digits}" for file in files for algorithm, digits in file["hashes"].items())


def _check_project_is_met(
    pyproject: dict[str, Any], packages: Sequence[LockedPackage], choice: GroupChoice, values: MarkerValues
) -> None:
    """Raise StaleLockError unless the packages meet the dependencies under [project]."""
    if not choice.has_main_dependencies:
        return
    names = normal_names(package.name for package in packages)
    for text in as_strings(get_table(pyproject, "project").get("dependencies")):
        requirement = Requirement(text)
        if requirement.marker and not marker_holds(str(requirement.marker), values):
            continue
        if canonicalize_name(requirement.name) not in names:
            raise StaleLockError
        _check_versions(requirement, packages)


def _check_versions(requirement: Requirement, packages: Sequence[LockedPackage]) -> None:
    for package in packages:
        is_the_one = canonicalize_name(package.name) == canonicalize_name(requirement.name)
        if is_the_one and package.version and not requirement.specifier.contains(package.version, prereleases=True):
            raise StaleLockError
