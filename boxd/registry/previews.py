"""Shows what the policy would make of an entry of an editor's file. Nothing is saved, and nothing is started.

The console, `boxd import` and `boxd wrap` all get their answers from here. Every function and method blocks.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.diagnostics import Notice, NoticeCode
from boxd.editors.pasted import PastedEntry
from boxd.editors.remote_offer import RemoteOffer
from boxd.editors.sandbox_rules import RuleViolationError, SandboxRules
from boxd.errors import BoxdError, OutsideRootsError
from boxd.model.config import Config
from boxd.model.hosts import parse_rule
from boxd.model.server import parse_spec
from boxd.policy.advising import path_warning
from boxd.policy.deciding import read_request
from boxd.policy.editor_rules import check_plan, reaches_too_much
from boxd.policy.needs import Needs, find_needs
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Capabilities, Plan
from boxd.policy.planner import make_plan, path_policy
from boxd.policy.remote import make_remote_plan
from boxd.policy.summary import summary
from boxd.registry.software_proposals import SoftwareProposal, propose_software

_RULED_OUT = "It seems to need a path or a host that its `sandbox` rules do not allow, and is not given that."


@dataclass(frozen=True)
class PlannedEntry:
    """The plan of an editor's entry, within the `sandbox` rules of its file."""

    # The entry's spec. It has `network = "deny"` added if the profile's network is wider than the rules.
    spec: dict[str, Any]
    plan: Plan
    needs: Needs
    # The mount roots that the plan takes for granted, and that the config does not have.
    new_roots: list[str]


@dataclass(frozen=True)
class Previewer:
    """Plans the entries of editors' files under one policy."""

    config: Config
    own_files: Sequence[Path]
    capabilities: Capabilities
    # The directory of the stored bundles.
    bundles: Path | None = None

    def paths(self, new_roots: Sequence[str] = ()) -> PathPolicy:
        """Return the rules for host paths, as they would be with more mount roots."""
        return path_policy(self._config_with(new_roots), self.own_files)

    def plan_entry(
        self, name: str, spec: dict[str, Any], rules: SandboxRules, *, assume_roots: bool = False, advise: bool = False
    ) -> PlannedEntry:
        """Plan a local entry. Raises if the policy refuses it, or if it would be given something that the rules deny.

        With `assume_roots`, a path outside the mount roots is no refusal, and the result names the roots to add.
        """
        new_roots: list[str] = []
        plan = self._plan(name, spec, new_roots, assume_roots=assume_roots, advise=advise)
        if "network" not in spec["box"] and reaches_too_much(plan, rules):
            spec = with_network(spec, "deny")
            plan = self._plan(name, spec, new_roots, assume_roots=assume_roots, advise=advise)
        check_plan(plan, rules)
        return PlannedEntry(spec, plan, find_needs(plan, self.paths(new_roots)), new_roots)

    def check_entry(self, name: str, spec: dict[str, Any], rules: SandboxRules) -> None:
        """Raise if the entry, just as it is, would be given something that the rules deny."""
        check_plan(self._plan(name, spec, [], assume_roots=True, advise=False), rules)

    def check_options(self, spec: dict[str, Any], **options: object) -> None:
        """Raise if the entry's profile would not let it have these `box` options."""
        read_request(parse_spec(spec | {"box": spec["box"] | options}), self.config, self.capabilities)

    def software_for(self, planned: PlannedEntry, looked_up: Collection[str] = ()) -> SoftwareProposal:
        """Return the software that a planned entry should be given. `looked_up` are more of its dependencies."""
        hint = planned.needs.hint
        return propose_software(planned.spec, planned.plan, hint, self.config, self.capabilities, looked_up)

    def _plan(self, name: str, spec: dict[str, Any], new_roots: list[str], *, assume_roots: bool, advise: bool) -> Plan:
        """Return the plan, and add to `new_roots` each root that had to be assumed for it."""
        parsed = parse_spec(spec)
        while True:
            config = self._config_with(new_roots)
            try:
                return make_plan(
                    name, parsed, config, self.own_files, self.capabilities, advise=advise, bundles=self.bundles
                )
            except OutsideRootsError as error:
                if not assume_roots or error.directory in config.allowed_mount_roots:
                    raise
                new_roots.append(error.directory)

    def _config_with(self, new_roots: Sequence[str]) -> Config:
        return self.config.model_copy(update={"allowed_mount_roots": [*self.config.allowed_mount_roots, *new_roots]})


def with_network(spec: dict[str, Any], network: str | list[str]) -> dict[str, Any]:
    """Return a copy of a spec that has this network."""
    return spec | {"box": spec["box"] | {"network": network}}


def network_of_docker_line(spec: dict[str, Any]) -> object:
    """Return the network that a spec's `docker run` line chooses, or None if it has no such line or option."""
    words = [spec.get("command") or "", *spec.get("args", ())]
    return read_docker_run(words).box.get("network") if is_docker(words) else None


@dataclass(frozen=True)
class PastedPreview:
    """What the console shows of one entry of a pasted config."""

    name: str
    # Whether a saved server has that name.
    exists: bool
    # What to save. None if the entry cannot be read, or must not be saved.
    spec: dict[str, Any] | None
    variables: list[str]
    asks: list[str]
    notes: list[str]
    # What its plan allows. None if it has no plan.
    sandbox: dict[str, Any] | None = None
    # The hosts that it seems to need and cannot reach.
    hosts: list[str] = field(default_factory=list)
    # The ports that it seems to need for a login, and does not have.
    ports: list[int] = field(default_factory=list)
    # The `RemoteOffer`, if it runs mcp-remote.
    remote_offer: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


def preview_pasted(previewer: Previewer, entry: PastedEntry, *, exists: bool) -> PastedPreview:
    """Return what the policy makes of a pasted entry. A refusal is part of the result, and is not raised."""
    preview = PastedPreview(entry.name, exists, entry.spec, entry.variables, entry.asks, entry.notes)
    if entry.remote_offer:
        preview = replace(preview, remote_offer=asdict(_within_policy(previewer, entry.name, entry.remote_offer)))
    if entry.error:
        return replace(preview, error=entry.error.as_json())

    assert entry.spec
    try:
        parsed = parse_spec(entry.spec)
        if parsed.url:
            plan = make_remote_plan(entry.name, parsed, previewer.config, None)
            warnings = [notice.text for notice in plan.warnings]
            return replace(preview, sandbox=summary(plan), notes=entry.notes + warnings)
        planned = previewer.plan_entry(entry.name, entry.spec, entry.rules, advise=True)
        software = previewer.software_for(planned)
        if software.options:
            spec = planned.spec | {"box": planned.spec["box"] | software.options}
            planned = previewer.plan_entry(entry.name, spec, entry.rules, advise=True)

        preview = _with_plan(preview, entry, planned, previewer.paths())
        given = [f"It is given {needed.describe()}, since {needed.reason}." for needed in software.software]
        return replace(preview, notes=preview.notes + given + software.notes)
    except RuleViolationError as error:
        # The route that saves a spec does not know the file's rules, and so would accept this one.
        return replace(preview, spec=None, error=error.as_json())
    except BoxdError as error:
        return replace(preview, error=error.as_json())


def _within_policy(previewer: Previewer, name: str, offer: RemoteOffer) -> RemoteOffer:
    """Return the same offer, or the policy's reason to refuse its server."""
    if offer.spec is None:
        return offer
    try:
        plan = make_remote_plan(name, parse_spec(offer.spec), previewer.config, None)
    except BoxdError as error:
        return RemoteOffer(obstacle=error.message)
    return replace(offer, notes=offer.notes + [notice.text for notice in plan.warnings])


def _with_plan(preview: PastedPreview, entry: PastedEntry, planned: PlannedEntry, paths: PathPolicy) -> PastedPreview:
    spec = planned.spec
    is_off = planned.plan.session.network_setting == "off"
    if is_off and not entry.has_box and network_of_docker_line(spec) is None:
        # With "deny" the server reaches no more than with "off", but each host that it asks for is logged.
        spec = with_network(spec, "deny")

    hosts = _hosts_to_offer(planned, entry.rules)
    ruled_out = _warnings_against_rules(planned, entry.rules, paths)
    notes = list(entry.notes)
    for notice in planned.plan.warnings:
        is_replaced_by_hosts = bool(hosts) and notice.code == NoticeCode.NEEDS_NETWORK
        if notice not in ruled_out and not is_replaced_by_hosts:
            notes.append(notice.text)
    if ruled_out:
        notes.append(_RULED_OUT)
    return replace(
        preview, spec=spec, sandbox=summary(planned.plan), hosts=hosts, ports=planned.needs.ports, notes=notes
    )


def _hosts_to_offer(planned: PlannedEntry, rules: SandboxRules) -> list[str]:
    if planned.plan.session.network:
        return []
    if rules.granted_hosts:
        return [str(rule) for rule in rules.granted_hosts]
    return [host for host in planned.needs.hosts if rules.may_reach(parse_rule(host))]


def _warnings_against_rules(planned: PlannedEntry, rules: SandboxRules, paths: PathPolicy) -> list[Notice]:
    """Return those of a plan's warnings that tell the user to grant what the rules withhold."""
    warnings = []
    for needed in planned.needs.paths:
        is_unreadable = rules.denied_path(needed.source, writable=False)
        is_unwritable = needed.writable and not rules.may_write(needed.source)
        if is_unreadable or is_unwritable:
            warnings.append(path_warning(needed, paths))

    if not all(rules.may_reach(parse_rule(host)) for host in planned.needs.hint.hosts):
        warnings += [notice for notice in planned.plan.warnings if notice.code == NoticeCode.NEEDS_NETWORK]
    return warnings
