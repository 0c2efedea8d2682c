"""Opens the database, and carries out the operator's edits."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from boxd.model.agent import AgentSpec
from boxd.model.edits import keeps_its_lists
from boxd.model.server import ServerSpec
from boxd.store import records, shapes
from boxd.store.bindings import BINDING_KEY_COLUMNS, BINDING_VALUE_COLUMNS, Bindings
from boxd.store.catalog import LISTING_VALUE_COLUMNS, PIN_VALUE_COLUMNS, CatalogTables
from boxd.store.damage import DamagedRecord, RecordKind
from boxd.store.database import WRITE_FAILURES, Database, damaged_database_error
from boxd.store.logins import LOGIN_KEY_COLUMNS, LOGIN_VALUE_COLUMNS, LoginTables
from boxd.store.memory_table import MemoryTable
from boxd.store.removals import MARKERS_NAME, Removals
from boxd.store.rows import Statement, differs_in_a_byte_at_most
from boxd.store.snapshot import StoredSecret, Token, token_digest

logger = logging.getLogger("boxd")

T = TypeVar("T")

# How long to wait before a failed write in the background is tried again.
_RETRY_SEC = 5
# These take the place of a server's damaged pins. With no pins at all, its next list would be accepted unseen.
_STAND_IN_PINS = json.dumps([{"tool": {"name": "(damaged)"}, "agent": None, "client": None, "after_use": False}])
_STAND_IN_PIN_STATE = json.dumps({"updates": 0})
_STAND_IN_INSTRUCTIONS = json.dumps({"pinned": {"": {"text": "", "spec": "", "source": None}}})


@dataclass(frozen=True)
class Batch:
    """Servers and agents to save and to remove in one transaction. No saved agent may have a removed server."""

    servers: Mapping[str, ServerSpec] = field(default_factory=dict)
    agents: Mapping[str, AgentSpec] = field(default_factory=dict)
    removed_servers: Set[str] = frozenset()
    removed_agents: Set[str] = frozenset()
    # Secrets that do not exist yet, and that are saved with the servers that name them.
    new_secrets: Mapping[str, StoredSecret] = field(default_factory=dict)


class Store:
    """The daemon's database.

    Read `snapshot`, `bindings`, `catalog` and `logins`. Each edit is one transaction, and shows in `snapshot` once it
    is on the disk. Make one edit at a time, and do not cancel it: the registry sees to both.

    Opening and closing block. In between, run `write_in_background` as a task. `Database` explains `reclaim_directory`.
    """

    def __init__(self, path: Path, reclaim_directory: Callable[[], None] | None = None) -> None:
        markers = path.with_name(MARKERS_NAME)
        # SQLite takes an empty file for a new database. The markers show that this one had records.
        if path.exists() and path.stat().st_size == 0 and any(markers.glob("*")):
            raise damaged_database_error(path, "it is empty")

        self._database = Database(path, reclaim_directory)
        records.mend_names(self._database)
        self._removals = Removals(markers, self._database)
        self._tables: list[MemoryTable] = []
        self._has_unwritten_rows = asyncio.Event()

        self.snapshot = records.read_snapshot(self._database, self._removals.pending)
        self.bindings = Bindings(
            self._load_notes("bindings", BINDING_KEY_COLUMNS, BINDING_VALUE_COLUMNS), saved_servers=self._server_names
        )
        self._listings = self._load_notes(
            "listings", ["server", "agent", "kind"], LISTING_VALUE_COLUMNS, shapes.is_a_listing
        )
        self._agent_homes = self._load_notes("agent_homes", ["server", "agent"], [])
        self._pins = self._load_pins()
        self.catalog = CatalogTables(
            listings=self._listings,
            agent_homes=self._agent_homes,
            pins=self._pins,
            names=self._load_notes("names", ["kind", "name"], ["server", "own"]),
        )
        self.logins = self._load_logins()

    def damaged(self) -> list[DamagedRecord]:
        """The damaged records that have not been replaced or removed yet."""
        pins = [DamagedRecord("pins", key[0]) for key, values in self._pins.rows() if values[0] == _STAND_IN_PINS]
        return sorted([*self.snapshot.damaged, *pins])

    async def check_writable(self) -> None:
        """Raise the error that a save would get now. It is cheap, and writes the database again if it was deleted."""
        await self._database.in_writer_thread(self._database.check_writable)
        if any(self._removals.pending.values()):
            await self._database.in_writer_thread(self._removals.finish_if_possible)

    async def write_in_background(self) -> None:
        """Write the changes of `bindings` and `catalog` as they come, until this is cancelled."""
        was_failing = False
        while True:
            await self._has_unwritten_rows.wait()
            self._has_unwritten_rows.clear()
            failure = await self._flush_tables()
            if failure and not was_failing:
                logger.warning("Cannot write to the database: %s", failure)
            was_failing = failure is not None
            if failure:
                # Nothing tells when a full disk has room again.
                await asyncio.sleep(_RETRY_SEC)
                self._has_unwritten_rows.set()

    def close(self) -> None:
        # Whoever deletes the state and then stops the daemon wants it gone.
        if self._database.is_in_place():
            self._removals.finish_if_possible()
            for table in self._tables:
                with contextlib.suppress(*WRITE_FAILURES):
                    table.flush_blocking()
        self._database.close()

    async def put_server(self, name: str, spec: ServerSpec) -> None:
        await self.put_batch(Batch(servers={name: spec}))

    async def put_agent(self, name: str, agent: AgentSpec) -> None:
        await self.put_batch(Batch(agents={name: agent}))

    async def put_batch(self, batch: Batch) -> None:
        """Save and remove servers and agents, all or none.

        A saved server loses its lists if they may have changed, and its pins if it is trusted.
        """
        database = self._database
        outdated = await database.in_writer_thread(self._prepare_for, batch)
        await database.write(self._statements_for(batch, outdated))
        if batch.removed_servers or batch.removed_agents:
            await database.in_writer_thread(self._clear_up_after, batch)
        await self._take_in(batch, outdated)

    async def remove_server(self, name: str) -> None:
        """Remove a server, and its place in every agent. This works on a full disk."""
        await self._database.in_writer_thread(self._removals.remove, "server", name)
        await self._take_in(Batch(removed_servers={name}))

    async def remove_agent(self, name: str) -> None:
        """Remove an agent and its tokens. This works on a full disk."""
        await self._database.in_writer_thread(self._removals.remove, "agent", name)
        await self._take_in(Batch(removed_agents={name}))

    async def add_token(self, token: Token, secret: str) -> None:
        digest = token_digest(secret)
        await self._database.in_writer_thread(self._removals.prepare_for, "token", [token.name])
        await self._database.write([records.write_token(token, digest)])

        self.snapshot = replace(
            self.snapshot,
            tokens={**self.snapshot.tokens, digest: token},
            refused_tokens=self.snapshot.refused_tokens - {token.name},
            damaged=self.snapshot.damaged - _as_damaged("token", [token.name]),
        )

    async def remove_token(self, name: str) -> None:
        """Remove a token. It is refused from now on, even if nothing can be written and this raises."""
        self.snapshot = replace(self.snapshot, refused_tokens=self.snapshot.refused_tokens | {name})
        await self._database.in_writer_thread(self._removals.remove, "token", name)

        self.snapshot = replace(
            self.snapshot,
            tokens={digest: token for digest, token in self.snapshot.tokens.items() if token.name != name},
            refused_tokens=self.snapshot.refused_tokens - {name},
            damaged=self.snapshot.damaged - _as_damaged("token", [name]),
        )

    async def put_secret(self, name: str, value: str) -> None:
        secret = StoredSecret(value, time.time())
        await self._database.in_writer_thread(self._removals.prepare_for, "secret", [name])
        await self._database.write([records.write_secret(name, secret)])
        await self._database.in_writer_thread(self._database.drop_old_pages)

        damaged = self.snapshot.damaged - _as_damaged("secret", [name])
        self.snapshot = replace(self.snapshot, secrets={**self.snapshot.secrets, name: secret}, damaged=damaged)

    async def remove_secret(self, name: str) -> None:
        """Remove a secret. This works on a full disk."""
        await self._database.in_writer_thread(self._removals.remove, "secret", name)

        damaged = self.snapshot.damaged - _as_damaged("secret", [name])
        self.snapshot = replace(self.snapshot, secrets=_edited(self.snapshot.secrets, {}, {name}), damaged=damaged)

    def _prepare_for(self, batch: Batch) -> set[str]:
        """Make a batch's markers, and give the servers whose lists it outdates. This blocks."""
        self._removals.prepare_for("server", batch.servers)
        self._removals.prepare_for("agent", batch.agents)
        if batch.new_secrets:
            self._removals.prepare_for("secret", batch.new_secrets)
        saved = self.snapshot.servers
        return {
            name for name, spec in batch.servers.items() if not (name in saved and keeps_its_lists(saved[name], spec))
        }

    def _statements_for(self, batch: Batch, outdated: Set[str]) -> Iterator[Statement]:
        """The statements of a batch. They are made as the writer thread asks for them, and so not on the loop."""
        yield from records.delete_records(self._database, "agent", batch.removed_agents)
        yield from records.delete_records(self._database, "server", batch.removed_servers)
        for name, spec in batch.servers.items():
            yield records.write_server(name, spec)
            if self._is_new_server(name):
                # A crash just after a removal can leave rows of an earlier server that had this name.
                yield from records.delete_about_server(name)
                continue
            if name in outdated:
                yield from records.delete_about_server(name, ["listings"])
            if self._has_another_url(name, spec):
                yield from records.delete_about_server(name, ["logins"])
            if spec.trusted:
                yield from records.delete_about_server(name, ["pins"])
        for name, agent in batch.agents.items():
            yield records.write_agent(name, agent)
        for name, secret in batch.new_secrets.items():
            yield records.write_secret(name, secret)

    def _clear_up_after(self, batch: Batch) -> None:
        """Delete the traces of what a batch has removed. This blocks."""
        self._database.drop_old_pages()
        self._removals.forget("server", batch.removed_servers)
        self._removals.forget("agent", batch.removed_agents)

    async def _take_in(self, batch: Batch, outdated: Set[str] = frozenset()) -> None:
        """Make memory agree with a batch that is on the disk. All of it shows at once."""
        before = self.snapshot
        saved_agents = batch.agents
        if batch.removed_servers:
            # Thousands of agents may have had them.
            lessened = await self._database.in_writer_thread(
                records.agents_without, before.agents, batch.removed_servers
            )
            saved_agents = {**lessened, **batch.agents}

        for name in [*batch.removed_servers, *filter(self._is_new_server, batch.servers)]:
            self.bindings.forget_server(name)
            self.catalog.forget_server(name)
            self.logins.forget_server(name)
        for name in outdated:
            self.catalog.drop_listings(name, None)
        for name, spec in batch.servers.items():
            if self._has_another_url(name, spec):
                self.logins.drop_logins(name)
            if spec.trusted:
                self.catalog.drop_pins(name)

        # If an earlier agent of a new one's name was removed on a full disk, its rows were loaded at the start.
        new_agents = {
            name for name in batch.agents if name not in before.agents and not before.is_damaged("agent", name)
        }
        self._forget_agents(new_agents | batch.removed_agents)

        tokens = self.snapshot.tokens
        if batch.removed_agents:
            tokens = {digest: token for digest, token in tokens.items() if token.agent not in batch.removed_agents}
        damaged = before.damaged
        if damaged:
            damaged -= _as_damaged("server", [*batch.servers, *batch.removed_servers])
            damaged -= _as_damaged("agent", [*batch.agents, *batch.removed_agents])
        self.snapshot = replace(
            self.snapshot,
            servers=_edited(before.servers, batch.servers, batch.removed_servers),
            agents=_edited(before.agents, saved_agents, batch.removed_agents),
            secrets=_edited(self.snapshot.secrets, batch.new_secrets, set()),
            tokens=tokens,
            damaged=damaged,
        )

    def _forget_agents(self, agents: Set[str]) -> None:
        if agents:
            # In both tables, the agent is the second column of the key.
            self._listings.delete_where(lambda key: key[1] in agents)
            self._agent_homes.delete_where(lambda key: key[1] in agents)
            self.logins.forget_agents(agents)

    def _has_another_url(self, name: str, spec: ServerSpec) -> bool:
        saved = self.snapshot.servers.get(name)
        return saved is not None and saved.url != spec.url

    def _is_new_server(self, name: str) -> bool:
        """A server that replaces a damaged one is not new, and keeps its pins and its environment."""
        return name not in self.snapshot.servers and not self.snapshot.is_damaged("server", name)

    def _server_names(self) -> Collection[str]:
        """The names of the saved servers, with those that are damaged."""
        damaged = {record.name for record in self.snapshot.damaged if record.kind == "server"}
        return self.snapshot.servers.keys() | damaged if damaged else self.snapshot.servers

    def _load_notes(
        self,
        name: str,
        key_columns: Sequence[str],
        value_columns: Sequence[str],
        has_right_shape: Callable[..., bool] | None = None,
    ) -> MemoryTable:
        """Load a table whose rows boxd can make again, and drop those that are damaged."""
        on_change = self._has_unwritten_rows.set
        table = MemoryTable(self._database, name, key_columns, value_columns, on_change, has_right_shape)
        if table.damaged:
            logger.warning("Dropped the damaged rows of %s, which boxd will make again: %d", name, len(table.damaged))
            table.drop_damaged()
        self._tables.append(table)
        return table

    def _load_logins(self) -> LoginTables:
        """A login whose row is damaged is dropped, and its server then asks for another."""
        table = self._load_notes("logins", LOGIN_KEY_COLUMNS, LOGIN_VALUE_COLUMNS, shapes.never_lacks_a_checksum)
        issuers = self._load_notes("login_issuers", ["server", "client_id"], ["issuer"], shapes.never_lacks_a_checksum)
        logins = LoginTables(self._database, table, issuers)
        if table.damaged:
            # A list that was read with a lost login must not be shared. The damage may be in the server's name.
            for name, spec in self.snapshot.servers.items():
                if spec.url:
                    self.catalog.drop_listings(name, None)
        # An unsaved server may take the name of one that was removed on a full disk.
        for server in self._removals.pending["server"]:
            logins.forget_server(server)
        return logins

    def _load_pins(self) -> MemoryTable:
        on_change = self._has_unwritten_rows.set
        table = MemoryTable(self._database, "pins", ["server"], PIN_VALUE_COLUMNS, on_change, shapes.are_pins)
        for (damaged_name,) in table.damaged.values():
            # The damage may be in the name itself.
            for server in self._server_names():
                if table.get((server,)) or not differs_in_a_byte_at_most(server, damaged_name):
                    continue
                table.stand_in((server,), (_STAND_IN_PINS, _STAND_IN_PIN_STATE, _STAND_IN_INSTRUCTIONS))
                # Its tools must be listed again, to be held back and shown to the operator.
                self._listings.delete_group(server)
        self._tables.append(table)
        return table

    async def _flush_tables(self) -> Exception | None:
        """Flush each table, whether or not the others can be. Gives the last failure."""
        failure = None
        for table in self._tables:
            try:
                await table.flush()
            except WRITE_FAILURES as error:
                failure = error
        return failure


def _edited(mapping: Mapping[str, T], saved: Mapping[str, T], removed: Set[str]) -> Mapping[str, T]:
    """A mapping after an edit, in the order of its names. If the edit leaves it alone, it is the same object."""
    if not saved and not removed:
        return mapping
    edited = {**mapping, **saved}
    has_new_names = len(edited) > len(mapping)
    for name in removed:
        edited.pop(name, None)
    return records.in_order(edited) if has_new_names else edited


def _as_damaged(kind: RecordKind, names: Collection[str]) -> set[DamagedRecord]:
    return {DamagedRecord(kind, name) for name in names}
