"""Brings an entry that is wrapped already into line with its file's `sandbox` rules.

Its user may have added options since, so only what the rules deny is taken out.
"""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from boxd.cli.editor_files.grants import check_against_rules
from boxd.cli.editor_files.labels import replacing_server
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.entry import Reading, read_local_fields
from boxd.editors.fields import as_path
from boxd.editors.rewrite import Edit, park_sandbox_switch, wrapper_words
from boxd.editors.sandbox_rules import SWITCH, SandboxRules, is_sandbox_on, read_rules
from boxd.editors.syntax import Node
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.hosts import parse_rule
from boxd.model.raw import split_mount

# The options of `boxd run` that have a say in which files and hosts a server gets.
_ACCESS_OPTIONS = ("--mount", "--network", "--host-path", "--cwd", "--profile", "--image")


@dataclass
class Mending:
    """The changes to one entry, and a sentence for each."""

    edits: list[Edit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _WrittenOption:
    """An option of `boxd run` with its value, and where the two stand in the file's text."""

    name: str
    value: str
    # Where its first word starts, where its last word ends, and where the next word starts.
    start: int
    end: int
    next_start: int

    def changed_to(self, value: str) -> Edit:
        return Edit(self.start, self.end, f"{json.dumps(self.name)}, {json.dumps(value, ensure_ascii=False)}")

    def removed(self) -> Edit:
        return Edit(self.start, self.next_start, "")


def mend(text: str, variables: Variables, fields: dict[str, Any]) -> Mending:
    """Return the changes that a wrapped entry needs, from the file's text and the entry's fields.

    Raises if the rules deny something that its command cannot do without.
    """
    entry = variables.entry
    words = wrapper_words(entry)
    mending = Mending()
    if not words:  # It runs a saved server by its name, and so has no options.
        if is_sandbox_on(entry):
            raise InvalidSpecError("VS Code's sandbox keeps it from boxd's socket.", f"Remove its {SWITCH}.")
        return mending

    if is_sandbox_on(entry):
        mending.edits += park_sandbox_switch(text, entry)
        mending.notes.append("VS Code's own sandbox is turned off, since it keeps the entry from boxd's socket.")

    rules = read_rules(variables)
    if replacing_server(entry):
        if rules.denied_hosts:
            raise InvalidSpecError(
                "Its `sandbox` rules deny hosts, and no sandbox holds a remote server.", "Unwrap it, and wrap it again."
            )
    elif rules.denies_anything:
        command, *args = fields["args"][len(words) :]
        reading = read_local_fields(fields | {"command": command, "args": args}, variables)
        _mend_options(words, reading, mending)
        check_against_rules("mended", spec_with_absolute_paths(reading), reading.rules)
    return mending


def _mend_options(words: list[Node], reading: Reading, mending: Mending) -> None:
    """Take what the rules deny out of the options, and put what is left into the spec of `reading`."""
    box = reading.spec["box"]
    network: list[str] = []
    lost_paths = []
    for option in _find_options(words):
        value = reading.variables.fill(option.value)
        path = os.path.normpath(os.path.join(reading.directory or "/", as_path(value)))
        if option.name == "--mount":
            kept = _mend_mount(option, path, reading.rules, mending)
            box["mounts"] = [*box.get("mounts", ()), *kept]
            if not kept:
                lost_paths.append(split_mount(path)[0])
        elif option.name == "--cwd" and path in lost_paths:
            mending.edits.append(option.removed())
        elif option.name == "--network":
            network += _mend_network(option, value, reading.rules, mending)
            settings = [word for word in network if word in ("on", "off")]
            box["network"] = settings[0] if settings else network
        elif option.name == "--cwd":
            reading.spec["cwd"] = path
        elif option.name == "--host-path":
            box["host_path"] = path
        else:
            box[option.name.removeprefix("--")] = value

    if any(word.scalar == "--rw" for word in words):
        box["host_path_mode"] = "rw"


def _find_options(words: list[Node]) -> list[_WrittenOption]:
    """Return the options that give access, written as `--name=value` or as two words. The last word is `--`."""
    options = []
    for index, word in enumerate(words[:-1]):
        name, equals, value = str(word.scalar).partition("=")
        if name not in _ACCESS_OPTIONS:
            continue

        following = words[index + 1]
        if equals:
            options.append(_WrittenOption(name, value, word.start, word.end, following.start))
        elif index + 2 < len(words):
            next_start = words[index + 2].start
            options.append(_WrittenOption(name, str(following.scalar), word.start, following.end, next_start))
    return options


def _mend_mount(option: _WrittenOption, mount: str, rules: SandboxRules, mending: Mending) -> list[str]:
    """Take away a denied mount, or make it read-only. Return what is left of it."""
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


def _mend_network(option: _WrittenOption, value: str, rules: SandboxRules, mending: Mending) -> list[str]:
    """Take the denied values out of a --network option, and return those that are left."""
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
