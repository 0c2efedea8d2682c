"""Whom work is done for. The daemon's connections, processes and sessions are shared out among tenants."""

from contextvars import ContextVar
from typing import Literal, NamedTuple


class Tenant(NamedTuple):
    """The agent that a request acts for. Without an agent it is the request's token, or else the socket's user."""

    kind: Literal["agent", "token", "user"]
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"


# The tenant of what the daemon does of its own accord, such as starting warm processes.
DAEMON = Tenant("user", "daemon")
# The tenant of a request that has not been let in, or that needs no token.
STRANGER = Tenant("user", "unknown")

# The tenant of the request that is being served, or of the process that is being prepared. Tasks inherit it.
current_tenant: ContextVar[Tenant] = ContextVar("current_tenant", default=DAEMON)


def tenant_of(agent: str | None, token: str | None, user: str | None = None) -> Tenant:
    """Return the tenant of a request, given the names of its agent, its token and the Unix socket's user."""
    if agent is not None:
        return Tenant("agent", agent)
    if token is not None:
        return Tenant("token", token)
    return DAEMON if user is None else Tenant("user", user)
