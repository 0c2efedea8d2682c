"""Holds each agent to its `calls_per_minute`. A call is counted by the route on which it arrives, and only there."""

import math
import shlex
from collections import OrderedDict, deque

from boxd import clock
from boxd.errors import RateLimitedError
from boxd.protocol.messages import Message
from boxd.protocol.tool_filters import may_pass
from boxd.registry.agents import Agents
from boxd.relay.calls import CallAttempt
from boxd.telemetry.monitor import Monitor

_MINUTE = 60


def may_be_a_call(message: Message) -> bool:
    """Tell whether any server's parser could take a message for a call, however its method is spelt.

    Any other message must be written anew for the server, since its text may have had two methods.
    """
    return not may_pass(message, lambda _: False)


class CallRates:
    """The calls that agents with a limit have made in the last minute. A call that is refused does not count."""

    def __init__(self, agents: Agents, monitor: Monitor) -> None:
        self._agents = agents
        self._monitor = monitor
        # When each agent has called. The agent that has been silent for longest comes first.
        self._times: OrderedDict[str, deque[float]] = OrderedDict()

    def is_limited(self, agent: str | None) -> bool:
        return agent is not None and self._agents.limits_of(agent).calls_per_minute is not None

    def count(self, agent: str | None, server: str | None, tool: object) -> None:
        """Count a call of a tool. Past the agent's limit, put it in the call history and raise RateLimitedError."""
        limit = None if agent is None else self._agents.limits_of(agent).calls_per_minute
        if agent is None or limit is None:
            return
        now = clock.now()
        self._forget_silent_agents(now)
        times = self._times.setdefault(agent, deque())
        while times and times[0] <= now - _MINUTE:
            times.popleft()
        if len(times) < limit:
            times.append(now)
            self._times.move_to_end(agent)
            return

        seconds = math.ceil(times[-limit] + _MINUTE - now)
        command = f"boxd agent set {shlex.quote(agent)} --calls-per-minute N"
        error = RateLimitedError(
            f"The agent {agent!r} has used up its limits.calls_per_minute, which is {limit}.",
            f"Call again in {seconds} s, or have an admin run `{command}`.",
        )
        error.retry_after_sec = seconds
        CallAttempt(self._monitor.history, server, agent, tool).end(error.code)
        raise error

    def _forget_silent_agents(self, now: float) -> None:
        while self._times and next(iter(self._times.values()))[-1] <= now - _MINUTE:
            self._times.popitem(last=False)
