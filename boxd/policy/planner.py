"""Makes the plan of a spec, by joining the steps that decide, resolve and advise."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from boxd.model.config import Config
from boxd.model.server import ServerSpec
from boxd.policy.advising import find_warnings
from boxd.policy.deciding import decide_plan, read_request
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Capabilities, Plan
from boxd.policy.resolving import resolve_facts


def make_plan(
    name: str,
    spec: ServerSpec,
    config: Config,
    own_files: Iterable[Path],
    capabilities: Capabilities,
    secrets: Mapping[str, str] | None = None,
    *,
    advise: bool = True,
    bundles: Path | None = None,
) -> Plan:
    """Check a local server's spec against the policy and the host's files, and return its plan. This blocks.

    Only a plan that is to run needs `secrets`. Its errors and warnings must then be masked. `bundles` is the
    directory of the stored bundles.

    Finding the warnings takes a look at every path that the spec names. If nobody will read them, pass `advise=False`.
    The plan then has no warnings, and is the same in all else.
    """
    request = read_request(spec, config, capabilities, secrets)
    paths = path_policy(config, own_files)
    facts = resolve_facts(request, paths, bundles)
    plan = decide_plan(name, request, facts)
    if not advise:
        return plan
    return replace(plan, warnings=find_warnings(plan, request.invocation, paths, request.options.profile.locked))


def path_policy(config: Config, own_files: Iterable[Path]) -> PathPolicy:
    """Return the rules for host paths. They protect the daemon's own files and its TLS key. This blocks."""
    protected = list(own_files)
    if config.tls:
        protected.append(Path(config.tls.key_file))
    return PathPolicy(config.allowed_mount_roots, protected)
