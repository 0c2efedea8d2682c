"""Reads poetry.lock. The functions raise ValueError, LookupError or TypeError for a file that is malformed."""

import hashlib
import json
from typing import Any

from boxd.provision.install.manifests import get_table
from boxd.provision.install.python_locks import poetry_graph
from boxd.provision.install.python_locks.packages import (
    GroupChoice,
    LockedPackage,
    MarkerValues,
    StaleLockError,
    git_url,
    marker_holds,
    normal_names,
    with_subdirectory,
)

# What Poetry's hash of a pyproject.toml covers: under [project], and under [tool.poetry].
_HASHED_PROJECT_KEYS = ("requires-python", "dependencies", "optional-dependencies")
_HASHED_POETRY_KEYS = ("dependencies", "source", "extras", "dev-dependencies")
_FORMATS_OF_POETRY_1 = (None, "1.0", "1.1", "2.0")


def read_poetry_lock(
    lock: dict[str, Any], pyproject: dict[str, Any], choice: GroupChoice, values: MarkerValues
) -> list[LockedPackage]:
    """Return the packages that `poetry install` would install."""
    metadata = lock["metadata"]
    if not str(metadata.get("lock-version", "1.0")).startswith(("1.", "2.")):
        raise ValueError(f"its format {metadata['lock-version']} is newer than boxd knows")

    # Poetry's hash has covered [project] only since its release 2.0, and [dependency-groups] since 2.3.
    as_once_hashed = {"tool": pyproject.get("tool")}
    if metadata.get("lock-version") not in _FORMATS_OF_POETRY_1:
        as_once_hashed["project"] = pyproject.get("project")
    if metadata.get("content-hash") not in (content_hash(pyproject), content_hash(as_once_hashed)):
        raise StaleLockError

    poetry = get_table(pyproject, "tool", "poetry")
    groups = _choose_groups(pyproject, choice)
    extras = choice.extras([*get_table(poetry, "extras"), *get_table(pyproject, "project", "optional-dependencies")])

    entries = lock.get("package", [])
    if all("groups" in entry for entry in entries):
        chosen = [entry for entry in entries if _applies(entry, groups, extras, values)]
    else:
        chosen = poetry_graph.find_needed(entries, poetry, groups, extras, values)
    return [_to_package(entry, metadata) for entry in chosen]


def content_hash(pyproject: dict[str, Any]) -> str:
    """Return the hash by which Poetry tells whether its lock file was made from this pyproject.toml."""
    poetry = get_table(pyproject, "tool", "poetry")
    project = {key: value for key, value in get_table(pyproject, "project").items() if key in _HASHED_PROJECT_KEYS}
    settings = {key: value for key, value in poetry.items() if key in (*_HASHED_POETRY_KEYS, "group")}

    standard_tables = {"project": project, "dependency-groups": pyproject.get("dependency-groups")}
    content = {name: table for name, table in standard_tables.items() if table}
    if content:
        content["tool"] = {"poetry": settings}
    else:
        content = dict.fromkeys(_HASHED_POETRY_KEYS) | settings
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _choose_groups(pyproject: dict[str, Any], choice: GroupChoice) -> set[str]:
    poetry = get_table(pyproject, "tool", "poetry")
    settings = get_table(poetry, "group")
    available = {*settings, *get_table(pyproject, "dependency-groups")}
    if "dev-dependencies" in poetry:
        available.add("dev")

    usual = [name for name in available if not get_table(settings, name).get("optional")]
    groups = choice.groups(available, usual)
    if choice.has_main_dependencies:
        groups.add(poetry_graph.MAIN_GROUP)
    return groups


def _applies(entry: dict[str, Any], groups: set[str], extras: set[str], values: MarkerValues) -> bool:
    """Tell whether to install a package of a lock file of Poetry 2, which has each one's groups and markers."""
    markers = entry.get("markers")
    for group in entry["groups"]:
        marker = markers.get(group) if isinstance(markers, dict) else markers
        if normal_names([group]) <= groups and marker_holds(marker, values, extras):
            return True
    return False


def _to_package(entry: dict[str, Any], metadata: dict[str, Any]) -> LockedPackage:
    name = entry["name"]
    # The oldest format lists the files of all packages at its end.
    old_files = get_table(metadata, "files")
    files = entry.get("files") or old_files.get(name) or old_files.get(name.lower()) or []
    hashes = tuple(file["hash"] for file in files)

    source = get_table(entry, "source")
    match source.get("type"):
        case None | "legacy":
            return LockedPackage(
                name, entry["version"], index=source.get("url"), index_name=source.get("reference"), hashes=hashes
            )
        case "git":
            commit = source.get("resolved_reference") or source["reference"]
            return LockedPackage(name, url=git_url(source["url"], commit, source.get("subdirectory")))
        case "url":
            return LockedPackage(name, url=with_subdirectory(source["url"], source.get("subdirectory")), hashes=hashes)
        case "directory" | "file":
            return LockedPackage(name, path=source["url"], hashes=hashes)
    raise ValueError(f"{name} comes from a kind of source that boxd does not know")
