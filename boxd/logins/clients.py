"""Makes OAuth clients, and loads the SDK for the first."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from boxd.logins.certificates import TrustedCertificates
from boxd.logins.keeper import LoginKeeper
from boxd.logins.pending import PendingLogin
from boxd.logins.target import LoginTarget
from boxd.model.config import Config
from boxd.tasks import in_thread

if TYPE_CHECKING:
    from mcp.client.oauth import InMemoryOAuthStore

    from boxd.logins.sdk import OAuthClient


class OAuthClients:
    """The maker of each `OAuthClient`, with what they all have in common."""

    def __init__(self, config: Callable[[], Config], keeper: LoginKeeper, certificates: TrustedCertificates) -> None:
        self._config = config
        self._keeper = keeper
        self._certificates = certificates
        # What can be got again without a person: recent registrations, and the tokens of client credentials.
        self._cache: InMemoryOAuthStore | None = None

    async def make(self, target: LoginTarget, pending: PendingLogin | None = None) -> "OAuthClient":
        """Only a client that is made for a `pending` login can store a new one."""
        # The SDK takes a second to load. In a thread that does not stall the other servers.
        await in_thread(importlib.import_module, "boxd.logins.sdk")
        from mcp.client.oauth import InMemoryOAuthStore

        from boxd.logins.sdk import GuardedTransport, OAuthClient

        self._cache = self._cache or InMemoryOAuthStore()
        transport = GuardedTransport(target, self._config, await self._certificates.context())
        return OAuthClient(target, transport, self._keeper, self._cache, pending)
