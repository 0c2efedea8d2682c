"""Reads how the packages of a Node project relate: which are in its workspace, and what each depends on."""

import json
import posixpath
from typing import Any

import yaml

from boxd.provision.install.manifests import Manifests, as_strings, directory_and_parents, get_table

PNPM_WORKSPACE = "pnpm-workspace.yaml"
DEPENDENCY_KINDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")

_LOCAL_DEPENDENCY_PREFIXES = ("file:", "./", "../", "/")
# pnpm and Yarn have these too, and npm refuses them.
_LINK_PREFIXES = ("link:", "portal:")
# What to look for in a package.json, best first: a workspace, any kind of dependencies, and any content at all.
_PACKAGE_MARKS = (b'"workspaces"', b'ependencies"', b"{")
_MAX_SETTINGS_BYTES = 256 * 1024


def find_npm_root(manifests: Manifests, start: str) -> str | None:
    """Return the root of the workspace around `start`, or else the nearest package, preferably with dependencies."""
    contents = {}
    for directory in directory_and_parents(start):
        contents[directory] = manifests.peek(f"{directory}/package.json") or b""

    for mark in _PACKAGE_MARKS:
        for directory, content in contents.items():
            if mark in content:
                return directory
    return None


def find_root(manifests: Manifests, start: str) -> str | None:
    """Return the directory in which the dependencies of `start` are installed, which may be a workspace of pnpm's."""
    package = find_npm_root(manifests, start)
    for directory in directory_and_parents(start):
        if manifests.exists(directory, PNPM_WORKSPACE):
            is_inside = package in (None, directory) or package in pnpm_members(manifests, directory)
            return directory if is_inside else package
    return package


def dependencies(package: dict[str, Any]) -> dict[str, Any]:
    """Return the dependencies of every kind in a parsed package.json."""
    found: dict[str, Any] = {}
    for kind in DEPENDENCY_KINDS:
        found |= get_table(package, kind)
    return found


def npm_members(manifests: Manifests, directory: str, package: dict[str, Any]) -> list[str]:
    """Return the paths that the `workspaces` of a parsed package.json match."""
    # `workspaces` is a list of patterns, or a table that has that list under `packages`.
    patterns = get_table(package, "workspaces").get("packages", package.get("workspaces"))
    paths = []
    for pattern in as_strings(patterns):
        paths += manifests.glob(directory, pattern)
    return paths


def pnpm_members(manifests: Manifests, directory: str) -> list[str]:
    """Return the directories of the packages that the pnpm-workspace.yaml in a directory lists."""
    listed = set()
    excluded = set()
    for pattern in as_strings(peek_yaml(manifests, directory, PNPM_WORKSPACE).get("packages")):
        if pattern.startswith("!"):
            excluded.update(manifests.glob(directory, pattern.removeprefix("!")))
        else:
            listed.update(manifests.glob(directory, pattern))
    return sorted(path for path in listed - excluded if manifests.exists(path, "package.json"))


def local_dependencies(manifests: Manifests, directory: str, package: dict[str, Any]) -> list[str]:
    """Return the paths of the directories and the archives that a parsed package.json depends on."""
    paths = []
    for source in dependencies(package).values():
        if isinstance(source, str) and source.startswith(_LOCAL_DEPENDENCY_PREFIXES + _LINK_PREFIXES):
            written_path = source.partition(":")[2] if source.startswith(("file:", *_LINK_PREFIXES)) else source
            paths.append(manifests.resolve_path(directory, written_path, f"{directory}/package.json"))
    return paths


def peek_package(manifests: Manifests, directory: str) -> dict[str, Any]:
    """Parse a package.json without recording it. One that is missing or broken gives an empty table."""
    try:
        return get_table(json.loads(manifests.peek(f"{directory}/package.json") or b"{}"))
    except (ValueError, RecursionError):
        return {}


def peek_yaml(manifests: Manifests, directory: str, name: str) -> dict[str, Any]:
    """Parse a YAML file of settings without recording it. A missing file gives an empty table."""
    path = posixpath.normpath(f"{directory}/{name}")
    content = manifests.peek(path) or b""
    if len(content) > _MAX_SETTINGS_BYTES:
        raise manifests.invalid(path, f"is larger than {_MAX_SETTINGS_BYTES // 1024} KB")
    try:
        return get_table(yaml.safe_load(content))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise manifests.invalid(path, f"is not valid YAML: {' '.join(str(error).split())}") from None
