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
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.hosts import Rule, parse_rule

SWITCH = "sandboxEnabled"
# `wrap` puts this before the switch's name. That turns VS Code's sandbox off, and tells `unwrap` to turn it on again.
PARKED = "beforeBoxd_"


class RuleViolationError(InvalidSpecError):
    """The entry would be given something that its file denies it."""


@dataclass(frozen=True)
class Domain:
    """One domain of the rules. Unlike an entry of a host list, it covers every port unless it names one."""

    rule: Rule
    port: int | None

    def overlaps(self, allowed: Rule) -> bool:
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

    # Paths, which may hold wildcards.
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
        """The denied path that a mount of `path` would give, in whole or in part."""
        denied = self.unreadable + self.unwritable if writable else self.unreadable
        return next((pattern for pattern in denied if _overlap(pattern, path)), None)

    def denied_host(self, allowed: Rule) -> Domain | None:
        return next((denied for denied in self.denied_hosts if denied.overlaps(allowed)), None)

    def may_write(self, path: str) -> bool:
        if self.denied_path(path, writable=True):
            return False
        real = PurePosixPath(os.path.realpath(path))
        return self.only_paths is None or any(real.is_relative_to(os.path.realpath(each)) for each in self.only_paths)

    def may_reach(self, wanted: Rule) -> bool:
        if self.denied_host(wanted):
            return False
        return self.only_hosts is None or any(rule.matches(wanted.host) for rule in self.only_hosts)

    def check_path(self, path: str, *, writable: bool) -> None:
        denied = self.denied_path(path, writable=writable)
        if denied:
            raise RuleViolationError(
                f"sandbox: it needs {path} but denies {denied}, and a folder is given whole.",
                "Give it a folder that is apart from the denied path, or take out that rule.",
            )

    def check_host(self, allowed: Rule) -> None:
        denied = self.denied_host(allowed)
        if denied:
            raise RuleViolationError(
                f"sandbox: it allows {allowed} but denies {denied}, and a host list has no exceptions.",
                "List only the hosts that it may reach.",
            )


def is_sandbox_on(entry: ConfigEntry) -> bool:
    switch = entry.node.get(SWITCH)
    return switch is not None and bool(switch.scalar)


def read_rules(variables: Variables, cwd: str | None = None) -> SandboxRules:
    """The deny rules hold even for an entry whose sandbox is off, since its user would not expect boxd to give more."""
    entry = variables.entry
    try:
        own, *shared = [node.value() if node else None for node in (entry.node.get("sandbox"), *entry.file_sandboxes)]
    except (ValueError, RecursionError) as error:
        raise InvalidSpecError(f"sandbox: it cannot be read: {error}.", "Correct that.") from None
    blocks = [own, *shared]
    # A relative path starts where the server does. A denied one is taken from the workspace too, to be safe.
    bases = list(dict.fromkeys(filter(None, [cwd, entry.workspace])))
    only_paths = None
    only_hosts = None
    if is_sandbox_on(entry):
        # Current versions ignore an allow rule at the top of the file, and earlier ones read no other. So such a rule
        # grants nothing, but what the entry seems to need may lie within it. VS Code also lets a server write its cwd.
        only_paths = _paths(blocks, "allowWrite", variables, bases[:1]) + bases[:1]
        only_hosts = [_host(text).rule for text in _listed(blocks, "network", "allowedDomains")]
    return SandboxRules(
        unreadable=_paths(blocks, "denyRead", variables, bases),
        unwritable=_paths(blocks, "denyWrite", variables, bases),
        denied_hosts=[_host(text) for text in _listed(blocks, "network", "deniedDomains")],
        granted_paths=_paths([own], "allowWrite", variables, bases[:1]),
        granted_hosts=[_rule(text) for text in _listed([own], "network", "allowedDomains")],
        only_paths=only_paths,
        only_hosts=only_hosts,
    )


def _listed(blocks: list[Any], section: str, key: str) -> list[str]:
    found: list[str] = []
    for block in filter(None, blocks):
        table = as_table(as_table(block, "sandbox").get(section) or {}, f"sandbox.{section}")
        found += [as_text(value, key) for value in as_list(table.get(key) or [], key)]
    return found


def _paths(blocks: list[Any], key: str, variables: Variables, bases: list[str]) -> list[str]:
    found = []
    for written in _listed(blocks, "filesystem", key):
        path = as_path(variables.fill(written))
        if "${" in path:
            raise InvalidSpecError(f"{key}: only the editor knows {path}.", "Write the whole path.")
        if not bases and not os.path.isabs(path):
            raise InvalidSpecError(f"{key}: {path!r} depends on the folder that is open.", fixes=[NameWorkspace()])
        found += [os.path.normpath(os.path.join(base, path)) for base in bases or ["/"]]
    return list(dict.fromkeys(found))


def _rule(text: str) -> Rule:
    try:
        return parse_rule(text)
    except ValueError as error:
        raise InvalidSpecError(f"sandbox.network: {error}.", "Correct it.") from None


def _host(text: str) -> Domain:
    if re.search(r":\d+\s*$", text):
        rule = _rule(text)
        return Domain(rule, rule.ports[0])
    return Domain(_rule(f"{text.strip()}:443"), None)  # A host list takes `localhost` only with a port.


def _overlap(pattern: str, path: str) -> bool:
    """Whether either lies in the other, as they are written or with their links followed."""
    spellings = itertools.product({pattern, os.path.realpath(pattern)}, {path, os.path.realpath(path)})
    return any(_start_alike(*pair) for pair in spellings)


def _start_alike(pattern: str, path: str) -> bool:
    for wanted, name in zip(PurePosixPath(pattern).parts, PurePosixPath(path).parts, strict=False):
        if "**" in wanted:
            return True
        if name != wanted and not fnmatchcase(name, wanted):
            return False
    return True
