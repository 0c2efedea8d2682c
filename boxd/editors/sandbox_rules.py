"""Reads VS Code's `sandbox` rules, which stand in an entry and at the top of its file."""

import itertools
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from boxd.diagnostics import NameWorkspace
from boxd.editors.document import ConfigEntry
from boxd.editors.fields import as_list, as_path, as_table, as_text
from boxd.editors.syntax import Node
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.hosts import Rule, parse_rule

SWITCH = "sandboxEnabled"
# `wrap` puts this before the switch's name. That turns VS Code's sandbox off, and tells `unwrap` to turn it on again.
PARKED = "beforeBoxd_"


class RuleViolationError(InvalidSpecError):
    """The entry would be given something that the rules in its file deny it."""


@dataclass(frozen=True)
class Domain:
    """One domain of the rules. Unlike an entry of a host list, it covers every port unless it names one."""

    rule: Rule
    port: int | None

    def overlaps(self, allowed: Rule) -> bool:
        """Tell whether a host list's entry would allow any connection that this domain covers."""
        if self.port is not None and self.port not in allowed.ports:
            return False
        if "*" in (self.rule.host, allowed.host):
            return True
        return self.rule.matches(allowed.host) or allowed.matches(self.rule.host)

    def __str__(self) -> str:
        return self.rule.host if self.port is None else f"{self.rule.host}:{self.port}"


@dataclass(frozen=True)
class SandboxRules:
    """What a VS Code file lets one server do. With no arguments, it restricts nothing."""

    # The paths that it is denied, which may hold wildcards.
    unreadable: list[str] = field(default_factory=list)
    unwritable: list[str] = field(default_factory=list)
    denied_hosts: list[Domain] = field(default_factory=list)
    # What the entry itself is granted.
    granted_paths: list[str] = field(default_factory=list)
    granted_hosts: list[Rule] = field(default_factory=list)
    # With VS Code's sandbox on, a server writes and reaches nothing but these. They are None with it off.
    only_paths: list[str] | None = None
    only_hosts: list[Rule] | None = None

    @property
    def denies_anything(self) -> bool:
        return bool(self.unreadable or self.unwritable or self.denied_hosts)

    def denied_path(self, path: str, *, writable: bool) -> str | None:
        """Return a denied path that a mount of `path` would give access to, in whole or in part."""
        patterns = list(self.unreadable)
        if writable:
            patterns += self.unwritable
        return next((pattern for pattern in patterns if _paths_overlap(pattern, path)), None)

    def denied_host(self, allowed: Rule) -> Domain | None:
        """Return a denied domain that this entry of a host list would give access to."""
        return next((denied for denied in self.denied_hosts if denied.overlaps(allowed)), None)

    def may_write(self, path: str) -> bool:
        """Tell whether the rules let the server write everywhere in this path."""
        if self.denied_path(path, writable=True):
            return False
        if self.only_paths is None:
            return True
        real_path = PurePosixPath(os.path.realpath(path))
        return any(real_path.is_relative_to(os.path.realpath(allowed)) for allowed in self.only_paths)

    def may_reach(self, wanted: Rule) -> bool:
        """Tell whether the rules let the server reach every host of this entry of a host list."""
        if self.denied_host(wanted):
            return False
        return self.only_hosts is None or any(rule.matches(wanted.host) for rule in self.only_hosts)

    def check_path(self, path: str, *, writable: bool) -> None:
        """Raise RuleViolationError if a mount of `path` would give access to a denied path."""
        denied = self.denied_path(path, writable=writable)
        if denied:
            raise RuleViolationError(
                f"sandbox: it needs {path} but denies {denied}, and a folder is given whole.",
                "Give it a folder that is apart from the denied path, or take out that rule.",
            )

    def check_host(self, allowed: Rule) -> None:
        """Raise RuleViolationError if this entry of a host list would give access to a denied domain."""
        denied = self.denied_host(allowed)
        if denied:
            raise RuleViolationError(
                f"sandbox: it allows {allowed} but denies {denied}, and a host list has no exceptions.",
                "List only the hosts that it may reach.",
            )


def is_sandbox_on(entry: ConfigEntry) -> bool:
    """Tell whether the entry switches on VS Code's own sandbox."""
    switch = entry.node.get(SWITCH)
    return switch is not None and bool(switch.scalar)


def read_rules(variables: Variables, cwd: str | None = None) -> SandboxRules:
    """Read the rules for `variables.entry`, whose server starts in `cwd`.

    The deny rules hold even for an entry whose sandbox is off, since its user would not expect boxd to give more.
    """
    entry = variables.entry
    own_block = _block_value(entry.node.get("sandbox"))
    all_blocks = [own_block, *(_block_value(node) for node in entry.file_sandboxes)]

    # A relative path starts where the server does. To be safe, a denied one also starts at the workspace.
    deny_bases = [folder for folder in (cwd, entry.workspace) if folder]
    allow_bases = deny_bases[:1]

    only_paths = None
    only_hosts = None
    if is_sandbox_on(entry):
        # Current versions ignore an allow rule at the top of the file, and earlier ones read no other. So such a rule
        # grants nothing, but what the entry seems to need may lie within it. VS Code also lets a server write its cwd.
        only_paths = _read_paths(all_blocks, "allowWrite", variables, allow_bases) + allow_bases
        only_hosts = [_parse_domain(text).rule for text in _read_list(all_blocks, "network", "allowedDomains")]

    return SandboxRules(
        unreadable=_read_paths(all_blocks, "denyRead", variables, deny_bases),
        unwritable=_read_paths(all_blocks, "denyWrite", variables, deny_bases),
        denied_hosts=[_parse_domain(text) for text in _read_list(all_blocks, "network", "deniedDomains")],
        granted_paths=_read_paths([own_block], "allowWrite", variables, allow_bases),
        granted_hosts=[_parse_host_rule(text) for text in _read_list([own_block], "network", "allowedDomains")],
        only_paths=only_paths,
        only_hosts=only_hosts,
    )


def _block_value(node: Node | None) -> Any:
    """Return one `sandbox` object as plain data, or None if there is none."""
    try:
        return node.value() if node else None
    except (ValueError, RecursionError) as error:
        raise InvalidSpecError(f"sandbox: it cannot be read: {error}.", "Correct that.") from None


def _read_list(blocks: list[Any], section: str, key: str) -> list[str]:
    """Return the values that all the `sandbox` objects list under `section` and `key`."""
    found = []
    for block in blocks:
        sections = as_table(block or {}, "sandbox")
        table = as_table(sections.get(section) or {}, f"sandbox.{section}")
        values = as_list(table.get(key) or [], key)
        found += [as_text(value, key) for value in values]
    return found


def _read_paths(blocks: list[Any], key: str, variables: Variables, bases: list[str]) -> list[str]:
    """Return the absolute paths of one filesystem rule. A relative path gives one result for each of the `bases`."""
    found = []
    for written in _read_list(blocks, "filesystem", key):
        path = as_path(variables.fill(written))
        if "${" in path:
            raise InvalidSpecError(f"{key}: only the editor knows {path}.", "Write the whole path.")

        if os.path.isabs(path):
            found.append(os.path.normpath(path))
        elif bases:
            found += [os.path.normpath(os.path.join(base, path)) for base in bases]
        else:
            raise InvalidSpecError(f"{key}: {path!r} depends on the folder that is open.", fixes=[NameWorkspace()])
    return list(dict.fromkeys(found))


def _parse_host_rule(text: str) -> Rule:
    try:
        return parse_rule(text)
    except ValueError as error:
        raise InvalidSpecError(f"sandbox.network: {error}.", "Correct it.") from None


def _parse_domain(text: str) -> Domain:
    has_port = re.search(r":\d+\s*$", text)
    if has_port:
        rule = _parse_host_rule(text)
        return Domain(rule, port=rule.ports[0])

    # A host list takes `localhost` only with a port, so one is added for parsing and then ignored.
    return Domain(_parse_host_rule(f"{text.strip()}:443"), port=None)


def _paths_overlap(pattern: str, path: str) -> bool:
    """Tell whether either path lies in the other, as they are written or with their links followed."""
    patterns = {pattern, os.path.realpath(pattern)}
    paths = {path, os.path.realpath(path)}
    return any(_leading_parts_match(*pair) for pair in itertools.product(patterns, paths))


def _leading_parts_match(pattern: str, path: str) -> bool:
    """Compare two paths part by part, as far as the shorter one goes."""
    for wanted, name in zip(PurePosixPath(pattern).parts, PurePosixPath(path).parts, strict=False):
        if "**" in wanted:
            return True
        if name != wanted and not fnmatchcase(name, wanted):
            return False
    return True
