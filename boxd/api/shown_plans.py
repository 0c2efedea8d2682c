"""Plans the saved servers for a list with details, which the console asks for every few seconds."""

from collections.abc import Mapping
from dataclasses import dataclass

from boxd import clock
from boxd.errors import BoxdError
from boxd.model.config import Config
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.registry.servers import Servers

# Planning reads files. With more servers than this, a list plans those that have been edited, and a share of the rest.
_MAX_PLANNED_EACH_TIME = 50
_LISTS_IN_A_ROUND = 20
# A caller that asks only now and then must not be shown what was true when it last asked.
_MAX_AGE_SEC = 60


@dataclass(frozen=True)
class _ShownPlan:
    """What came of planning a spec under a config."""

    spec: ServerSpec
    config: Config
    outcome: Plan | RemotePlan | BoxdError
    planned_at: float


class ShownPlans:
    """The latest plan of each saved server, only to be shown. A start always makes its own."""

    def __init__(self) -> None:
        # The oldest first.
        self._plans: dict[str, _ShownPlan] = {}

    def forget_the_oldest(self, saved: Mapping[str, ServerSpec]) -> None:
        """Call this before each list, so that changes to the host's files come to show."""
        names = [name for name in self._plans if name in saved]
        count = len(names) if len(names) <= _MAX_PLANNED_EACH_TIME else len(names) // _LISTS_IN_A_ROUND
        self._plans = {name: self._plans[name] for name in names[count:]}

    async def get(self, servers: Servers, name: str, config: Config) -> Plan | RemotePlan | BoxdError:
        """A server's plan, or why the policy refuses it."""
        spec = servers.get(name)
        shown = self._plans.get(name)
        if shown and shown.spec is spec and shown.config is config and clock.now() < shown.planned_at + _MAX_AGE_SEC:
            return shown.outcome

        outcome: Plan | RemotePlan | BoxdError
        try:
            outcome = await servers.plan(name, spec)
        except BoxdError as refusal:
            outcome = refusal.with_traceback(None)
        self._plans.pop(name, None)
        self._plans[name] = _ShownPlan(spec, config, outcome, clock.now())
        return outcome
