"""Loads the certificates that requests to remote servers, and those of their logins, are checked against."""

import asyncio
import ssl

from boxd import clock
from boxd.tasks import in_thread

# A certificate authority that is added to the machine, or removed, counts for new connections after this long.
KEPT_SEC = 60


class TrustedCertificates:
    """One copy of the machine's certificates. Each takes nearly a megabyte, and 50 ms to load."""

    def __init__(self) -> None:
        self._context: ssl.SSLContext | None = None
        self._loaded_at = 0.0
        self._loading = asyncio.Lock()

    async def context(self) -> ssl.SSLContext:
        """It is shared, so do not change it. Call this once httpx is loaded, which would stall the event loop."""
        from httpx2 import create_ssl_context

        async with self._loading:
            if self._context is None or clock.now() - self._loaded_at >= KEPT_SEC:
                self._context = await in_thread(create_ssl_context)
                self._loaded_at = clock.now()
            return self._context
