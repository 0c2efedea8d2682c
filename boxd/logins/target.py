"""What a login is to, and for whom. No I/O."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from boxd.diagnostics import LogIn
from boxd.errors import LoginRequiredError
from boxd.model.oauth import OAuthOptions
from boxd.model.server import ServerSpec
from boxd.policy.plan import RemotePlan
from boxd.registry.references import Server
from boxd.store.logins import LoginKey
from boxd.telemetry.logs import given_name

_NO_OPTIONS = OAuthOptions()


@dataclass(frozen=True)
class LoginTarget:
    """A remote server as one agent has it, with its secrets filled in."""

    server: Server
    plan: RemotePlan

    @cached_property
    def key(self) -> LoginKey:
        return login_key(self.server, self.plan.url)

    @property
    def has_a_name(self) -> bool:
        return given_name(self.key.server) is not None

    @property
    def lasting_name(self) -> str:
        """What it is known by from one run to the next. A generated name is used only once."""
        return self.key.server if self.has_a_name else self.key.url_digest

    @property
    def options(self) -> OAuthOptions:
        return self.plan.oauth or _NO_OPTIONS

    def log_in_fixes(self, purpose: str = "") -> list[LogIn]:
        """Return the fix of logging in. There is none for a server that has no name to log in by."""
        return [LogIn(self.key.server, self.server.agent, purpose=purpose)] if self.has_a_name else []

    def login_required(self, what_it_does: str) -> LoginRequiredError:
        """Return the error whose message is that sentence about the server."""
        fixes = self.log_in_fixes()
        advice = "" if fixes else "Save it with `boxd add NAME`, and then run `boxd login NAME`."
        return LoginRequiredError(f"{self.plan.host} {what_it_does}.", advice, fixes=fixes)


def login_key(server: Server, url: str) -> LoginKey:
    """`url` has its secrets filled in."""
    return LoginKey(server.draft_of or server.label, server.agent, hashlib.sha256(url.encode()).hexdigest())


def has_own_authorization(spec: ServerSpec) -> bool:
    """Tell whether a header of the spec's stands where a login's token would."""
    return any(name.lower() == "authorization" for name in spec.headers or ())
