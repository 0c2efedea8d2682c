"""Shows an operator the tools that are held back, and accepts them, for `boxd trust` and the console."""

import asyncio
from dataclasses import replace

from boxd.catalog.kinds import TOOLS
from boxd.catalog.list_fetcher import admin_caller_for
from boxd.catalog.listings import Listings
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.errors import ConflictError, LoginRequiredError
from boxd.registry.agents import Caller
from boxd.registry.pins import Difference, Pins, ServerPins, differences_digest
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.relay.shared_processes import SharedProcesses
from boxd.telemetry.monitor import Monitor


class ToolReview:
    """The operator's review of a saved server's new and changed tools. Only admins may reach it."""

    def __init__(
        self,
        *,
        servers: Servers,
        pins: Pins,
        sources: SourceDigests,
        shared: SharedProcesses,
        listings: Listings,
        watchers: CatalogWatchers,
        monitor: Monitor,
    ) -> None:
        self._servers = servers
        self._pins = pins
        self._sources = sources
        self._shared = shared
        self._listings = listings
        self._watchers = watchers
        self._monitor = monitor

    async def differences(self, server: str) -> list[Difference]:
        """Find what is held back, from any agent. The server is started if nothing else can tell."""
        if self._servers.is_unsaved(server):
            raise ConflictError(f"The server {server!r} is not saved, so it is not in the catalog.", "Save it first.")
        # This raises if there is no such server.
        self._servers.get(server)

        pins = self._pins.for_server(server)
        if pins is not None:
            await self._bring_up_to_date(server, pins)
        return self.known_differences(server)

    def known_differences(self, server: str) -> list[Difference]:
        """Like `differences`, but it starts nothing and asks no process."""
        pins = self._pins.for_server(server)
        if pins is None:
            return []
        return pins.differences() + self._listings.instruction_pins.differences(server)

    async def trust(self, server: str, shown_digest: str | None) -> list[Difference]:
        """Accept the definitions that are held back, and give them.

        With `shown_digest`, nothing is accepted unless they are exactly those that the operator was shown.
        """
        differences = await self.differences(server)
        # There is no wait from here until the approval, so no other definition can slip in.
        if shown_digest is not None and shown_digest != differences_digest(differences):
            raise ConflictError("The tools have changed again since they were shown.", "Look at them once more.")

        pins = self._pins.for_server(server)
        if differences and pins is not None:
            self._listings.instruction_pins.approve(server)
            await pins.approve()
            tools = ", ".join(difference.tool for difference in differences)
            self._monitor.record_change("tools_trusted", server=server, tools=tools)
            self._watchers.tell(ListsChanged([server], agent=None, capabilities=[TOOLS.capability]))
        return differences

    async def _bring_up_to_date(self, server: str, pins: ServerPins) -> None:
        """Have the server's tools listed where need be. The pins see every list on its way through the relay."""
        await self._listings.follow_sources([server], Caller())

        # A process may have said that its tools have changed, and not have been asked for them since.
        callers = [admin_caller_for(shared.key) for shared in self._shared.running_for(server)]
        await asyncio.gather(*(self._listings.gather([server], caller, TOOLS, wait=None) for caller in callers))
        if callers:
            return

        # What a client was refused is shown as it was, since a new process may not offer it.
        if await self._holds_for_the_current_version(server, pins):
            return
        if self._listings.cached(server, Caller(), TOOLS):
            return
        try:
            await self._listings.fetch(server, Caller(), TOOLS)
        except LoginRequiredError:
            # Where only agents are logged in, the operator needs no account to review what they were offered.
            if not pins.has_pins:
                raise

    async def _holds_for_the_current_version(self, server: str, pins: ServerPins) -> bool:
        """Whether anything is held back, and the operator has changed nothing since the server was last listed."""
        version = self._pins.current_version(server)
        sources = await self._sources.digests([server])
        version = replace(version, source=sources.get(server))
        return bool(pins.held()) and not pins.is_behind(version)
