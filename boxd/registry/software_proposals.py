"""Works out which software to propose for an entry, from the hints and from what the entry depends on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.docker_run import is_docker
from boxd.diagnostics import BoxKey
from boxd.errors import BoxdError
from boxd.model.config import Config
from boxd.model.hints import Hint
from boxd.model.server import parse_spec
from boxd.policy.deciding import read_request
from boxd.policy.plan import Capabilities, Plan
from boxd.policy.software_needs import NeededSoftware, software_for_dependencies, software_for_hint
from boxd.provision.declared import declared_dependencies


@dataclass
class SoftwareProposal:
    """The software that an entry should be given."""

    software: list[NeededSoftware] = field(default_factory=list)
    # The `box` options that give all of it.
    options: dict[str, Any] = field(default_factory=dict)
    # What it seems to need and is not to be given.
    notes: list[str] = field(default_factory=list)


def propose_software(
    spec: dict[str, Any],
    plan: Plan,
    hint: Hint,
    config: Config,
    capabilities: Capabilities,
    looked_up: Collection[str] = (),
) -> SoftwareProposal:
    """Return what the entry lacks, as far as its profile allows that. This blocks.

    `looked_up` are the dependencies that the index names for its package.
    """
    proposal = SoftwareProposal()
    if has_own_image(spec):
        return proposal

    for needed in _find_needed(plan, hint, looked_up):
        options = _with_software(proposal.options, needed, plan)
        # A value that the spec has itself, even `browser = false`, is the user's choice.
        is_chosen = needed.key != BoxKey.PACKAGES and spec["box"].get(needed.key) is not None
        if is_chosen or options == proposal.options:
            continue
        if needed.is_optional and not capabilities.images:
            proposal.notes.append(f"It may need {needed.describe()} on this machine ({needed.reason}).")
            continue
        try:
            read_request(parse_spec(spec | {"box": spec["box"] | options}), config, capabilities)
        except BoxdError as error:
            proposal.notes.append(f"It seems to need {needed.describe()}, and cannot have that. {error.message}")
        else:
            proposal.software.append(needed)
            proposal.options = options
    return proposal


def has_own_image(spec: dict[str, Any]) -> bool:
    """Tell whether the spec names an image, which then has what its server needs."""
    return bool(spec["box"].get("image")) or is_docker([spec.get("command") or "", *spec.get("args", ())])


def _find_needed(plan: Plan, hint: Hint, looked_up: Collection[str]) -> list[NeededSoftware]:
    if hint.names:
        return software_for_hint(plan, hint)
    return software_for_dependencies(plan, declared_dependencies(plan).union(looked_up))


def _with_software(options: dict[str, Any], needed: NeededSoftware, plan: Plan) -> dict[str, Any]:
    if needed.key == BoxKey.PACKAGES:
        # A list of its own replaces the one from its profile, so it repeats those packages.
        packages = [*options.get("packages", plan.session.packages), needed.value]
        return options | {"packages": list(dict.fromkeys(packages))}
    return {needed.key.value: needed.value or True} | options
