"""Brings an entry that is wrapped already into line with its file's `sandbox` rules.

Its user may have added options since, so only what the rules deny is taken out.
"""

import itertools
import json
import os
from dataclasses import dataclass, field
from typing import Any

from boxd.cli.grants import check_against_rules
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.entry import read_local_fields
from boxd.editors.fields import as_path
from boxd.editors.rewrite import Edit, park_sandbox_switch, wrapper_words
from boxd.editors.sandbox_rules import SWITCH, SandboxRules, is_sandbox_on, read_rules
from boxd.editors.syntax import Node
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.hosts import parse_rule
from boxd.model.raw import split_mount

# The options of `boxd run` that have a say in which files and hosts a server gets.
_OPTIONS = ("--mount", "--network", "--host-path", "--cwd", "--profile", "--image")


@dataclass
class Mending:
    """The changes to one entry, and a sentence for each."""

    edits: list[Edit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Option:
    """An option with its value, and where they stand in the file."""

    name: str
    value: str
    start: int
    # Where its last word ends, and where the next word starts.
    end: int
    next_start: int

    def changed_to(self, value: str) -> Edit:
        return self.start, self.end, f"{json.dumps(self.name)}, {json.dumps(value, ensure_ascii=False)}"

    def removed(self) -> Edit:
        return self.start, self.next_start, ""


def mend(text: str, variables: Variables, fields: dict[str, Any]) -> Mending:
    """`fields` are the entry's. Raises if the rules deny something that its command cannot do without."""
    entry = variables.entry
    words = wrapper_words(entry)
    mending = Mending()
    if not words:
        if is_sandbox_on(entry):
            raise InvalidSpecError("VS Code's sandbox keeps it from boxd's socket.", f"Remove its {SWITCH}.")
        return mending
    if is_sandbox_on(entry):
        mending.edits += park_sandbox_switch(text, entry)
        mending.notes.append("VS Code's own sandbox is turned off, since it keeps the entry from boxd's socket.")
    if not read_rules(variables).denies_anything:
        return mending

    command, *args = fields["args"][len(words) :]
    reading = read_local_fields(fields | {"command": command, "args": args}, variables)
    box = reading.spec["box"]
    hosts: list[str] = []
    for option in _options(words):
        value = variables.fill(option.value)
        path = os.path.normpath(os.path.join(reading.directory or "/", as_path(value)))
        if option.name == "--mount":
            box["mounts"] = [*box.get("mounts", ()), *_mend_mount(option, path, reading.rules, mending)]
        elif option.name == "--network":
            hosts += _mend_network(option, value, reading.rules, mending)
            box["network"] = next((word for word in hosts if word in ("on", "off")), hosts)
        elif option.name == "--cwd":
            reading.spec["cwd"] = path
        elif option.name == "--host-path":
            box["host_path"] = path
        else:
            box[option.name.removeprefix("--")] = value
    if any(word.scalar == "--rw" for word in words):
        box["host_path_mode"] = "rw"
    check_against_rules("mended", spec_with_absolute_paths(reading), reading.rules)
    return mending


def _options(words: list[Node]) -> list[_Option]:
    """`words` end with `--`, so every option has a word after it."""
    found = []
    for index, (word, following) in enumerate(itertools.pairwise(words)):
        name, equals, value = str(word.scalar).partition("=")
        if name in _OPTIONS and equals:
            found.append(_Option(name, value, word.start, word.end, following.start))
        elif name in _OPTIONS and index + 2 < len(words):
            found.append(_Option(name, str(following.scalar), word.start, following.end, words[index + 2].start))
    return found


def _mend_mount(option: _Option, mount: str, rules: SandboxRules, mending: Mending) -> list[str]:
    """Gives what is left of the mount."""
    path, mode = split_mount(mount)
    denied = rules.denied_path(path, writable=False)
    if denied:
        mending.edits.append(option.removed())
        mending.notes.append(f"It loses {path}, since its `sandbox` rules deny {denied}.")
        return []
    denied = rules.denied_path(path, writable=mode == "rw")
    if denied:
        mending.edits.append(option.changed_to(split_mount(option.value)[0]))
        mending.notes.append(f"It can only read {path}, since its `sandbox` rules deny writing {denied}.")
        return [path]
    return [mount]


def _mend_network(option: _Option, value: str, rules: SandboxRules, mending: Mending) -> list[str]:
    """Gives the hosts that are left, or else the setting."""
    listed = [word.strip() for word in value.split(",") if word.strip() != "deny"]
    denied = [word for word in listed if _is_denied(word, rules)]
    left = [word for word in listed if word not in denied]
    if denied:
        mending.edits.append(option.changed_to(",".join(left) or "deny"))
        mending.notes.append(f"It loses --network {','.join(denied)}, which takes in a domain that its rules deny.")
    return left


def _is_denied(word: str, rules: SandboxRules) -> bool:
    if word in ("on", "off"):
        return word == "on" and bool(rules.denied_hosts)
    try:
        return rules.denied_host(parse_rule(word)) is not None
    except ValueError as error:
        raise InvalidSpecError(f"--network: {error}.", "Correct it.") from None
