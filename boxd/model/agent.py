"""An agent: a named selection of servers, with its own keys for them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator

from boxd.errors import InvalidSpecError
from boxd.model.base import Model, Text, describe
from boxd.model.keys import HIDDEN
from boxd.model.raw import check_name, escape
from boxd.model.remote import HeaderName, header_value
from boxd.model.server import SPEC_HINT, ServerSpec, VariableName, scalar_as_text, unhidden

_Key = Annotated[Text, BeforeValidator(scalar_as_text)]


class AgentBinding(Model):
    """An agent's use of one server. `env` and `headers` add to the server's, and nothing in them is filled in."""

    enabled: bool = True
    env: Annotated[dict[VariableName, _Key], Field(max_length=1000)] = {}
    headers: Annotated[dict[HeaderName, Annotated[_Key, AfterValidator(header_value)]], Field(max_length=100)] = {}

    @property
    def has_keys(self) -> bool:
        return bool(self.env or self.headers)

    def applied_to(self, name: str, spec: ServerSpec) -> ServerSpec:
        """Keys that do not suit the server are refused, or the agent would quietly get the operator's."""
        if self.env if spec.url else self.headers:
            wrong, right, kind = ("env", "headers", "remote") if spec.url else ("headers", "env", "local")
            raise InvalidSpecError(
                f"servers.{name}.{wrong}: {name} is a {kind} server.", f"Give the agent's keys in `{right}`."
            )
        if self.env:
            return spec.model_copy(update={"env": spec.env | {key: escape(value) for key, value in self.env.items()}})
        if self.headers:
            replaced = set(map(str.lower, self.headers))
            kept = {key: value for key, value in (spec.headers or {}).items() if key.lower() not in replaced}
            own = {key: escape(value) for key, value in self.headers.items()}
            return spec.model_copy(update={"headers": kept | own})
        return spec


class AgentSpec(Model):
    """`auto` has every enabled server, `manual` those whose bindings are enabled, and `disabled` none."""

    mode: Literal["auto", "manual", "disabled"] = "manual"
    servers: Annotated[dict[str, AgentBinding], Field(max_length=10_000)] = {}

    @field_validator("servers")
    @classmethod
    def _composed_names(cls, servers: dict[str, AgentBinding]) -> dict[str, AgentBinding]:
        return {check_name(name): binding for name, binding in servers.items()}

    def binding_for(self, server: str) -> AgentBinding | None:
        """None if the agent does not have that server."""
        binding = self.servers.get(server)
        if self.mode == "auto":
            return binding or AgentBinding()
        return binding if self.mode == "manual" and binding and binding.enabled else None

    def shown(self) -> dict[str, Any]:
        servers = {
            name: {"enabled": each.enabled, "env": dict.fromkeys(each.env, HIDDEN)}
            | ({"headers": dict.fromkeys(each.headers, HIDDEN)} if each.headers else {})
            for name, each in self.servers.items()
        }
        return {"mode": self.mode, "servers": servers}


def parse_agent(data: object, previous: AgentSpec | None) -> AgentSpec:
    """Hidden values are taken from `previous`."""
    try:
        agent = AgentSpec.model_validate(
            {key: value for key, value in data.items() if key != "name"} if isinstance(data, dict) else data
        )
    except ValidationError as error:
        raise InvalidSpecError(describe(error), SPEC_HINT) from None
    servers = {}
    for name, binding in agent.servers.items():
        old = (previous and previous.servers.get(name)) or AgentBinding()
        keys = {
            key: unhidden(f"servers.{name}.{key}", getattr(binding, key), getattr(old, key))
            for key in ("env", "headers")
        }
        servers[name] = binding.model_copy(update=keys)
    return agent.model_copy(update={"servers": servers})
