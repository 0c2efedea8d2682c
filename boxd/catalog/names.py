"""The names that tools and prompts have in the catalog, such as `mcp__time__now`.

Once given, a name is kept for good, and never comes to mean anything else. What the server itself calls a tool or a
prompt is here called its own name.
"""

import functools
import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from boxd.store.catalog import CatalogTables, GivenName

_PREFIX = "mcp__"
_MAX_NAME_CHARS = 64
_HASH_CHARS = 8
# In a name that has to be cut, the server gets at most this much, so that some of the own name is left.
_SHORT_SERVER_CHARS = 20
# A server can make up names without end. Past this many, its new ones all have a hash, and are not recorded.
_MAX_FOR_A_SERVER = 10_000


class NameOwner(NamedTuple):
    """What a name in the catalog stands for."""

    server: str
    own_name: str


class CatalogNames:
    """All the names that have been given to one kind of thing: to tools, or to prompts."""

    def __init__(self, tables: CatalogTables, kind: str) -> None:
        self._tables = tables
        self._kind = kind
        # Owners are kept as plain tuples here, since the garbage collector stops visiting those.
        self._owners = {given.name: (given.server, given.own) for given in tables.names(kind)}
        self._names = {owner: name for name, owner in self._owners.items()}
        self._count_by_server = Counter(server for server, _ in self._names)
        # The names that may not be on the disk yet.
        self.unflushed: set[str] = set()

    async def flush(self) -> None:
        """Return once all the names given so far are on the disk."""
        flushed = set(self.unflushed)
        await self._tables.flush_names()
        self.unflushed -= flushed

    def owner(self, name: str) -> NameOwner | None:
        """What a name stands for, or None if it has never been given."""
        owner = self._owners.get(name)
        return NameOwner(*owner) if owner else None

    def give(self, server: str, own_names: Iterable[str]) -> dict[str, str]:
        """Map each of a server's own names to its name in the catalog. Call `flush` before anyone sees a new one."""
        names = {}
        for own_name in own_names:
            owner = NameOwner(server, own_name)
            names[own_name] = self._names.get(owner) or self._give_new(owner)
        return names

    def _give_new(self, owner: NameOwner) -> str:
        if self._count_by_server[owner.server] >= _MAX_FOR_A_SERVER:
            return self._free_hashed_name(owner)

        name = plain_name(owner.server, owner.own_name)
        if len(name) > _MAX_NAME_CHARS or name in self._owners:
            name = self._free_hashed_name(owner)

        self._tables.add_name(self._kind, GivenName(name, owner.server, owner.own_name))
        self.unflushed.add(name)
        self._owners[name] = (owner.server, owner.own_name)
        self._names[self._owners[name]] = name
        self._count_by_server[owner.server] += 1
        return name

    def _free_hashed_name(self, owner: NameOwner) -> str:
        attempt = 0
        while _hashed_name(owner, attempt) in self._owners:
            attempt += 1
        return _hashed_name(owner, attempt)


def plain_name(server: str, own_name: str) -> str:
    """The name that something gets unless that is taken or too long."""
    return f"{_PREFIX}{_with_underscores(server)}__{_with_underscores(own_name)}"


def could_name(name: str, server: str) -> bool:
    """Whether that could be the name of something of that server's, be it a plain name or one that was cut."""
    return name.startswith(_beginning_of_names(server))


@functools.lru_cache(maxsize=10_000)
def _beginning_of_names(server: str) -> str:
    return _PREFIX + f"{_with_underscores(server)}__"[:_SHORT_SERVER_CHARS]


def _hashed_name(owner: NameOwner, attempt: int) -> str:
    """The plain name, cut if need be, and then a hash. Each attempt gives another hash."""
    max_stem_chars = _MAX_NAME_CHARS - len("_") - _HASH_CHARS
    stem = plain_name(owner.server, owner.own_name)
    if len(stem) > max_stem_chars:
        stem = plain_name(owner.server[:_SHORT_SERVER_CHARS], owner.own_name)[:max_stem_chars]

    digest = hashlib.sha256(f"{attempt}/{owner.server}/{owner.own_name}".encode()).hexdigest()
    return f"{stem}_{digest[:_HASH_CHARS]}"


def _with_underscores(name: str) -> str:
    return re.sub("[^A-Za-z0-9]", "_", name)
