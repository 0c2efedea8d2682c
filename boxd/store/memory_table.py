"""Tables that are read from memory, and written to the disk in the background."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from boxd.store.database import Database, Statement
from boxd.tasks import uncancellable

# The values of a row's key columns, and those of its other columns.
Key = tuple[str, ...]
Values = tuple[Any, ...]


class MemoryTable:
    """A copy in memory of one table of the database.

    A change shows at once in what is read. It reaches the disk with the next `flush`, and if the disk does not take it,
    with a later one. Rows are grouped by the first column of their key, which is usually a server's name.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        key_columns: Sequence[str],
        value_columns: Sequence[str],
        on_change: Callable[[], None],
    ) -> None:
        self._database = database
        self._on_change = on_change
        self._groups: dict[str, dict[Key, Values]] = {}
        # The last change of each row that is not on the disk yet.
        self._unwritten: dict[Key, Statement] = {}
        self._flushing = asyncio.Lock()

        columns = [*key_columns, *value_columns]
        column_list = ", ".join(columns)
        placeholders = ", ".join("?" for _ in columns)
        has_the_key = " AND ".join(f"{column} = ?" for column in key_columns)
        self._replace_sql = f"REPLACE INTO {name} ({column_list}) VALUES ({placeholders})"
        self._delete_sql = f"DELETE FROM {name} WHERE {has_the_key}"

        for row in database.read(f"SELECT {column_list} FROM {name}"):
            key = row[: len(key_columns)]
            self._groups.setdefault(key[0], {})[key] = row[len(key_columns) :]

    def get(self, key: Key) -> Values | None:
        return self.group(key[0]).get(key)

    def group(self, first_column: str) -> Mapping[Key, Values]:
        """The rows whose key starts with that value."""
        return self._groups.get(first_column, {})

    def rows(self) -> Iterator[tuple[Key, Values]]:
        for group in self._groups.values():
            yield from group.items()

    def put(self, key: Key, values: Values) -> None:
        self._groups.setdefault(key[0], {})[key] = values
        self._write_soon(key, Statement(self._replace_sql, (*key, *values)))

    @uncancellable
    async def put_on_disk(self, key: Key, values: Values, *, replaces_its_group: bool = False) -> None:
        """Like `put`, but the row shows only once it is on the disk. If this raises, nothing has changed."""
        async with self._flushing:
            replaced = list(self.group(key[0])) if replaces_its_group else []
            deletions = [Statement(self._delete_sql, each) for each in replaced]
            await self._database.write(*deletions, Statement(self._replace_sql, (*key, *values)))

            group = self._groups.setdefault(key[0], {})
            for each in (*replaced, key):
                group.pop(each, None)
                self._unwritten.pop(each, None)
            group[key] = values

    def delete(self, key: Key) -> None:
        """Delete the row, if there is one."""
        if self.get(key) is None:
            return
        group = self._groups[key[0]]
        del group[key]
        if not group:
            del self._groups[key[0]]
        self._write_soon(key, Statement(self._delete_sql, key))

    def delete_group(self, first_column: str) -> None:
        for key in list(self.group(first_column)):
            self.delete(key)

    async def flush(self) -> None:
        """Return once all the changes so far are on the disk, or raise why they are not."""
        if not self._unwritten:
            return
        async with self._flushing:
            batch = dict(self._unwritten)
            if not batch:
                return
            await self._database.write(*batch.values())
            for key, statement in batch.items():
                # A row that was changed again during the write still has to be written.
                if self._unwritten[key] is statement:
                    del self._unwritten[key]

    def flush_blocking(self) -> None:
        """Like `flush`, for when the event loop has ended."""
        self._database.commit(self._unwritten.values())
        self._unwritten.clear()

    def _write_soon(self, key: Key, statement: Statement) -> None:
        self._unwritten[key] = statement
        self._on_change()
