"""The names that tools and prompts have in the catalog. Once given, a name is kept for good."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from boxd.store.catalog import CatalogTables, GivenName

MAX_NAME_CHARS = 64
_HASH_CHARS = 8
_SHORT_SERVER_CHARS = 20
# A server can make up names without end. Past this many, its new ones all have a hash, and are not recorded.
_MAX_FOR_A_SERVER = 10_000


class CatalogNames:
    def __init__(self, tables: CatalogTables, kind: str) -> None:
        self._tables = tables
        self._kind = kind
        self._owners = {given.name: (given.server, given.own) for given in tables.names(kind)}
        self._names = {owner: name for name, owner in self._owners.items()}
        self._counts = Counter(server for server, _ in self._names)

    def owner(self, name: str) -> tuple[str, str] | None:
        """The server, and its own name for it."""
        return self._owners.get(name)

    def give(self, server: str, owns: Iterable[str]) -> dict[str, str]:
        """The name for each of a server's own. Flush the names before anyone sees a new one."""
        names, new = dict[str, str](), dict[str, str]()
        for own in owns:
            if (name := self._names.get((server, own))) is None:
                has_room = self._counts[server] + len(new) < _MAX_FOR_A_SERVER
                candidates = _candidates(server, own, plain=has_room)
                name = next(each for each in candidates if each not in self._owners and each not in new)
                new |= {name: own} if has_room else {}
            names[own] = name
        if new:
            for name, own in new.items():
                self._tables.add_name(self._kind, GivenName(name, server, own))
            self._owners |= {name: (server, own) for name, own in new.items()}
            self._names |= {(server, own): name for name, own in new.items()}
            self._counts[server] += len(new)
        return names


def plain_name(server: str, own: str) -> str:
    """The name that something gets unless that is taken or too long."""
    return f"mcp__{_plain(server)}__{_plain(own)}"


def could_name(name: str, server: str) -> bool:
    """Whether it could be the name of something of that server's."""
    return name.startswith(f"mcp__{_plain(server)}__"[: len("mcp__") + _SHORT_SERVER_CHARS])


def _candidates(server: str, own: str, *, plain: bool) -> Iterator[str]:
    whole = plain_name(server, own)
    if plain and len(whole) <= MAX_NAME_CHARS:
        yield whole
    room = MAX_NAME_CHARS - _HASH_CHARS - 1
    stem = whole if len(whole) <= room else f"mcp__{_plain(server)[:_SHORT_SERVER_CHARS]}__{_plain(own)}"[:room]
    for attempt in itertools.count():
        yield f"{stem}_{hashlib.sha256(f'{attempt}/{server}/{own}'.encode()).hexdigest()[:_HASH_CHARS]}"


def _plain(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)
