"""The definitions that a server has offered, and that wait for an operator's approval."""

from collections.abc import Callable, Collection, Iterable, Iterator

from boxd.registry.pins.definitions import Definition, ToolKey, total_chars

# A server can offer tools without end. Past these sizes they are still held back, but are not remembered.
MAX_HELD_CHARS = 16 * 2**20
MAX_HELD_TOOLS = 20_000


class HeldDefinitions:
    """The latest held definition of each of one server's tools. They outlast the process that offered them.

    In the methods, `order` is the `ServerVersion.order` of the process whose list is being taken in.
    """

    def __init__(self, definitions: Iterable[Definition], on_change: Callable[[list[Definition]], None]) -> None:
        """`on_change` is called after each change but `clear`, with the definitions that were not held before."""
        self._definitions = {definition.key: definition for definition in definitions}
        self._on_change = on_change
        # The order of the last process that offered each one. An earlier process cannot tell that it is gone.
        self._offered_by: dict[ToolKey, int] = {}

    def __iter__(self) -> Iterator[Definition]:
        return iter(self._definitions.values())

    def __len__(self) -> int:
        return len(self._definitions)

    def take_in_page(self, page: list[Definition], accepted: Collection[str], order: int) -> None:
        """Hold each definition whose text is not `accepted`, and forget what was held before for the page's tools."""
        held = self._all_but({definition.key for definition in page}, order) if self._definitions else {}
        room = MAX_HELD_CHARS - total_chars(held.values())
        for definition in page:
            if definition.text not in accepted and len(definition.text) <= room and len(held) < MAX_HELD_TOOLS:
                key = definition.key
                held[key] = definition
                self._offered_by[key] = order
                room -= len(definition.text)
        self._replace(held)

    def withdraw(self, keys: Collection[ToolKey], order: int) -> None:
        """Forget the definitions of tools that a process has shown it does not offer."""
        self._replace(self._all_but(keys, order))

    def keep_only(self, texts: Collection[str]) -> None:
        self._replace({key: definition for key, definition in self._definitions.items() if definition.text in texts})

    def clear(self) -> None:
        self._definitions = {}
        self._offered_by = {}

    def _all_but(self, keys: Collection[ToolKey], order: int) -> dict[ToolKey, Definition]:
        """What stays held once a process has shown that it does not offer the held definitions with these keys."""
        staying = {}
        for key, definition in self._definitions.items():
            is_from_a_later_process = self._offered_by.get(key, 0) > order
            if key not in keys or is_from_a_later_process:
                staying[key] = definition
        return staying

    def _replace(self, held: dict[ToolKey, Definition]) -> None:
        for key in self._offered_by.keys() - held.keys():
            del self._offered_by[key]
        if held == self._definitions:
            return

        texts_before = {definition.text for definition in self}
        self._definitions = held
        self._on_change([definition for definition in self if definition.text not in texts_before])
