"""The clients that want to hear when a list in the catalog changes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class ListsChanged:
    """The news that some servers' lists may be different now."""

    servers: Collection[str]
    # The one agent whom it concerns, or None for everyone.
    agent: str | None
    # Any of `tools`, `prompts` and `resources`.
    capabilities: Collection[str]


class CatalogWatchers:
    """Tells each watching client of a change once, however many servers it is about."""

    def __init__(self) -> None:
        self._watchers: list[Callable[[ListsChanged], None]] = []

    def add(self, watcher: Callable[[ListsChanged], None]) -> Callable[[], None]:
        """Add a watcher, and give the function that removes it again."""
        self._watchers.append(watcher)
        return partial(self._watchers.remove, watcher)

    def tell(self, change: ListsChanged) -> None:
        """Call every watcher, which decides for itself whether the change concerns its client."""
        # A watcher may be removed during its call, so the list is copied.
        for watcher in list(self._watchers):
            watcher(change)
