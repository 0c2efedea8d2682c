"""Tables that are read from memory, and written to the disk in the background."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from boxd.store.database import WRITE_FAILURES, Database
from boxd.store.rows import Statement, replace_row
from boxd.tasks import uncancellable

# The values of a row's key columns, and those of its other columns.
Key = tuple[str, ...]
Values = tuple[Any, ...]


class MemoryTable:
    """A copy in memory of one table of the database.

    A change shows at once in what is read. It reaches the disk with the next `flush`, and if the disk does not take it,
    with a later one. Rows are grouped by the first column of their key, which is usually a server's name.

    A damaged row is left out, and its key is in `damaged`. `has_right_shape` is given the values of each row that has
    no checksum, and tells whether it is sound.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        key_columns: Sequence[str],
        value_columns: Sequence[str],
        on_change: Callable[[], None],
        has_right_shape: Callable[..., bool] | None = None,
    ) -> None:
        self._database = database
        self._name = name
        self._columns = [*key_columns, *value_columns]
        self._on_change = on_change
        self._groups: dict[str, dict[Key, Values]] = {}
        # The last change of each row that is not on the disk yet.
        self._unwritten: dict[Key, Statement] = {}
        self._flushing = asyncio.Lock()

        has_the_key = " AND ".join(f"{column} = ?" for column in key_columns)
        self._delete_sql = f"DELETE FROM {name} WHERE {has_the_key}"

        # By the id of each one's row.
        self.damaged: dict[int, Key] = {}
        # Thousands of agents may keep the same list, and then they share one text.
        seen: dict[object, object] = {}
        for row in database.read_rows(name, self._columns):
            key = row.values[: len(key_columns)]
            has_wrong_shape = row.checksum is None and has_right_shape and not has_right_shape(*row.values)
            if row.is_damaged or has_wrong_shape:
                self.damaged[row.id] = key
            else:
                values = row.values[len(key_columns) :]
                shared = tuple(seen.setdefault(each, each) if isinstance(each, str) else each for each in values)
                self._groups.setdefault(key[0], {})[key] = shared

    def drop_damaged(self) -> None:
        """Delete the damaged rows from the database, if it takes that. This blocks."""
        with contextlib.suppress(*WRITE_FAILURES):
            self._database.commit(
                Statement(f"DELETE FROM {self._name} WHERE rowid = ?", (row,)) for row in self.damaged
            )

    def stand_in(self, key: Key, values: Values) -> None:
        """Have a row in memory alone, in the place of a damaged one."""
        self._groups.setdefault(key[0], {})[key] = values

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
        self._write_soon(key, replace_row(self._name, self._columns, (*key, *values)))

    @uncancellable
    async def put_on_disk(self, key: Key, values: Values, *, replaces_its_group: bool = False) -> None:
        """Like `put`, but the row shows only once it is on the disk. If this raises, nothing has changed."""
        async with self._flushing:
            replaced = list(self.group(key[0])) if replaces_its_group else []
            deletions = [Statement(self._delete_sql, each) for each in replaced]
            await self._database.write([*deletions, replace_row(self._name, self._columns, (*key, *values))])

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

    def delete_where(self, is_unwanted: Callable[[Key], bool]) -> None:
        unwanted = [key for group in self._groups.values() for key in group if is_unwanted(key)]
        for key in unwanted:
            self.delete(key)

    async def flush(self) -> None:
        """Return once all the changes so far are on the disk, or raise why they are not."""
        if not self._unwritten:
            return
        async with self._flushing:
            batch = dict(self._unwritten)
            if not batch:
                return
            await self._database.write(batch.values())
            for key, statement in batch.items():
                # A row that was changed again during the write still has to be written.
                if self._unwritten[key] is statement:
                    del self._unwritten[key]

    def flush_blocking(self) -> None:
        """Like `flush`, for when the event loop has ended."""
        if self._unwritten:
            self._database.commit(self._unwritten.values())
        self._unwritten.clear()

    def _write_soon(self, key: Key, statement: Statement) -> None:
        self._unwritten[key] = statement
        self._on_change()
