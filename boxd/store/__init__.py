"""What must outlive the daemon, in one SQLite file.

The event loop never waits for the disk. Everything is read into memory when the store opens, and one thread writes.

- What an operator edits (servers, agents, secrets and tokens) is read from a `Snapshot`. An edit is one transaction,
  and a new snapshot replaces the old one only when that is on the disk.
- What boxd notes for itself (bindings, lists, pins and names) is in `MemoryTable`s. Most of it changes at once,
  and reaches the disk a moment later.

Each row has a checksum. A damaged row that boxd can make again is dropped, and any other is a `DamagedRecord`.
"""

from boxd.store.bindings import UNCLAIMED, UNSAVED, Binding, Bindings
from boxd.store.damage import DamagedRecord
from boxd.store.snapshot import Snapshot, Token, TokenScope
from boxd.store.store import Batch, Store

__all__ = [
    "UNCLAIMED",
    "UNSAVED",
    "Batch",
    "Binding",
    "Bindings",
    "DamagedRecord",
    "Snapshot",
    "Store",
    "Token",
    "TokenScope",
]
