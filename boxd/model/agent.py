"""The spec of an agent, which is a named selection of servers with the agent's own keys for them.

The docstrings of the models are published in the OpenAPI document.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, ValidationError, field_validator

from boxd.errors import InvalidSpecError
from boxd.model.base import Model, Text, describe
from boxd.model.keys import HIDDEN
from boxd.model.raw import check_name, escape
from boxd.model.remote import HeaderName, header_value
from boxd.model.server import ServerSpec, ToolNames, VariableName, restore_hidden_values, scalar_as_text

_KeyText = Annotated[Text, BeforeValidator(scalar_as_text)]
_HeaderValue = Annotated[_KeyText, AfterValidator(header_value)]


class AgentBinding(Model):
    """How an agent uses one server.

    Its `env` and `headers` are added to the server's. Their values are taken literally, even `${secret:NAME}`.
    `enabled_tools` and `disabled_tools` narrow the server's tools for this agent alone.
    """

    enabled: bool = True
    env: Annotated[dict[VariableName, _KeyText], Field(max_length=1000, fail_fast=True)] = {}
    headers: Annotated[dict[HeaderName, _HeaderValue], Field(max_length=100, fail_fast=True)] = {}
    enabled_tools: ToolNames | None = None
    disabled_tools: ToolNames | None = None

    @property
    def has_keys(self) -> bool:
        return bool(self.env or self.headers)

    @property
    def has_switches(self) -> bool:
        return self.enabled_tools is not None or bool(self.disabled_tools)

    def tool_filter(self, spec: ServerSpec) -> Callable[[str], bool] | None:
        """Return a function that tells whether the agent has a tool of that server, or None if it has every tool."""
        return self._with_switches(spec).tool_filter()

    def _with_switches(self, spec: ServerSpec) -> ServerSpec:
        """Return the spec with only those tools that both it and this binding allow."""
        if not self.has_switches:
            return spec
        enabled = spec.enabled_tools if self.enabled_tools is None else self.enabled_tools
        if enabled and spec.enabled_tools is not None:
            enabled = sorted(set(enabled).intersection(spec.enabled_tools))
        disabled = [*(spec.disabled_tools or ()), *(self.disabled_tools or ())]
        return spec.model_copy(update={"enabled_tools": enabled, "disabled_tools": disabled})

    def applied_to(self, name: str, spec: ServerSpec) -> ServerSpec:
        """Return the spec of the server `name` with the agent's keys added, and its tools narrowed to the agent's.

        A local server takes `env`, and a remote one takes `headers`. The wrong kind is refused, since ignoring it would
        quietly give the agent the operator's keys.
        """
        if spec.url and self.env:
            raise InvalidSpecError(
                f"servers.{name}.env: {name} is a remote server.", "Give the agent's keys in `headers`."
            )
        if not spec.url and self.headers:
            raise InvalidSpecError(
                f"servers.{name}.headers: {name} is a local server.", "Give the agent's keys in `env`."
            )

        spec = self._with_switches(spec)
        if self.env:
            return spec.model_copy(update={"env": spec.env | _escape_values(self.env)})
        if self.headers:
            replaced = {header.lower() for header in self.headers}
            kept = {key: value for key, value in (spec.headers or {}).items() if key.lower() not in replaced}
            return spec.model_copy(update={"headers": kept | _escape_values(self.headers)})
        return spec


# How an agent in the mode `auto` uses a server that it does not name.
_PLAIN_BINDING = AgentBinding()


def _escape_values(values: dict[str, str]) -> dict[str, str]:
    """Escape each value, so that an agent cannot use one to refer to a stored secret."""
    return {name: escape(value) for name, value in values.items()}


class AgentLimits(Model):
    """The most that one agent may use. Without a limit of its own, it has a fair share of the daemon's."""

    calls_per_minute: PositiveInt | None = None
    max_processes: PositiveInt | None = None
    max_connections: PositiveInt | None = None


class AgentSpec(Model):
    """An agent, which is a selection of the saved servers with the agent's own keys for them.

    In the mode `auto` it has every enabled server. In `manual` it has those whose bindings in `servers` are enabled,
    and in `disabled` it has none.
    """

    mode: Literal["auto", "manual", "disabled"] = "manual"
    servers: Annotated[dict[str, AgentBinding], Field(max_length=10_000, fail_fast=True)] = {}
    limits: AgentLimits = AgentLimits()

    @field_validator("servers")
    @classmethod
    def _normalize_server_names(cls, servers: dict[str, AgentBinding]) -> dict[str, AgentBinding]:
        # Thousands of equal objects would take memory, and hold the event loop at each full garbage collection.
        return {check_name(name): _PLAIN_BINDING if each == _PLAIN_BINDING else each for name, each in servers.items()}

    def binding_for(self, server: str) -> AgentBinding | None:
        """Return how the agent uses a server, or None if the agent does not have that server."""
        binding = self.servers.get(server)
        if self.mode == "auto":
            return binding or _PLAIN_BINDING
        if self.mode == "manual" and binding and binding.enabled:
            return binding
        return None

    def shown(self) -> dict[str, Any]:
        """Return the agent as JSON for a reply, with HIDDEN in the place of each key."""
        servers: dict[str, dict[str, Any]] = {}
        for name, binding in self.servers.items():
            servers[name] = {"enabled": binding.enabled, "env": dict.fromkeys(binding.env, HIDDEN)}
            if binding.headers:
                servers[name]["headers"] = dict.fromkeys(binding.headers, HIDDEN)
            servers[name] |= binding.model_dump(include={"enabled_tools", "disabled_tools"}, exclude_none=True)

        shown: dict[str, Any] = {"mode": self.mode, "servers": servers}
        limits = self.limits.model_dump(exclude_none=True)
        if limits:
            shown["limits"] = limits
        return shown


def parse_agent(data: object, previous: AgentSpec | None) -> AgentSpec:
    """Validate an agent's spec. A value that is written as HIDDEN is taken from `previous`."""
    if isinstance(data, dict):
        # Replies include the agent's name, and people send replies back.
        data = {key: value for key, value in data.items() if key != "name"}
    try:
        agent = AgentSpec.model_validate(data)
    except ValidationError as error:
        raise InvalidSpecError(describe(error), "Correct that field. Nothing was changed.") from None

    stored_bindings = previous.servers if previous else {}
    servers = dict(agent.servers)
    for name, binding in agent.servers.items():
        if not binding.has_keys:
            continue
        stored = stored_bindings.get(name) or _PLAIN_BINDING
        env = restore_hidden_values(f"servers.{name}.env", binding.env, stored.env)
        headers = restore_hidden_values(f"servers.{name}.headers", binding.headers, stored.headers)
        servers[name] = binding.model_copy(update={"env": env, "headers": headers})
    return agent.model_copy(update={"servers": servers})
