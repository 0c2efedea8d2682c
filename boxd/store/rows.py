"""SQL statements, and the checksum with which each row is written.

A migration that changes a table's rows, or adds a column that is not NULL in them, must set their checksums to NULL.
"""

import operator
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Statement:
    """One SQL statement with its parameters."""

    sql: str
    parameters: tuple[object, ...]
    # Whether its last parameter is the checksum of the others. That is left to the writer thread, as a row may be long.
    needs_checksum: bool = False

    def all_parameters(self) -> tuple[object, ...]:
        if self.needs_checksum:
            return (*self.parameters, checksum_of(self.parameters))
        return self.parameters


@dataclass(frozen=True, slots=True)
class Row:
    """A row as it was read. Bytes of a text that are not UTF-8 have become surrogate escapes."""

    id: int
    values: tuple[Any, ...]
    # None if it was written before schema 6.
    checksum: object

    @property
    def is_damaged(self) -> bool:
        """Whether it is known to differ from what was written. Without a checksum, most such changes do not show."""
        if self.checksum is not None:
            return self.checksum != checksum_of(self.values)
        return any(isinstance(value, bytes) or (isinstance(value, str) and not is_text(value)) for value in self.values)


def replace_row(table: str, columns: Sequence[str], values: Sequence[object]) -> Statement:
    """The statement that writes a row, in the place of any that has the same key."""
    placeholders = "?, " * len(columns)
    sql = f"REPLACE INTO {table} ({', '.join(columns)}, checksum) VALUES ({placeholders}?)"
    return Statement(sql, tuple(values), needs_checksum=True)


def checksum_of(values: Iterable[object]) -> int:
    """Compute a row's checksum. It is stored, so what goes into it must never change."""
    checksum = 0
    for column, value in enumerate(values):
        if value is None:
            continue
        if isinstance(value, str):
            written = value.encode(errors="surrogatepass")
        elif isinstance(value, int | float):
            # SQLite may give back 1.0 for 1, and gives 1 for True.
            written = repr(float(value)).encode()
        else:
            written = repr(value).encode()
        checksum = zlib.crc32(b"\0%d\0" % column, zlib.crc32(written, checksum))
    return checksum


def differs_in_a_byte_at_most(text: str, value: object) -> bool:
    """Tell whether a value that was read may be that text, with one byte flipped or none."""
    written = text.encode()
    read = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return len(written) == len(read) and sum(map(operator.ne, written, read)) <= 1


def is_text(value: object) -> bool:
    """Tell whether a value that was read is a text, and was valid UTF-8."""
    if not isinstance(value, str):
        return False
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True
