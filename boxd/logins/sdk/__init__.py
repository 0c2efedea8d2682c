"""boxd's use of the OAuth client in MCP's SDK.

The SDK does discovery, registration, PKCE and refreshes, and sees to it that racing refreshes use a token only once.
boxd gives it a `store` and a guarded `network`, signs its `assertions`, changes some `steps`, and words its `failures`.
"""

from boxd.logins.sdk.client import OAuthClient
from boxd.logins.sdk.network import GuardedTransport

__all__ = ["GuardedTransport", "OAuthClient"]
