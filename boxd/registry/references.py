"""The two ways to say which server is meant, and what they lead to."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace

from boxd.model.server import ServerSpec
from boxd.provision.home_names import HomeName
from boxd.telemetry.logs import UNSAVED_PREFIX


@dataclass(frozen=True)
class InlineServer:
    """A spec that is run without being saved. `Servers.define_inline` makes one."""

    # Generated, and never used again.
    name: str
    # What people know it as. Its log, and its kept HOME if it has one, go by this.
    label: str
    spec: ServerSpec
    # None if it is to keep no HOME, whatever its plan says.
    home: HomeName | None
    # The saved server that it is a draft of, and whose login it has for as long as its URL is the same.
    draft_of: str | None = None


ServerReference = str | InlineServer


@dataclass(frozen=True)
class Server:
    """A server as one caller gets it at one moment. A later edit does not change it."""

    name: str
    # What people know it as. For a saved server that is its name.
    label: str
    # With the agent's own keys in it.
    spec: ServerSpec
    home: HomeName | None
    is_saved: bool = False
    # Whether `name` is a generated one, which is forgotten when nothing uses it.
    is_inline: bool = False
    draft_of: str | None = None
    agent: str | None = None
    # Whether the agent has keys of its own for it, or it is a server at which each agent has its own login.
    has_agents_keys: bool = False

    def with_more_ports(self, ports: Collection[int]) -> "Server":
        """Return the server as if its `box.ports` had these too. Its plan holds them to the policy."""
        if not ports:
            return self
        box = self.spec.box.model_copy(update={"ports": sorted({*(self.spec.box.ports or ()), *ports})})
        return replace(self, spec=self.spec.model_copy(update={"box": box}))


def generate_name() -> str:
    """A name for an inline server."""
    return f"{UNSAVED_PREFIX}{secrets.token_hex(6)}"
