"""Which environment each server has."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields

from boxd.store.memory_table import MemoryTable, Values

# Stands for the server's name in the bindings of unsaved servers, whose own names do not last.
UNSAVED = ""
# Stands for it where an install has finished and whoever asked for it may have left.
UNCLAIMED = "*"


@dataclass(frozen=True)
class Binding:
    """The environment that a server got for a request, and the recipe and image it was made from."""

    server: str
    request: str
    recipe: str
    image: str
    # None records that there was nothing to install.
    environment: str | None
    used_at: float
    # Whether the server has answered on this environment. It is recorded only where drift could be looked for.
    has_answered: bool = False
    # The day of the package's release, if the dependencies are those of that day because the newest broke it.
    held_back_to: str | None = None
    # If those were tried in vain: a digest of what the server was given then, and the sentences that say what happened.
    tried_with: str | None = None
    try_failure: str | None = None


# The table has a column for each field.
BINDING_KEY_COLUMNS = ("server", "request")
BINDING_VALUE_COLUMNS = tuple(field.name for field in fields(Binding) if field.name not in BINDING_KEY_COLUMNS)


class Bindings:
    """The bindings of all servers. A saved server has one at most, and the unsaved ones have one for each request."""

    def __init__(self, table: MemoryTable, saved_servers: Callable[[], Collection[str]]) -> None:
        self._table = table
        self._saved_servers = saved_servers

    def for_saved_server(self, server: str) -> Binding | None:
        for key, values in self._table.group(server).items():
            return Binding(key[0], key[1], *values)
        return None

    def for_unsaved_request(self, request: str) -> Binding | None:
        values = self._table.get((UNSAVED, request))
        return None if values is None else Binding(UNSAVED, request, *values)

    async def put(self, binding: Binding) -> None:
        """Record a binding on the disk. If this raises, the server keeps the one that it had."""
        is_of_a_saved_server = binding.server not in (UNSAVED, UNCLAIMED)
        key = (binding.server, binding.request)
        await self._table.put_on_disk(key, _values_of(binding), replaces_its_group=is_of_a_saved_server)

    def amend(self, binding: Binding) -> None:
        """Record more about a binding, a moment later on the disk. It does nothing once that is out of date.

        It is out of date if the server has another environment by now, or has answered on this one.
        """
        key = (binding.server, binding.request)
        values = self._table.get(key)
        if values is None:
            return
        current = Binding(*key, *values)
        if current.environment == binding.environment and not current.has_answered:
            self._table.put(key, _values_of(binding))

    def forget_server(self, server: str) -> None:
        self._table.delete_group(server)

    def environments_for(self, recipe: str, image: str) -> list[str]:
        """The environments that any server got for this recipe and image, the newest first.

        One that a server was held back to is left out, since another server may work on newer dependencies.
        """
        found = set()
        for binding in self._all():
            if binding.held_back_to:
                continue
            if binding.environment and binding.recipe == recipe and binding.image == image:
                found.add(binding.environment)
        return sorted(found, reverse=True)

    def environments_in_use(self, *, unsaved_since: float) -> set[str]:
        """The environments that a saved server has, or that an unsaved one has used since that time."""
        uses = self.environment_uses()
        return {environment for environment, used_at in uses.items() if used_at is None or used_at >= unsaved_since}

    def images_in_use(self, *, unsaved_since: float) -> set[str]:
        """The ids of the images that a saved server has, or that an unsaved one has used since that time."""
        saved = self._saved_servers()
        images = set()
        for binding in self._all():
            is_recent = binding.server == UNSAVED and binding.used_at >= unsaved_since
            if is_recent or binding.server in saved:
                images.add(binding.image)
        return images

    def environment_uses(self) -> dict[str, float | None]:
        """When an unsaved server last used each environment, or None where a saved one has it."""
        saved = self._saved_servers()
        of_saved_servers = set()
        last_uses: dict[str, float] = {}
        for binding in self._all():
            if binding.environment is None:
                continue
            if binding.server in saved:
                of_saved_servers.add(binding.environment)
            elif binding.server == UNSAVED:
                last_uses[binding.environment] = max(binding.used_at, last_uses.get(binding.environment, 0))
        return {**last_uses, **dict.fromkeys(of_saved_servers)}

    def _all(self) -> Iterator[Binding]:
        for key, values in self._table.rows():
            yield Binding(key[0], key[1], *values)


def _values_of(binding: Binding) -> Values:
    return tuple(getattr(binding, column) for column in BINDING_VALUE_COLUMNS)
