"""Puts off loading Streamable HTTP until a client asks for it."""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog
from boxd.catalog.listings import Listings
from boxd.model.config import Config
from boxd.relay.connector import Connector
from boxd.tasks import in_thread

if TYPE_CHECKING:
    from boxd.api.streamable import Streamable


class LazyStreamable:
    """The daemon's `Streamable`, made on first use. It needs MCP's SDK, which costs a second and tens of megabytes."""

    def __init__(
        self,
        config: Callable[[], Config],
        connector: Connector,
        catalog: Catalog,
        calls: CatalogCalls,
        listings: Listings,
    ) -> None:
        self._config = config
        self._connector = connector
        self._catalog = catalog
        self._calls = calls
        self._listings = listings
        self._loaded: Streamable | None = None

    async def get(self) -> "Streamable":
        """Return the `Streamable`. The first call imports it in a thread, so that other clients are still served."""
        if self._loaded is None:
            module = await in_thread(importlib.import_module, "boxd.api.streamable")
            # Another request may have made it during the import.
            if self._loaded is None:
                self._loaded = module.Streamable(
                    self._config, self._connector, self._catalog, self._calls, self._listings
                )
        return self._loaded

    def dismiss(self, token: str) -> None:
        """End the HTTP sessions that were opened with this token."""
        if self._loaded:
            self._loaded.sessions.dismiss(token)

    def follow_idle_timeouts(self, seconds: Mapping[str, float]) -> None:
        """Apply servers' new `idle_timeout_sec`, by their names, to the HTTP sessions that are open."""
        if self._loaded:
            self._loaded.sessions.follow_idle_timeouts(seconds)

    async def close(self) -> None:
        """End every HTTP session."""
        if self._loaded:
            await self._loaded.close()
