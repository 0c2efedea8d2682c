"""Guesses what a server needs and its plan does not give it. A guess only ever leads to a warning or a proposal."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxd.commandline.mcp_remote import read_mcp_remote
from boxd.model.hints import DataFile, Hint
from boxd.model.hosts import entry_for, parse_rule
from boxd.model.installer_variables import npm_installer_variables, python_installer_variables
from boxd.policy.addresses import host_in_variable, hosts_in
from boxd.policy.deciding import data_beside_code, find_hint
from boxd.policy.hosts import bounded
from boxd.policy.paths import PathPolicy, is_oversized, is_within, normalize, resolve
from boxd.policy.plan import Plan
from boxd.policy.project import relative_to
from boxd.policy.software_needs import KNOWN_NEED

# Every sandbox has these directories of its own.
_PROVIDED = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/etc/ssl/certs", "/boxd")
# The endings of files that a server usually writes.
_WRITTEN_FILE = re.compile(r"\.(db|sqlite3?|duckdb|log|jsonl)$")
# The names of options and variables whose path is usually written, and of those whose path is only read.
_WRITTEN_NAME = re.compile(r"(?i)(^|[-_])(out|output|logs?|cache|db|storage|memory|downloads?|state)($|[-_])")
_READ_NAME = re.compile(r"(?i)config|credential|cert|key")
_CREDENTIAL_NAME = re.compile(r"(?i)(^|_)(key|apikey|token|secret|password)$")
# What may stand before a path: an option, a quote and a scheme.
_BEFORE_A_PATH = re.compile(r"^(-[\w-]+=)?[\"']?(file://|sqlite:///)?")
_BETWEEN_PATHS = re.compile(r"\s*[,:;]\s*(?=/)")
_MAX_PATHS = 64
_MAX_PATHS_EXAMINED = 1000
_MAX_TEXT_LENGTH = 4096


@dataclass(frozen=True)
class NeededPath:
    """A host path that an argument or a variable names, and that the server cannot use as it seems to want."""

    # The variable's name, or None for an argument.
    variable: str | None
    path: str
    # What to mount: the path, or the directory of a file that is written.
    source: str
    writable: bool
    # Why no mount can give it, if none can.
    protection: str | None
    # Whether it does not exist and is not for the server to make either, and so is a mistake.
    is_missing: bool


@dataclass(frozen=True)
class Needs:
    """All that a server seems to need beyond its plan."""

    paths: list[NeededPath]
    # The hosts that it cannot reach, each with the reason why it seems to need it.
    hosts: dict[str, str]
    # The ports on which it waits for a login's callback, and that its plan does not offer.
    ports: list[int]
    # The name of a variable that seems to be the key to some service.
    credential: str | None
    # Whether its plan lets it reach no host at all.
    is_offline: bool
    hint: Hint
    data_beside_code: DataFile | None


@dataclass(frozen=True)
class _Setting:
    """An argument or a variable of a server, in which a path or a URL may stand."""

    text: str
    # The name of the option or the variable. It is empty for an argument that follows no option.
    label: str
    # None for an argument.
    variable: str | None = None


def find_needs(plan: Plan, paths: PathPolicy) -> Needs:
    """Guess from the server's arguments and variables, and from what boxd knows of it. This blocks."""
    hint = find_hint(plan.command, plan.session.image)
    settings = [*_variables(plan), *_arguments(plan)]
    credentials = (name for name in plan.env if _CREDENTIAL_NAME.search(name))
    own_port = login_port(plan)
    return Needs(
        paths=_needed_paths(plan, paths, settings, hint),
        hosts=_needed_hosts(plan, settings, hint),
        ports=[own_port] if own_port and own_port not in plan.session.ports else [],
        credential=next(credentials, None),
        is_offline=not (plan.session.network or plan.session.hosts),
        hint=hint,
        data_beside_code=data_beside_code(hint, plan.env),
    )


def login_port(plan: Plan) -> int | None:
    """Return the port on which a well-known server waits for a login's callback."""
    call = read_mcp_remote(plan.command) if plan.command else None
    if call:
        return call.callback_port(plan.env)
    hint = find_hint(plan.command, plan.session.image)
    for name in hint.port_variables:
        if name in plan.env:
            return int(plan.env[name]) if re.fullmatch(r"[0-9]{1,5}", plan.env[name]) else None
    return hint.port


def reaches(plan: Plan, entry: str) -> bool:
    """Return whether the plan lets its server reach all that an entry of a host list stands for."""
    return plan.session.network or bounded(parse_rule(entry), plan.session.hosts or ()) is not None


def _variables(plan: Plan) -> Iterator[_Setting]:
    # An index or a file of settings is for the installer, so the server needs no way to it. Both may read NETRC.
    for_installers = (python_installer_variables(plan.env) | npm_installer_variables(plan.env)).keys() - {"NETRC"}
    for name, value in plan.env.items():
        if name != "PATH" and name not in for_installers:
            yield _Setting(value, label=name, variable=name)


def _arguments(plan: Plan) -> Iterator[_Setting]:
    """Yield each word of the command line but for the program and its script."""
    argv = plan.command.argv if plan.command else ("", *plan.args)
    script_index = plan.command.script_index if plan.command else None
    for index in range(1, len(argv)):
        if index == script_index:
            continue
        word = argv[index]
        option = word if word.startswith("-") else argv[index - 1]
        label = option.partition("=")[0] if option.startswith("-") else ""
        yield _Setting(word, label)


def _needed_hosts(plan: Plan, settings: Sequence[_Setting], hint: Hint) -> dict[str, str]:
    reasons = dict.fromkeys(hint.hosts, KNOWN_NEED)
    for setting in settings:
        where = f"env.{setting.variable}" if setting.variable else "an argument"
        for entry in hosts_in(setting.text[:_MAX_TEXT_LENGTH]):
            reasons[entry] = f"{where} names it"
        bare_host = host_in_variable(setting.variable, plan.env) if setting.variable else None
        if bare_host:
            reasons[bare_host] = f"{where} names it"
    # A redirect URI names the server's own port, and no service of the host's.
    for port in filter(None, (login_port(plan), *plan.session.ports)):
        reasons.pop(entry_for("localhost", port), None)
    return {entry: reason for entry, reason in reasons.items() if not reaches(plan, entry)}


def _needed_paths(plan: Plan, paths: PathPolicy, settings: Sequence[_Setting], hint: Hint) -> list[NeededPath]:
    """Return one path for each mount that is missing."""
    by_mount: dict[tuple[str, bool], NeededPath] = {}
    named = ((setting, path) for setting in settings for path in paths_in(setting.text))
    for setting, path in itertools.islice(named, _MAX_PATHS_EXAMINED):
        if len(by_mount) >= _MAX_PATHS or is_oversized(path) or not _is_host_path(path, plan):
            continue
        is_for_writing = hint.writes or bool(_WRITTEN_NAME.search(setting.label))
        needed = _examine(plan, paths, path, setting.variable, is_for_writing=is_for_writing)
        if needed:
            by_mount.setdefault((needed.source, needed.writable), needed)
    return list(by_mount.values())


def paths_in(text: str) -> list[str]:
    """Return the absolute path that a text is, or the paths that it lists."""
    text = _BEFORE_A_PATH.sub("", text).rstrip("\"'")
    if not text.startswith("/") or "\n" in text or len(text) > _MAX_TEXT_LENGTH:
        return []
    if os.path.lexists(text):
        return [normalize(text)]
    return [normalize(part) for part in _BETWEEN_PATHS.split(text)]


def _is_host_path(path: str, plan: Plan) -> bool:
    """Tell a path on the host from a route such as /api/v1, and from a directory of the sandbox or its image."""
    top_directory = "/" + path.split("/")[1]
    if path == "/" or not os.path.isdir(top_directory):
        return False
    if plan.session.image and path == top_directory:
        return False
    return not any(is_within(path, provided) for provided in _PROVIDED)


def _examine(
    plan: Plan, paths: PathPolicy, path: str, variable: str | None, *, is_for_writing: bool
) -> NeededPath | None:
    """Return how the server would have to be given a host path, or None if it has the path already."""
    exists = os.path.exists(path)
    has_ending = bool(posixpath.splitext(path)[1])
    is_file = not os.path.isdir(path) if exists else has_ending
    # What a variable names and is not there yet is mostly a server's data.
    is_to_be_made = not exists and variable is not None and not _READ_NAME.search(variable)
    is_written_file = is_file and bool(_WRITTEN_FILE.search(path))
    writable = is_for_writing or is_to_be_made or is_written_file

    covering_mounts = [mount for mount in plan.session.mounts if is_within(path, mount.target)]
    if covering_mounts:
        # A mount that was made read-only on purpose is no surprise, unless the path is a file to be written.
        if covering_mounts[-1].writable or not (is_file and writable):
            return None
    elif plan.project and relative_to(plan.project.source, path) and not writable:
        return None

    # A file that is saved by a rename, or that has a journal beside it, needs its directory.
    needs_directory = is_file and (writable or not exists)
    source = posixpath.dirname(path) if needs_directory else path
    can_be_made = writable and os.path.isdir(posixpath.dirname(source))
    return NeededPath(
        variable=variable,
        path=path,
        source=source,
        writable=writable,
        protection=paths.protection(resolve(source), writable=writable),
        is_missing=not exists and not can_be_made,
    )
