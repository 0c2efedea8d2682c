"""Works out the grants to propose for an install.

`boxd wrap` proposes each path and host that an entry names, since that entry is the user's own. Here it is a
stranger's. So a path or a private host is proposed only if the user's own answers name it.
"""

import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from boxd.editors.sandbox_rules import SandboxRules
from boxd.marketplace.entries.records import Answers, InstallOption, StoredSecretAnswer
from boxd.model.hints import Hint, hint_for
from boxd.model.hosts import PUBLIC, WEB_PORTS, Rule, parse_ipv4, parse_rule
from boxd.policy.addresses import host_in_variable, hosts_in
from boxd.policy.hosts import address_kind
from boxd.policy.needs import NeededPath, Needs, paths_in
from boxd.policy.paths import resolve
from boxd.policy.plan import Plan
from boxd.registry.previews import PlannedEntry, Previewer
from boxd.registry.proposals import Proposal, ProposalRequest, propose

# No public name ends in one of these.
LOCAL_ENDINGS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")
_MAX_HOSTS = 20
_MAX_NOTES = 20
_WISH_OPTIONS = {"mount": "--mount", "network": "--network", "port": "--port"}


@dataclass(frozen=True)
class NamedByUser:
    """The paths and the hosts that stand in the user's own answers."""

    texts: frozenset[str]
    # As entries of a host list.
    hosts: frozenset[str]

    @classmethod
    def in_answers(cls, answers: Answers) -> "NamedByUser":
        texts: set[str] = set()
        hosts: set[str] = set()
        for key, answer in answers.items():
            if isinstance(answer, StoredSecretAnswer):
                continue
            for text in [answer] if isinstance(answer, str) else answer:
                texts.add(text)
                hosts.update(hosts_in(text))
                # The name of a variable like MYSQL_HOST tells the user which port is meant.
                hosts.update(filter(None, [host_in_variable(key, {key: text})]))
        return cls(frozenset(texts), frozenset(hosts))

    def has_path(self, path: str) -> bool:
        """Tell whether the user named just this path. An answer like "/" does not name all in it. This blocks."""
        return any(resolve(path) == resolve(named) for text in self.texts for named in paths_in(text))

    def has_host(self, entry: str) -> bool:
        """Tell whether the user named an entry of a host list. A host alone does not name its other services' ports."""
        host_and_port = entry.partition("=")[0]
        host, _, port = host_and_port.partition(":")
        spellings = {text.strip().lower().replace("127.0.0.1", "localhost") for text in self.texts}
        if entry in self.hosts or host_and_port in spellings:
            return True
        return host in spellings and (port in spellings or port in map(str, WEB_PORTS))


@dataclass(frozen=True, kw_only=True)
class _StrangersPreviewer(Previewer):
    """A previewer that leaves out of an entry's needs whatever only the entry's own text asks for."""

    named: NamedByUser
    has_data_directory: bool
    # Whether the user has said what the server may reach, so that nothing is to be added to that.
    has_own_network: bool
    # A sentence for each thing that was left out.
    notes: list[str] = field(default_factory=list)

    def plan_entry(
        self, name: str, spec: dict[str, Any], rules: SandboxRules, *, assume_roots: bool = False, advise: bool = False
    ) -> PlannedEntry:
        planned = super().plan_entry(name, spec, rules, assume_roots=assume_roots, advise=advise)
        hint = _believable_hint(planned.plan, planned.needs.hint)
        needs = replace(
            planned.needs,
            hint=hint,
            paths=[needed for needed in planned.needs.paths if self._may_have_path(needed)],
            hosts=self._hosts_to_propose(planned.needs),
            # Its host is known if any is, even one that is left out here.
            credential=None if planned.needs.hosts else planned.needs.credential,
            ports=[port for port in planned.needs.ports if self._may_have_port(port, hint)],
            data_beside_code=planned.needs.data_beside_code if self.has_data_directory else None,
        )
        return replace(planned, needs=needs)

    def _may_have_path(self, needed: NeededPath) -> bool:
        if self.named.has_path(needed.source):
            return True
        if not needed.protection and not needed.is_missing:
            self._withhold(needed.source, "--mount", f"{needed.source}:rw" if needed.writable else needed.source)
        return False

    def _may_have_port(self, port: int, hint: Hint) -> bool:
        """A port of the entry's choice may be one at which the user's programs expect another service."""
        if port == hint.port or str(port) in self.named.texts:
            return True
        self._withhold(f"port {port}", "--port", str(port))
        return False

    def _hosts_to_propose(self, needs: Needs) -> dict[str, str]:
        hosts: dict[str, str] = {}
        for entry, reason in needs.hosts.items():
            if self.has_own_network or len(hosts) >= _MAX_HOSTS:
                self._withhold(entry, "--network", entry)
            elif entry in needs.hint.hosts or self.named.has_host(entry):
                hosts[entry] = reason
            elif _may_be_public(parse_rule(entry)):
                # The stranger also decides what its name resolves to, now and later.
                hosts[f"{entry}={PUBLIC}"] = reason
            else:
                self._withhold(entry, "--network", entry)
        return hosts

    def _withhold(self, what: str, *option: str) -> None:
        if len(self.notes) < _MAX_NOTES:
            self.notes.append(f"It is not given {what}, which you did not name. To give it, add {shlex.join(option)}.")


def propose_access(
    previewer: Previewer,
    name: str,
    spec: dict[str, Any],
    named: NamedByUser,
    *,
    data_directory: str | None = None,
    dependencies: Collection[str] = (),
    has_own_network: bool = False,
) -> Proposal:
    """Return the grants that a local server needs and may be offered. Raises if the policy refuses it. This blocks."""
    careful = _StrangersPreviewer(
        **vars(previewer), named=named, has_data_directory=data_directory is not None, has_own_network=has_own_network
    )
    request = ProposalRequest(
        is_new=True,
        name=name,
        spec={"box": {}} | spec,
        data_directory=data_directory or "/",
        dependencies=sorted(dependencies),
    )
    proposal = propose(careful, request)
    proposal.notes += careful.notes
    return proposal


def own_data_directory(parent: str | None, server: str, *, is_named_by_user: bool) -> str | None:
    """Return the folder for a server's data. An entry must not get another server's by taking its name. This blocks."""
    if parent is None:
        return None
    directory = os.path.join(parent, server)
    return directory if is_named_by_user or not os.path.lexists(directory) else None


def describe_wishes(option: InstallOption) -> list[str]:
    """Return a note on each thing that an entry asks for in so many words, and does not get."""
    return [
        f"Its entry asks for the {wish.kind} {wish.value!r}, which only {_WISH_OPTIONS[wish.kind]} gives."
        for wish in option.wishes[:_MAX_NOTES]
    ]


def grants_of(proposal: Proposal, spec: dict[str, Any]) -> dict[str, Any]:
    """Return the merge patch that gives a spec all that is proposed. Its folders and mount roots must exist first."""
    box = dict(proposal.software_options)
    if proposal.mounts:
        mounts = [f"{mount.path}:rw" if mount.writable else f"{mount.path}:ro" for mount in proposal.mounts]
        own = [mount for mount in spec.get("box", {}).get("mounts", ()) if mount not in mounts]
        box["mounts"] = own + mounts
    if proposal.ports:
        box["ports"] = [*spec.get("box", {}).get("ports", ()), *proposal.ports]
    if proposal.host_path:
        box["host_path"] = proposal.host_path
    if proposal.hosts:
        # A list of its own replaces the one from its profile, so it repeats those hosts.
        box["network"] = [*proposal.given_hosts, *proposal.hosts]
    elif proposal.should_deny_network:
        # It reaches no more than with "off", but each host that it asks for is logged.
        box["network"] = "deny"
    return {"env": dict(proposal.env), "box": box}


def _believable_hint(plan: Plan, hint: Hint) -> Hint:
    """Anyone can name a program or a module after a well-known server. That earns no port and no git identity."""
    published_as = plan.command.tool if plan.command else plan.session.image
    if hint_for([published_as or ""]) == hint:
        return hint
    return hint.model_copy(update={"port": None, "git_identity": False})


def _may_be_public(rule: Rule) -> bool:
    address = parse_ipv4(rule.host)
    if address:
        return address_kind(address) == "public"
    return rule.address is None and "." in rule.host and not rule.host.endswith(LOCAL_ENDINGS)
