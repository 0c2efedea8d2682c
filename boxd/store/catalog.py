"""What the catalog keeps: the lists of stopped servers, the pinned definitions, and the names that it has given."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

Items = list[dict[str, Any]]


class CatalogTables:
    """In a listing's key, None stands for every agent that has no keys of its own."""

    def __init__(self, db: sqlite3.Connection, transaction: Callable[[], AbstractContextManager[None]]) -> None:
        self._db = db
        self._transaction = transaction

    def listing(self, server: str, agent: str | None, kind: str) -> Items | None:
        query = "SELECT items FROM listings WHERE server = ? AND agent = ? AND kind = ?"
        row = self._db.execute(query, (server, agent or "", kind)).fetchone()
        return json.loads(row[0]) if row else None

    def listed_agents(self, server: str) -> list[str | None]:
        rows = self._db.execute("SELECT DISTINCT agent FROM listings WHERE server = ?", (server,))
        return [agent or None for (agent,) in rows]

    def put_listing(self, server: str, agent: str | None, kind: str, items: Items) -> None:
        with self._transaction():
            self._db.execute(
                "REPLACE INTO listings VALUES (?, ?, ?, ?)", (server, agent or "", kind, json.dumps(items))
            )

    def drop_listings(self, server: str, agent: str | None) -> None:
        """Without `agent`, every agent's."""
        with self._transaction():
            self._db.execute("DELETE FROM listings WHERE server = ? AND agent = coalesce(?, agent)", (server, agent))

    def drop_listing(self, server: str, agent: str | None, kind: str) -> None:
        with self._transaction():
            query = "DELETE FROM listings WHERE server = ? AND agent = ? AND kind = ?"
            self._db.execute(query, (server, agent or "", kind))

    def pins(self, server: str) -> Items:
        """Each has a `tool`, and the `agent` for whose own keys it was accepted."""
        row = self._db.execute("SELECT tools FROM pins WHERE server = ?", (server,)).fetchone()
        return list(json.loads(row[0])) if row else []

    def pin(self, server: str, tools: Items) -> None:
        with self._transaction():
            self._db.execute("REPLACE INTO pins VALUES (?, ?)", (server, json.dumps(tools)))

    def names(self, kind: str) -> list[tuple[str, str, str]]:
        """Each name in the catalog, with its server and the server's own name for it. None is ever removed."""
        return self._db.execute("SELECT name, server, own FROM names WHERE kind = ?", (kind,)).fetchall()

    def add_names(self, kind: str, rows: Iterable[tuple[str, str, str]]) -> None:
        with self._transaction():
            self._db.executemany("INSERT INTO names VALUES (?, ?, ?, ?)", ((kind, *row) for row in rows))
