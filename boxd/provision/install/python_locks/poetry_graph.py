"""Finds the packages to install in a lock file of Poetry 1, by following the dependencies from the project's own."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from boxd.provision.install.manifests import as_strings, get_table
from boxd.provision.install.python_locks.packages import MarkerValues, marker_holds, normal_names

MAIN_GROUP = "main"

# One condition of a range, like `>= 1.2`, `^1.2` or `1.*`.
_CONDITION = re.compile(r"(?P<operator>[<>=!~^]{0,3})\s{0,20}(?P<version>\d[\w.*+!-]*)")


@dataclass(frozen=True)
class _Need:
    """A dependency that applies here."""

    name: str
    versions: str
    extras: frozenset[str]


def find_needed(
    entries: list[dict[str, Any]], poetry: dict[str, Any], groups: set[str], extras: set[str], values: MarkerValues
) -> list[dict[str, Any]]:
    """Return those of the lock's entries that the groups and the extras need. `poetry` is the table [tool.poetry]."""
    roots: list[_Need] = []
    if MAIN_GROUP in groups:
        roots += _needs_of(poetry, extras, values)
    if "dev" in groups:
        roots += _needs_of({"dependencies": poetry.get("dev-dependencies")}, (), values)
    for name, group in get_table(poetry, "group").items():
        if canonicalize_name(name) in groups:
            roots += _needs_of(group, (), values)

    # A package may be locked at several versions. A version is ruled out once any dependency rejects it.
    candidates: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: Version(entry["version"]), reverse=True):
        candidates[canonicalize_name(entry["name"])].append(entry)
    while True:
        needed = _follow(roots, candidates, values)
        if needed is not None:
            return needed


def _follow(
    roots: list[_Need], candidates: Mapping[str, list[dict[str, Any]]], values: MarkerValues
) -> list[dict[str, Any]] | None:
    """Return the first candidate of each package that is needed. If one does not fit, drop it and return None."""
    needed = {}
    seen = set()
    pending = list(roots)
    while pending:
        need = pending.pop()
        if need in seen:
            continue
        seen.add(need)

        versions = candidates[need.name]
        if not versions:
            raise ValueError(f"it has no version of {need.name} for Python {values['python_version']}")
        entry = versions[0]
        if len(versions) > 1 and not _fits(entry, need, values):
            versions.remove(entry)
            return None
        needed[need.name] = entry
        pending += _needs_of(entry, need.extras, values)
    return list(needed.values())


def _fits(entry: dict[str, Any], need: _Need, values: MarkerValues) -> bool:
    return allows(need.versions, entry["version"]) and _allows_python(entry.get("python-versions"), values)


def _needs_of(package: dict[str, Any], extras: Collection[str], values: MarkerValues) -> Iterator[_Need]:
    """Yield the dependencies of a table that has `dependencies`, and perhaps `extras`."""
    optional_names = set()
    for extra, requirements in get_table(package, "extras").items():
        if canonicalize_name(extra) in extras:
            optional_names |= normal_names(re.split(r"[^\w.-]", text)[0] for text in as_strings(requirements))

    for written_name, written in get_table(package, "dependencies").items():
        name = canonicalize_name(written_name)
        # A dependency is a list where it differs between platforms.
        for variant in written if isinstance(written, list) else [written]:
            table = {"version": variant} if isinstance(variant, str) else variant
            is_wanted = name in optional_names or not table.get("optional")
            if name != "python" and is_wanted and _applies_here(table, extras, values):
                yield _Need(name, table.get("version", "*"), frozenset(normal_names(table.get("extras", ()))))


def _applies_here(dependency: dict[str, Any], extras: Collection[str], values: MarkerValues) -> bool:
    if dependency.get("platform", values["sys_platform"]) != values["sys_platform"]:
        return False
    return _allows_python(dependency.get("python"), values) and marker_holds(dependency.get("markers"), values, extras)


def _allows_python(versions: str | None, values: MarkerValues) -> bool:
    # For Python, Poetry takes "3.11" for each 3.11.x.
    return allows(versions or "*", values["python_full_version"].rstrip("+")) or versions == values["python_version"]


def allows(versions: str, version: str) -> bool:
    """Tell whether a range as Poetry writes it, like "^1.2 || >=3,<4", has this version."""
    for alternative in re.split(r"\|\|?", versions):
        conditions = [_as_specifier(found["operator"], found["version"]) for found in _CONDITION.finditer(alternative)]
        if SpecifierSet(",".join(conditions)).contains(version, prereleases=True):
            return True
    return False


def _as_specifier(operator: str, version: str) -> str:
    if operator in ("", "=", "=="):
        return f"=={version}"
    if operator == "!=":
        return f"!={version}"

    version = version.removesuffix(".*")
    numbers = Version(version).release
    if operator == "~":
        fixed = numbers[:2]
    elif operator == "^":
        # All is fixed up to the first number that is not zero.
        first = next((index for index, number in enumerate(numbers) if number), len(numbers))
        fixed = numbers[: first + 1]
    else:
        return operator + version
    return f">={version},=={'.'.join(map(str, fixed))}.*"
