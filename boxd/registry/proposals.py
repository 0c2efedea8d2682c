"""Works out which grants an entry of an editor's file needs, for `boxd import`, `wrap` and `add`.

A proposal is data, and grants nothing. The CLI words it, asks the user, and makes the changes.
"""

import glob
import os
import shlex
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from boxd.commandline.absolute_paths import written_mounts
from boxd.editors.sandbox_rules import Domain, SandboxRules
from boxd.errors import BoxdError, InvalidRequestError
from boxd.model.base import AbsolutePath, Model, Text
from boxd.model.hosts import parse_rule
from boxd.model.raw import check_name
from boxd.model.server import parse_spec
from boxd.policy.needs import NeededPath, reaches
from boxd.policy.paths import PathPolicy, directory_of, is_within, resolve
from boxd.policy.software_needs import NeededSoftware
from boxd.policy.worktrees import missing_git_directory
from boxd.provision.lookup import MAX_DEPENDENCIES
from boxd.registry.previews import PlannedEntry, Previewer, network_of_docker_line
from boxd.registry.software_proposals import has_own_image

NOT_LOOKED_UP = "Its dependencies could not be looked up, so it may need a browser or a package that is not proposed."

_GIT_VARIABLES = ("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL")
_SAMPLE_ENDINGS = (".example", ".sample", ".template", ".dist")


def _parse_domain(text: str) -> Domain:
    """Read HOST or HOST:PORT. Without a port it covers every port."""
    has_port = ":" in text
    # A host list takes `localhost` only with a port.
    rule = parse_rule(text if has_port else f"{text}:443")
    return Domain(rule, rule.ports[0] if has_port else None)


_HostEntry = Annotated[str, AfterValidator(lambda text: str(parse_rule(text)))]
_DomainEntry = Annotated[str, AfterValidator(lambda text: str(_parse_domain(text)))]


class EntryRules(Model):
    """The `sandbox` rules of an entry, as JSON. The defaults restrict nothing."""

    unreadable: list[AbsolutePath] = Field(default_factory=list)
    unwritable: list[AbsolutePath] = Field(default_factory=list)
    denied_hosts: list[_DomainEntry] = Field(default_factory=list)
    granted_hosts: list[_HostEntry] = Field(default_factory=list)
    only_paths: list[AbsolutePath] | None = None
    only_hosts: list[_HostEntry] | None = None

    @classmethod
    def from_rules(cls, rules: SandboxRules) -> "EntryRules":
        """Return the rules in this form, unchecked. Whoever receives them checks them."""
        return cls.model_construct(
            unreadable=rules.unreadable,
            unwritable=rules.unwritable,
            denied_hosts=[str(domain) for domain in rules.denied_hosts],
            granted_hosts=[str(rule) for rule in rules.granted_hosts],
            only_paths=rules.only_paths,
            only_hosts=None if rules.only_hosts is None else [str(rule) for rule in rules.only_hosts],
        )

    def to_rules(self) -> SandboxRules:
        return SandboxRules(
            unreadable=self.unreadable,
            unwritable=self.unwritable,
            denied_hosts=[_parse_domain(text) for text in self.denied_hosts],
            granted_hosts=[parse_rule(text) for text in self.granted_hosts],
            only_paths=self.only_paths,
            only_hosts=None if self.only_hosts is None else [parse_rule(text) for text in self.only_hosts],
        )


class ProposalRequest(Model):
    """A local entry that a client has read from its user's file."""

    name: Text
    spec: dict[str, Any]
    rules: EntryRules = Field(default_factory=EntryRules)
    # Where the server is to keep its data, if it would keep that beside its own code.
    data_directory: AbsolutePath
    # The folder in which its client starts it.
    folder: AbsolutePath | None = None
    # Whether the entry is meant for that folder alone, as one in a project's own file is.
    belongs_to_folder: bool = False
    # What the index says that its package depends on.
    dependencies: list[Text] = Field(default_factory=list, max_length=MAX_DEPENDENCIES)
    # Whether it has never run, and so has no data yet.
    is_new: bool = False
    # Only check the spec against the rules, and propose nothing.
    check_only: bool = False


@dataclass(frozen=True)
class PathAccess:
    """A host path that a server reads, or also writes."""

    path: str
    # The same, with its links followed.
    resolved: str
    writable: bool


@dataclass(frozen=True)
class GitIdentityRequest:
    """The server makes commits, and so needs the user's name and address, which only the client can look up."""

    # The repository whose settings count.
    directory: str
    # The variables that the entry does not set itself.
    variables: list[str]


@dataclass
class Proposal:
    """What an entry has, and what it should be granted."""

    # What it has without any grant.
    given_mounts: list[PathAccess] = field(default_factory=list)
    given_hosts: list[str] = field(default_factory=list)
    has_whole_network: bool = False

    # The directories to create and the mount roots to add.
    directories: list[str] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)
    # The project and the mounts that it asks for itself, and that it gets only with those roots.
    blocked_project: str | None = None
    blocked_mounts: list[PathAccess] = field(default_factory=list)

    # What to add to its spec. Each host comes with the reason for it.
    mounts: list[PathAccess] = field(default_factory=list)
    hosts: dict[str, str] = field(default_factory=dict)
    ports: list[int] = field(default_factory=list)
    host_path: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    git_identity: GitIdentityRequest | None = None
    # The folder to work in, which is among the mounts.
    cwd: str | None = None
    # The software that it lacks, and the `box` options that give all of it.
    software: list[NeededSoftware] = field(default_factory=list)
    software_options: dict[str, Any] = field(default_factory=dict)
    # Whether it is a published package that boxd does not know, whose `dependencies` could add to this proposal.
    needs_lookup: bool = False

    # The writable mounts to take out of its spec, since they do not exist yet. They are among `mounts` instead.
    deferred_mounts: list[str] = field(default_factory=list)
    # Whether its spec must say "deny", since the profile's network is wider than its rules.
    must_deny_network: bool = False
    # Whether it has no network and chose none itself. With "deny", each host that it asks for is then logged.
    should_deny_network: bool = False
    # Whether it reaches no host even with the grants.
    is_offline: bool = False

    # Why it cannot do its job under any grant.
    obstacle: str | None = None
    # What no grant can mend, and what else a user should know.
    notes: list[str] = field(default_factory=list)


def propose(previewer: Previewer, request: ProposalRequest) -> Proposal:
    """Return the grants that an entry needs. Raises if it would be refused under any mount root. This blocks."""
    name = check_name(request.name)
    spec = request.spec
    if parse_spec(spec).url or not isinstance(spec.get("box"), dict):
        raise InvalidRequestError("spec: it must have a `box`, and no `url`.", "Send the spec of a local server.")

    rules = request.rules.to_rules()
    if request.check_only:
        previewer.check_entry(name, spec, rules)
        return Proposal()

    deferred = _mounts_to_create(spec, previewer.paths())
    planned = previewer.plan_entry(name, _without_mounts(spec, deferred), rules, assume_roots=True)
    proposal = _ProposalBuilder(previewer, planned, rules, deferred).build(request)
    proposal.must_deny_network = "network" in planned.spec["box"] and "network" not in spec["box"]
    return proposal


def _mounts_to_create(spec: dict[str, Any], paths: PathPolicy) -> list[str]:
    """Return the spec's writable mounts that do not exist yet. No plan can be made with them."""
    missing = [path for path, mode in written_mounts(spec) if mode == "rw" and not os.path.lexists(path)]
    return [path for path in missing if not paths.protection(resolve(path), writable=True)]


def _without_mounts(spec: dict[str, Any], writable_paths: list[str]) -> dict[str, Any]:
    if not writable_paths:
        return spec
    unwanted = [f"{path}:rw" for path in writable_paths]
    mounts = [mount for mount in spec["box"]["mounts"] if mount not in unwanted]
    return spec | {"box": spec["box"] | {"mounts": mounts}}


class _ProposalBuilder:
    """Turns what a planned entry seems to need into grants, as far as its rules and its profile allow them."""

    def __init__(self, previewer: Previewer, planned: PlannedEntry, rules: SandboxRules, deferred: list[str]) -> None:
        self._previewer = previewer
        self._planned = planned
        self._spec = planned.spec
        self._plan = planned.plan
        self._needs = planned.needs
        self._rules = rules
        self._proposal = Proposal(roots=list(planned.new_roots), deferred_mounts=deferred)
        # Whether each path that is to be mounted is written.
        self._wanted_mounts = dict.fromkeys(deferred, True)

    def build(self, request: ProposalRequest) -> Proposal:
        self._describe_plan()
        for needed in self._needs.paths:
            self._want_path(needed)
        self._want_folder(request.folder, belongs_to_folder=request.belongs_to_folder)
        self._want_data_directory(request.data_directory, is_new=request.is_new)
        self._grant_mounts()
        self._grant_git_directories()
        self._grant_software(request.dependencies)
        if self._needs.hint.git_identity:
            self._request_git_identity()
        self._grant_hosts()
        self._grant_ports()

        credential = self._needs.credential
        if self._proposal.is_offline and credential and not self._needs.hosts:
            self._note(f"env.{credential} seems to be the key to a service, whose host is not known.")
        if self._needs.hint.note:
            self._note(self._needs.hint.note)
        return self._proposal

    def _note(self, text: str, *, is_obstacle: bool = False) -> None:
        self._proposal.notes.append(text)
        if is_obstacle:
            self._proposal.obstacle = text

    def _describe_plan(self) -> None:
        proposal = self._proposal
        session = self._plan.session
        if self._plan.project and not self._plan.project.bundle and proposal.roots:
            proposal.blocked_project = self._plan.project.source.written
        for mount in session.mounts:
            access = PathAccess(mount.source.written, mount.source.resolved, mount.writable)
            if any(is_within(access.resolved, root) for root in proposal.roots):
                proposal.blocked_mounts.append(access)
            else:
                proposal.given_mounts.append(access)
        proposal.has_whole_network = session.network
        proposal.given_hosts = [str(rule) for rule in session.hosts or ()]

    def _want_path(self, needed: NeededPath) -> None:
        """Plan to mount as much of a guessed path as the policy and the rules allow."""
        source = needed.source
        if needed.protection:
            self._note(f"It is never given {source}: {needed.protection}.", is_obstacle=self._needs.hint.writes)
            return
        if needed.is_missing:
            self._note(f"{needed.path} does not exist, so it is not given.")
            return

        denied = self._rules.denied_path(source, writable=False)
        if denied:
            # If only a part of the folder is denied, the editor's sandbox gives the server the rest. It then does a
            # job there that it could not do here.
            is_partly_denied = resolve(denied.removesuffix("/**")).count("/") > resolve(source).count("/")
            note = f"It is not given {source}, since its `sandbox` rules deny {denied}."
            self._note(note, is_obstacle=is_partly_denied)
            return

        writable = needed.writable and self._rules.may_write(source)
        if needed.writable and not writable:
            self._note(f"Its `sandbox` rules do not let it write all of {source}, so it writes none.")
        if writable:
            self._wanted_mounts[source] = True
        elif os.path.exists(source):
            self._wanted_mounts.setdefault(source, False)

    def _is_published(self) -> bool:
        """Tell whether the server is a package from an index, and so has no project to work in."""
        command = self._plan.command
        return bool(command and command.tool) and self._plan.project is None and not has_own_image(self._spec)

    def _want_folder(self, folder: str | None, *, belongs_to_folder: bool) -> None:
        """Plan to give a published server the folder that its client starts it in, if it seems to work on that.

        Without the folder such a server starts all the same, and answers as if the project were empty.
        """
        hint = self._needs.hint
        may_need_it = bool(hint.folder) if hint.names else belongs_to_folder
        # A server whose arguments say which paths to work on needs no others.
        has_paths = self._plan.cwd or self._plan.session.mounts or any(not path.variable for path in self._needs.paths)
        if has_paths or not may_need_it or not self._is_published():
            return
        if not (folder and belongs_to_folder):
            mount = "DIR:rw" if hint.folder == "write" else "DIR"
            self._note(f"It works on a folder, and sees none until you add --mount {mount} --cwd DIR.")
            return

        writable = hint.folder == "write" and self._rules.may_write(folder)
        refusal = self._why_not_given(folder, writable=writable)
        if refusal:
            self._note(f"It is not given {folder} to work in: {refusal}")
            return

        key_files = ", ".join(_key_files_in(folder))
        if key_files and not hint.folder and self._may_use_the_network():
            # That an unknown server needs the folder is only a guess, which must not let it send the keys away.
            options = shlex.join(["--mount", folder, "--cwd", folder])
            self._note(f"It is not given {folder}, which has keys in {key_files}. If it works there, add {options}.")
            return
        self._wanted_mounts[folder] = writable or self._wanted_mounts.get(folder, False)
        self._proposal.cwd = folder
        if key_files:
            self._note(f"With {folder} it can also read the keys in {key_files}.")

    def _may_use_the_network(self) -> bool:
        """Tell whether it has hosts, is to be given some, or has a key to a service and so will ask for one."""
        return not self._needs.is_offline or bool(self._wanted_hosts() or self._needs.credential)

    def _why_not_given(self, folder: str, *, writable: bool) -> str | None:
        if not os.path.isdir(folder):
            return "that is no folder."
        protection = self._previewer.paths().protection(resolve(folder), writable=writable)
        if protection:
            return f"{protection}."
        denied = self._rules.denied_path(folder, writable=False)
        if denied:
            return f"its `sandbox` rules deny {denied}."
        return self._why_not_mounted(folder)

    def _why_not_mounted(self, path: str) -> str | None:
        """Return the profile's reason, if it would refuse the entry another mount."""
        try:
            self._previewer.check_options(self._spec, mounts=[*(self._spec["box"].get("mounts") or ()), path])
        except BoxdError as error:
            return error.message
        return None

    def _grant_software(self, looked_up: list[str]) -> None:
        proposed = self._previewer.software_for(self._planned, looked_up)
        self._proposal.software = proposed.software
        self._proposal.software_options = proposed.options
        self._proposal.notes += proposed.notes
        self._proposal.needs_lookup = self._is_published() and not self._needs.hint.names

    def _want_data_directory(self, directory: str, *, is_new: bool) -> None:
        data = self._needs.data_beside_code
        if data is None or self._why_not_mounted(directory):
            return
        self._rules.check_path(directory, writable=True)
        file = os.path.join(directory, data.file)
        self._wanted_mounts[directory] = True
        self._proposal.env[data.variable] = file
        if not is_new:
            self._note(f"What it stored beside its own code so far is not moved to {file}.")

    def _grant_mounts(self) -> None:
        proposal = self._proposal
        for source, writable in self._wanted_mounts.items():
            if self._is_covered_by_another_mount(source, writable=writable):
                continue
            refusal = self._why_not_mounted(source)
            if refusal:
                self._note(f"It seems to need {source}, and cannot have that. {refusal}")
                continue
            resolved = resolve(source)
            proposal.mounts.append(PathAccess(source, resolved, writable))
            if not os.path.exists(source):
                proposal.directories.append(source)
            if not self._previewer.paths(proposal.roots).under_a_root(resolved):
                proposal.roots.append(directory_of(source))

        # A project that the server can write is never inferred, so its spec must name it.
        if self._plan.project:
            project = self._plan.project.source.written
            if any(mount.writable and is_within(project, mount.path) for mount in proposal.mounts):
                proposal.host_path = project

    def _grant_git_directories(self) -> None:
        """A linked worktree has its history elsewhere. The policy adds that mount itself, once a root admits it."""
        proposal = self._proposal
        checkouts = [*proposal.given_mounts, *proposal.blocked_mounts, *proposal.mounts]
        for checkout in checkouts:
            directory = missing_git_directory(checkout.path, self._plan.session.mounts)
            listed = checkouts + proposal.blocked_mounts
            if directory is None or any(is_within(directory, mount.resolved) for mount in listed):
                continue

            paths = self._previewer.paths(proposal.roots)
            writable = checkout.writable
            if paths.protection(directory, writable=writable):
                self._note(f"It is never given {directory}, which has the history of {checkout.path}.")
                continue
            is_under_a_root = paths.under_a_root(directory)
            if self._rules.denied_path(directory, writable=writable) and not is_under_a_root:
                self._note(f"It is not given {directory}, which its `sandbox` rules deny.")
                continue
            self._rules.check_path(directory, writable=writable)
            proposal.blocked_mounts.append(PathAccess(directory, directory, writable))
            if not is_under_a_root:
                proposal.roots.append(directory)

    def _is_covered_by_another_mount(self, source: str, *, writable: bool) -> bool:
        for other, other_is_writable in self._wanted_mounts.items():
            if other != source and is_within(source, other) and (other_is_writable or not writable):
                return True
        return False

    def _request_git_identity(self) -> None:
        directory = next(iter(self._wanted_mounts), "/")
        unset = [name for name in _GIT_VARIABLES if name not in self._plan.env]
        self._proposal.git_identity = GitIdentityRequest(directory, unset)
        if not self._wanted_mounts and not self._plan.session.mounts:
            self._note("It sees no repository until you add --mount DIR:rw.")

    def _grant_hosts(self) -> None:
        proposal = self._proposal
        for entry, reason in self._wanted_hosts().items():
            if not self._rules.may_reach(parse_rule(entry)):
                self._note(f"It seems to need {describe_host(entry)}, which its `sandbox` rules do not allow.")
                continue
            try:
                self._previewer.check_options(self._spec, network=[*proposal.given_hosts, *proposal.hosts, entry])
            except BoxdError as error:
                self._note(f"It seems to need {entry}, and cannot have that. {error.message}")
            else:
                proposal.hosts[entry] = reason

        chosen = self._spec["box"].get("network", network_of_docker_line(self._spec))
        proposal.should_deny_network = not chosen and self._needs.is_offline
        proposal.is_offline = self._needs.is_offline and not proposal.hosts

    def _grant_ports(self) -> None:
        proposal = self._proposal
        options: dict[str, object] = {}
        if proposal.hosts:
            # The gate listens on the ports of these, so they may rule a port out.
            options["network"] = [*proposal.given_hosts, *proposal.hosts]
        for port in self._needs.ports:
            try:
                self._previewer.check_options(self._spec, ports=[*self._plan.session.ports, port], **options)
            except BoxdError as error:
                self._note(f"It seems to need port {port} for a login, and cannot have that. {error.message}")
            else:
                proposal.ports.append(port)

    def _wanted_hosts(self) -> dict[str, str]:
        if not self._rules.granted_hosts:
            return self._needs.hosts
        # An entry that lists its hosts has said all that it may reach, so nothing is guessed.
        listed = [str(rule) for rule in self._rules.granted_hosts]
        return {entry: "its entry lists it" for entry in listed if not reaches(self._plan, entry)}


def _key_files_in(folder: str) -> list[str]:
    """Return the names of the files like .env and .env.local that are directly in a folder."""
    names = glob.glob(".env*", root_dir=folder) + glob.glob("*.env", root_dir=folder)
    # A folder named .env is a virtual environment.
    files = [name for name in names if os.path.isfile(os.path.join(folder, name))]
    return sorted(name for name in files if not name.endswith(_SAMPLE_ENDINGS))


def describe_host(entry: str) -> str:
    """Return an entry of a host list as a sentence names it."""
    return "any public host" if entry == "*" else entry
