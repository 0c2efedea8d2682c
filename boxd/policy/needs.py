"""What a server seems to need and its plan does not give it. These are guesses, so they only ever warn or propose."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxd.diagnostics import AddMount, GiveNetwork, Notice, NoticeCode
from boxd.model.hints import DataFile, Hint, hint_for
from boxd.model.hosts import parse_rule
from boxd.model.installer_variables import npm_installer_variables, python_installer_variables
from boxd.policy.addresses import hosts_in
from boxd.policy.hosts import bounded
from boxd.policy.paths import PathPolicy, directory_of, normal, resolve, within
from boxd.policy.plan import Plan
from boxd.policy.project import relative_to

# A sandbox has these of its own.
_PROVIDED = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/etc/ssl/certs", "/boxd")
_WRITTEN_FILE = re.compile(r"\.(db|sqlite3?|duckdb|log|jsonl)$")
_WRITTEN_NAME = re.compile(r"(?i)(^|[-_])(out|output|logs?|cache|db|storage|memory|downloads?|state)($|[-_])")
_READ_NAME = re.compile(r"(?i)config|credential|cert|key")
_CREDENTIAL = re.compile(r"(?i)(^|_)(key|apikey|token|secret|password)$")
_MAX_PATHS = 64


@dataclass(frozen=True)
class Unseen:
    """A host path that an argument or a variable names."""

    # The variable's name, or None for an argument.
    variable: str | None
    path: str
    # What to mount: the path, or the directory of a file that is written.
    source: str
    writable: bool
    # Why no mount can give it.
    protection: str | None
    # Whether it does not exist and is not one for the server to make, and so is a mistake.
    is_missing: bool

    @property
    def mount(self) -> str:
        return self.source + ":rw" * self.writable


@dataclass(frozen=True)
class Needs:
    paths: list[Unseen]
    # The hosts that it seems to need and cannot reach, each with why it seems so.
    hosts: dict[str, str]
    # A variable that seems to be the key to some service.
    credential: str | None
    is_offline: bool
    hint: Hint
    # Where it will try to keep data beside its own code.
    unplaced: DataFile | None


def find_needs(plan: Plan, paths: PathPolicy) -> Needs:
    argv = plan.command.argv if plan.command else ("", *plan.args)
    names = (*argv[:1], *(argv[2:3] if argv[1:2] == ("-m",) else ()), plan.session.image or "")
    hint = hint_for([plan.command.tool, *names] if plan.command and plan.command.tool else names)
    script = plan.command and plan.command.script_index
    # An index, or a file of settings, is the installer's business, and the server needs no way to it.
    for_installers = (python_installer_variables(plan.env) | npm_installer_variables(plan.env)).keys() - {"NETRC"}
    env = {name: value for name, value in plan.env.items() if name != "PATH" and name not in for_installers}
    # Each with its variable's name, if it is one, and the name of the option or the variable that gives it.
    texts: list[tuple[str | None, str, str]] = [(name, name, value) for name, value in env.items()]
    for at, word in enumerate(argv):
        if at and at != script:
            option = word if word.startswith("-") else argv[at - 1]
            texts.append((None, option.partition("=")[0] if option.startswith("-") else "", word))
    unseen: dict[str, Unseen] = {}
    for variable, label, text in texts:
        writes = hint.writes or bool(_WRITTEN_NAME.search(label))
        for path in _paths_in(text):
            if len(unseen) < _MAX_PATHS and (found := _unseen(plan, paths, variable, path, writes)):
                unseen.setdefault(found.mount, found)
    unplaced = None if hint.data and plan.env.get(hint.data.variable, "").startswith("/") else hint.data
    hosts = dict.fromkeys(hint.hosts, "it is known to need that")
    for variable, _, text in texts:
        hosts |= dict.fromkeys(hosts_in(text[:4096]), f"{f'env.{variable}' if variable else 'an argument'} names it")
    hosts = {entry: why for entry, why in hosts.items() if not reaches(plan, entry)}
    credential, is_offline = (
        next(filter(_CREDENTIAL.search, plan.env), None),
        not (plan.session.network or plan.session.hosts),
    )
    return Needs(list(unseen.values()), hosts, credential, is_offline, hint, unplaced)


def reaches(plan: Plan, entry: str) -> bool:
    return plan.session.network or bounded(parse_rule(entry), plan.session.hosts or ()) is not None


def warnings(needs: Needs, paths: PathPolicy) -> Iterator[Notice]:
    for each in needs.paths:
        yield _warning_of_a_path(each, paths)
    if needs.is_offline and needs.hint.hosts:
        message = "This server is known to need a network, and has none."
        yield Notice(NoticeCode.NEEDS_NETWORK, message, (GiveNetwork(tuple(needs.hint.hosts)),))
    if data := needs.unplaced:
        message = "This server keeps its data beside its own code, which is read-only."
        mount = AddMount(None, writable=True, variable=f"{data.variable}=DIR/{data.file}")
        yield Notice(NoticeCode.DATA_BESIDE_CODE, message, (mount,))


def _warning_of_a_path(unseen: Unseen, paths: PathPolicy) -> Notice:
    """A value of `env` is in no message, so one that is itself the path to mount is written $NAME."""
    if unseen.variable:
        subject = f"env.{unseen.variable} names a host path that"
    else:
        subject = f"{unseen.path} is a host path that"
    if unseen.protection:
        reason = "" if unseen.variable else f" ({unseen.protection})"
        advice = "Keep what it needs in a directory of its own, and mount that."
        return Notice(NoticeCode.PATH_PROTECTED, f"{subject} no server is given{reason}. {advice}")

    is_hidden = unseen.variable and unseen.source == unseen.path
    source = f"${unseen.variable}" if is_hidden else unseen.source
    if unseen.is_missing:
        mount = AddMount(source, writable=True, purpose="If the server makes it")
        return Notice(NoticeCode.PATH_MISSING, f"{subject} does not exist. Check that it is correct.", (mount,))

    new_root = None
    if not paths.under_a_root(resolve(unseen.source)):
        new_root = source if is_hidden and not os.path.isfile(unseen.source) else directory_of(unseen.source)
    mount = AddMount(source, unseen.writable, must_be_created=not os.path.exists(unseen.source), new_root=new_root)
    verb = "be able to write" if unseen.writable else "see"
    return Notice(NoticeCode.PATH_NOT_MOUNTED, f"{subject} the server will not {verb}.", (mount,))


def _paths_in(text: str) -> Sequence[str]:
    text = re.sub(r"^(-[\w-]+=)?[\"']?(file://|sqlite:///)?", "", text).rstrip("\"'")
    if not text.startswith("/") or "\n" in text or len(text) > 4096:
        return ()
    parts = re.split(r"\s*[,:;]\s*(?=/)", text)
    return [normal(part) for part in ([text] if os.path.lexists(text) else parts)]


def _unseen(plan: Plan, paths: PathPolicy, variable: str | None, path: str, writes: bool) -> Unseen | None:
    top = "/" + path.split("/")[1]
    # Anything else is no host path: a route such as /api/v1, or a directory of the image's.
    if path == "/" or not os.path.isdir(top) or (plan.session.image and path == top):
        return None
    if any(within(path, provided) for provided in _PROVIDED):
        return None
    exists = os.path.exists(path)
    is_file = not os.path.isdir(path) if exists else bool(posixpath.splitext(path)[1])
    # What a variable names and is not there yet is mostly a server's data.
    is_to_be_made = not exists and variable is not None and not _READ_NAME.search(variable)
    writable = writes or is_to_be_made or (is_file and bool(_WRITTEN_FILE.search(path)))
    # A file that is saved by a rename, or that has a journal beside it, needs its directory.
    source = posixpath.dirname(path) if is_file and (writable or not exists) else path
    if mounted := [mount for mount in plan.session.mounts if within(path, mount.target)]:
        # A mount that was made read-only on purpose is no surprise, unless the path is a file to be written.
        if mounted[-1].writable or not (is_file and writable):
            return None
    elif plan.project and relative_to(plan.project.source, path) and not writable:
        return None
    is_missing = not exists and not (writable and os.path.isdir(posixpath.dirname(source)))
    return Unseen(variable, path, source, writable, paths.protection(resolve(source), writable=writable), is_missing)
