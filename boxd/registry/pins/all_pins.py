"""The table of every saved server's pins."""

import itertools

from boxd.registry.changes import Changes, PinsChanged
from boxd.registry.pins.definitions import Definition
from boxd.registry.pins.server_pins import ServerPins
from boxd.registry.pins.versions import ServerVersion, spec_digest
from boxd.store import Store


class Pins:
    """The pins of all saved servers. Those of a server are read from the store when they are first needed."""

    def __init__(self, store: Store, changes: Changes) -> None:
        self._store = store
        self._changes = changes
        self._loaded: dict[str, ServerPins] = {}
        self._start_orders = itertools.count(1)

        # Pins in an older database do not say which spec they are from. Loading them records the present one, and that
        # must happen before it can be edited.
        for server in store.catalog.servers_without_pin_state():
            self.for_server(server)

    def for_server(self, server: str) -> ServerPins | None:
        """A server's pins, or None if it is trusted or is not saved."""
        spec = self._store.snapshot.servers.get(server)
        if spec is None or spec.trusted:
            return None
        if server not in self._loaded:
            self._loaded[server] = ServerPins(server, spec, self._store.catalog, self._publish)
        return self._loaded[server]

    def current_version(self, server: str) -> ServerVersion:
        """The version of a process that starts now. It lacks the source, whose digest takes time to compute."""
        order = next(self._start_orders)
        pins = self.for_server(server)
        if pins is None:
            return ServerVersion(spec="", order=order)
        spec = self._store.snapshot.servers[server]
        return ServerVersion(spec=spec_digest(spec, pins.updates), order=order)

    def follow(self, server: str) -> None:
        """Act on an edit of a server. If it was removed or became trusted, the store has deleted its pins."""
        if server in self._loaded and self.for_server(server) is None:
            self._loaded.pop(server).note_removal()

    def _publish(self, server: str, definitions: list[Definition]) -> None:
        self._changes.publish(PinsChanged(server, tuple(definitions)))
