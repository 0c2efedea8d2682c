"""One server's part of one of the catalog's lists."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from boxd.catalog.contents import ListContents
from boxd.errors import BoxdError
from boxd.protocol.messages import Message


@dataclass(frozen=True)
class CatalogEntry:
    """One tool, prompt, resource or template in the catalog. It is parsed when it is needed, and is not kept."""

    # Its name in the catalog. For a resource or a template, that is the URI which the server gave.
    name: str
    server: str
    trusted: bool
    # As the server gave it, with its own name.
    definition: Message


@dataclass(eq=False, slots=True)
class Offer:
    """What a caller is offered of one server's list. Offers are cached, so callers must not change them."""

    server: str
    trusted: bool = False
    # None if the server has given no list.
    contents: ListContents | None = None
    # The server's own name for each entry, by its name in the catalog.
    entries: dict[str, str] = field(default_factory=dict)
    # The same for the tools that only the pages of MCP Apps may call, and that a model must not be offered.
    for_apps: dict[str, str] = field(default_factory=dict)
    # The URI of the page of each tool that has one, by the tool's name in the catalog.
    pages: dict[str, str] = field(default_factory=dict)
    # The server's own names for the tools that wait for approval, and for those that can only be run as tasks.
    held: list[str] = field(default_factory=list)
    need_tasks: list[str] = field(default_factory=list)
    # Why the server has given no list, or no new one.
    error: BoxdError | None = None

    def has_any_of(self, names: set[str]) -> bool:
        """Whether it has an entry under one of these names."""
        return not (names.isdisjoint(self.entries) and names.isdisjoint(self.for_apps))

    def own_name(self, name: str) -> str | None:
        return self.entries.get(name) or self.for_apps.get(name)

    def entry(self, name: str) -> CatalogEntry:
        """Parse the entry that has this name in the catalog."""
        assert self.contents
        definition = self.contents.item(self.own_name(name) or "")
        assert definition is not None
        return CatalogEntry(name, self.server, self.trusted, definition)

    def size_of(self, name: str) -> int:
        """The length of an entry's JSON."""
        assert self.contents
        return self.contents.size_of(self.own_name(name) or "")

    def narrowed(self, is_enabled: Callable[[str], bool]) -> "Offer":
        """The offer with only the tools whose own names pass that test."""
        entries = {name: own_name for name, own_name in self.entries.items() if is_enabled(own_name)}
        for_apps = {name: own_name for name, own_name in self.for_apps.items() if is_enabled(own_name)}
        return replace(
            self,
            entries=entries,
            for_apps=for_apps,
            pages={name: page for name, page in self.pages.items() if name in entries or name in for_apps},
            held=list(filter(is_enabled, self.held)),
            need_tasks=list(filter(is_enabled, self.need_tasks)),
        )
