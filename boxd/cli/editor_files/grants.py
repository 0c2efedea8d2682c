"""Asks the daemon what an entry of an editor's file needs, and puts the answer into words and options."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter

from boxd import errors
from boxd.cli import fixes, output
from boxd.cli.connection import ask, is_system_service
from boxd.cli.editor_files.lookup import Lookups
from boxd.cli.policy_file import add_root
from boxd.diagnostics import BoxKey
from boxd.editors.entry import Reading
from boxd.editors.sandbox_rules import SandboxRules
from boxd.errors import BoxdError
from boxd.model.config import Config, read_config
from boxd.model.home import Home
from boxd.model.raw import escape
from boxd.model.server import parse_spec
from boxd.policy.plan import Capabilities
from boxd.registry.previews import Previewer, with_network
from boxd.registry.proposals import (
    NOT_LOOKED_UP,
    EntryRules,
    GitIdentityRequest,
    PathAccess,
    Proposal,
    ProposalRequest,
    describe_host,
    propose,
)


@dataclass(frozen=True)
class Grants:
    """The daemon's proposal for an entry, completed with what only the user's own account knows."""

    # The entry's spec as it can be saved before anything is granted.
    spec: dict[str, Any]
    proposal: Proposal = field(default_factory=Proposal)
    # The user's name and address, as git's variables.
    git_identity: dict[str, str] = field(default_factory=dict)

    def without_software(self) -> "Grants":
        """Return the same grants, but for the software."""
        return replace(self, proposal=replace(self.proposal, software=[], software_options={}))

    def describe_given(self) -> list[str]:
        """Return what the entry can do without any grant, each as a phrase like "read /data"."""
        phrases = [_describe_access(mount) for mount in self.proposal.given_mounts]
        if self.proposal.has_whole_network:
            phrases.append("use the network")
        return phrases + [f"reach {entry}" for entry in self.proposal.given_hosts]

    def describe_needed(self) -> list[str]:
        """Return what the grants would let it do, in the same form."""
        proposal = self.proposal
        phrases = []
        if proposal.blocked_project:
            phrases.append(f"read its project, {proposal.blocked_project}")
        phrases += [_describe_access(mount) for mount in proposal.blocked_mounts + proposal.mounts]
        if proposal.cwd:
            phrases.append(f"work in {proposal.cwd} (without it, it sees no project)")
        phrases += [f"have {needed.describe()} ({needed.reason})" for needed in proposal.software]
        if "GIT_AUTHOR_NAME" in self.git_identity:
            phrases.append(f"commit as {self.git_identity['GIT_AUTHOR_NAME']}")
        phrases += [f"reach {describe_host(entry)} ({reason})" for entry, reason in proposal.hosts.items()]
        return phrases + [f"listen on port {port} of this machine (its login's callback)" for port in proposal.ports]

    def writable_paths(self) -> list[str]:
        """Return all that the entry can write once it has the grants."""
        mounts = self.proposal.given_mounts + self.proposal.blocked_mounts + self.proposal.mounts
        return [mount.resolved for mount in mounts if mount.writable]

    def options(self) -> list[str]:
        """Return the options of `boxd run` or `boxd edit` that make the grants."""
        proposal = self.proposal
        options = []
        for mount in proposal.mounts:
            options += ["--mount", f"{mount.path}:rw" if mount.writable else mount.path]
        if proposal.host_path:
            options += ["--host-path", proposal.host_path]
        if proposal.cwd:
            options += ["--cwd", proposal.cwd]
        options += _software_words(proposal.software_options)
        for name, value in (proposal.env | self.git_identity).items():
            options += ["--env", f"{name}={escape(value)}"]
        if proposal.hosts:
            # A list of its own replaces the one from its profile, so it repeats those hosts.
            for entry in (*proposal.given_hosts, *proposal.hosts):
                options += ["--network", entry]
        for port in proposal.ports:
            options += ["--port", str(port)]
        return options

    def shell_command(self, name: str) -> str:
        """Return the command that makes the grants to a saved server."""
        steps = [["mkdir", "-p", directory] for directory in self.proposal.directories]
        steps += [["boxd", "allow", root] for root in self.proposal.roots]
        steps.append(["boxd", "edit", name, *self.options()])
        return " && ".join(shlex.join(step) for step in steps)


def find_grants(
    name: str,
    spec: dict[str, Any],
    rules: SandboxRules,
    lookups: Lookups | None = None,
    *,
    folder: str | None = None,
    belongs_to_folder: bool = False,
    private_values: Collection[str] = (),
) -> Grants:
    """Return what a local entry needs. Raises if the policy or the rules refuse it whatever is granted.

    Its client starts it in `folder`. Without `lookups`, no package index is asked. `private_values` are those of the
    user's own that were filled into the spec.
    """
    request = _make_request(name, spec, rules)
    request = request.model_copy(update={"folder": folder, "belongs_to_folder": belongs_to_folder})
    proposal = _preview(request)
    if lookups and proposal.needs_lookup and spec.get("enabled", True):
        if lookups.is_patient:
            output.note(f"Looking up what {name} depends on. If boxd must build its image first, that takes minutes.")
        dependencies = lookups.dependencies(spec, private_values)
        if dependencies:
            proposal = _preview(request.model_copy(update={"dependencies": dependencies}))
        else:
            proposal.notes.append(NOT_LOOKED_UP)

    if proposal.deferred_mounts:
        deferred = [f"{path}:rw" for path in proposal.deferred_mounts]
        mounts = [mount for mount in spec["box"]["mounts"] if mount not in deferred]
        spec = spec | {"box": spec["box"] | {"mounts": mounts}}
    if proposal.must_deny_network:
        spec = with_network(spec, "deny")
    git_identity = read_git_identity(proposal.git_identity) if proposal.git_identity else {}
    return Grants(spec, proposal, git_identity)


def find_grants_for_entry(name: str, spec: dict[str, Any], reading: Reading, lookups: Lookups | None) -> Grants:
    """Like `find_grants`, for a spec that was read from a client's file."""
    return find_grants(
        name,
        spec,
        reading.rules,
        lookups,
        folder=reading.directory,
        belongs_to_folder=reading.belongs_to_folder,
        private_values=reading.variables.private_values(),
    )


def check_against_rules(name: str, spec: dict[str, Any], rules: SandboxRules) -> None:
    """Raise if the spec, just as it is, would be given something that the rules deny."""
    _preview(_make_request(name, spec, rules).model_copy(update={"check_only": True}))


def prepare_for(*proposals: Proposal) -> None:
    """Create the directories and add the mount roots that the grants need."""
    roots = []
    for proposal in proposals:
        roots += proposal.roots
        for directory in proposal.directories:
            try:
                os.makedirs(directory, 0o700, exist_ok=True)
            except OSError as error:
                raise errors.InvalidRequestError(
                    f"Cannot create {directory}: {error.strerror}.", "Create it, and run this again."
                ) from None

    for root in dict.fromkeys(roots):
        add_root(root)


def data_directory() -> Path:
    """Return the directory under which `import` and `wrap` find a place for a server's data."""
    home = os.environ.get("BOXD_HOME")
    return Path(home).absolute() / "data" if home else platformdirs.user_data_path("boxd")


def _make_request(name: str, spec: dict[str, Any], rules: SandboxRules) -> ProposalRequest:
    parse_spec(spec)  # A TOML file can hold values, such as dates, that cannot be sent as JSON.
    return ProposalRequest.model_construct(
        name=name,
        spec=spec,
        rules=EntryRules.from_rules(rules),
        data_directory=str(data_directory() / name),
    )


def _preview(request: ProposalRequest) -> Proposal:
    if is_system_service():
        return propose(_previewer_for_system_service(), request)

    reply = ask("POST", "/v1/drafts/preview", request.model_dump(exclude_defaults=True))
    refusal = reply["error"]
    if refusal:
        raise errors.from_json(refusal) or errors.InvalidSpecError(refusal["message"], refusal["hint"])
    return TypeAdapter(Proposal).validate_python(reply["proposal"])


def _previewer_for_system_service() -> Previewer:
    """Return a previewer that runs in this process.

    systemd hides a user's directories from the service until they are mount roots. The service would therefore take
    each path that needs a grant for one that does not exist.
    """
    capabilities = Capabilities(**ask("GET", "/v1/daemon")["backend"]["abilities"])
    config = Config()
    with contextlib.suppress(BoxdError):  # The daemon applies a policy that this user cannot read when it saves.
        config = read_config(Home.system().config, required=False)
    home = Home.find()
    return Previewer(config, home.own_files, capabilities, home.bundles)


def _software_words(box: dict[str, Any]) -> list[str]:
    """Spell the `box` options that ask for software as options of a command."""
    words = []
    for key, value in box.items():
        option = fixes.OPTIONS[BoxKey(key)].name
        if value is True:
            words.append(option)
        elif isinstance(value, list):
            words += [word for each in value for word in (option, each)]
        else:
            words += [option, value]
    return words


def _describe_access(mount: PathAccess) -> str:
    verb = "write" if mount.writable else "read"
    return f"{verb} {mount.path}"


def read_git_identity(request: GitIdentityRequest) -> dict[str, str]:
    """Return the user's name and address, as those of git's variables that are asked for."""
    directory = request.directory if os.path.isdir(request.directory) else "/"
    variables = {}
    for key in ("name", "email"):
        try:
            value = subprocess.check_output(["git", "config", f"user.{key}"], cwd=directory)
        except (OSError, subprocess.CalledProcessError):
            continue
        for role in ("AUTHOR", "COMMITTER"):
            variables[f"GIT_{role}_{key.upper()}"] = os.fsdecode(value).strip()
    return {name: value for name, value in variables.items() if name in request.variables}
