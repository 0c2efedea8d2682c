"""The events that tell the daemon that something it relies on has changed, and the channel that carries them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from boxd.model.agent import AgentSpec
from boxd.model.config import Config
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan


@dataclass(frozen=True)
class ServerSaved:
    """A server was added, or its spec was changed."""

    name: str
    # None if it is new.
    previous: ServerSpec | None
    spec: ServerSpec
    # None if the policy refuses the spec, which an edit that only takes away does not change.
    plan: Plan | RemotePlan | None


@dataclass(frozen=True)
class ServerRemoved:
    """The operator has removed a saved server, or all that is kept under an unsaved one's label."""

    name: str
    was_saved: bool


@dataclass(frozen=True)
class ServerRestarted:
    """The operator wants new processes of a server."""

    name: str
    label: str
    is_saved: bool


@dataclass(frozen=True)
class ServerUpdated:
    """A server has got a new environment. The processes that run keep the old one."""

    name: str


@dataclass(frozen=True)
class ServerForgotten:
    """An inline server has had its last client, and its generated name means nothing any more."""

    name: str


@dataclass(frozen=True)
class AgentSaved:
    """An agent was added, or its spec was changed."""

    name: str
    # None if it is new.
    previous: AgentSpec | None
    spec: AgentSpec


@dataclass(frozen=True)
class AgentRemoved:
    """An agent was removed."""

    name: str


Edit = ServerSaved | ServerRemoved | AgentSaved | AgentRemoved


@dataclass(frozen=True)
class SeveralEdits:
    """Servers and agents were saved or removed in one transaction. Each is named at most once, in any order."""

    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class SecretChanged:
    """A secret was given another value, or was removed. `servers` are the saved ones that name it."""

    name: str
    servers: frozenset[str]


@dataclass(frozen=True)
class ConfigReloaded:
    """boxd.toml was read again, and `new` is in force."""

    old: Config
    new: Config


@dataclass(frozen=True)
class TokenEnded:
    """A token was revoked, or a browser's sign-in is over."""

    name: str


@dataclass(frozen=True)
class LoggedIn:
    """An agent, or the callers that are none, have a new login. `server` is a name, or an unsaved server's label."""

    server: str
    agent: str | None
    # Whether nobody had a login to that server before.
    is_the_first: bool


@dataclass(frozen=True)
class LoggedOut:
    """A login was deleted."""

    server: str
    agent: str | None


class ToolDefinition(Protocol):
    """A tool's definition in its canonical text, and the one agent that it is for, if it is not for all."""

    text: str
    agent: str | None


@dataclass(frozen=True)
class PinsChanged:
    """Some of a server's tool definitions have just been accepted, or held back."""

    server: str
    definitions: tuple[ToolDefinition, ...]


@dataclass(frozen=True)
class ListChanged:
    """A shared process says that its tools, prompts or resources have changed.

    `server`, `agent` and `token` say which process it is.
    """

    server: str
    agent: str | None
    token: str | None
    capability: str


@dataclass(frozen=True)
class ProcessEnded:
    """A process is gone, so there may be room for another."""


Change = (
    ServerSaved
    | ServerRemoved
    | ServerRestarted
    | ServerUpdated
    | ServerForgotten
    | AgentSaved
    | AgentRemoved
    | SeveralEdits
    | SecretChanged
    | ConfigReloaded
    | TokenEnded
    | LoggedIn
    | LoggedOut
    | PinsChanged
    | ListChanged
    | ProcessEnded
)


@dataclass(frozen=True)
class Effects:
    """What the reconciler has set off because of a change."""

    # How many processes it is stopping, or for a token how many connections it has closed.
    count: int = 0
    # The task that does what takes time, such as waiting until those processes are gone.
    pending: asyncio.Task[None] | None = None

    async def wait(self) -> None:
        """Return once all of it is over."""
        if self.pending:
            await asyncio.shield(self.pending)


class Changes:
    """Carries each change to the reconciler, which is its one subscriber."""

    def __init__(self) -> None:
        # Hold it from checking an edit until it is published, so that no edit builds on what another is replacing.
        self.edit_lock = asyncio.Lock()
        self._reconcile: Callable[[Change], Effects] | None = None

    def subscribe(self, reconcile: Callable[[Change], Effects]) -> None:
        """Name the reconciler. It is made last, since it needs the parts that publish."""
        self._reconcile = reconcile

    def publish(self, change: Change) -> Effects:
        """Have the reconciler act on a change, before anything else can run.

        Publish an edit with no `await` after the store's. Then no start can see the new state and be stopped for it.
        """
        assert self._reconcile, "The daemon is not wired yet."
        return self._reconcile(change)
