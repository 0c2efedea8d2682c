"""Opens the database, and carries out the operator's edits."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.store.bindings import BINDING_KEY_COLUMNS, BINDING_VALUE_COLUMNS, Bindings
from boxd.store.catalog import CatalogTables
from boxd.store.database import WRITE_FAILURES, Database, Statement
from boxd.store.memory_table import MemoryTable
from boxd.store.removals import Removals
from boxd.store.snapshot import Snapshot, StoredSecret, Token, token_digest

logger = logging.getLogger("boxd")

T = TypeVar("T")

# The tables that have rows about a saved server, beside `servers` itself.
_TABLES_ABOUT_A_SERVER = ("bindings", "listings", "pins", "agent_homes")
# How long to wait before a failed write in the background is tried again.
_RETRY_SEC = 5


class Store:
    """The daemon's database.

    Read `snapshot`, `bindings` and `catalog`. Each edit is one transaction, and shows in `snapshot` once it is on the
    disk. Make one edit at a time, and do not cancel it: the registry sees to both.

    Opening and closing block. In between, run `write_in_background` as a task.
    """

    def __init__(self, path: Path) -> None:
        self._database = Database(path)
        self._removals = Removals(path.with_name("removals"), self._database)
        self._tables: list[MemoryTable] = []
        self._has_unwritten_rows = asyncio.Event()

        self.snapshot = self._read_snapshot()
        self.bindings = Bindings(
            self._load("bindings", BINDING_KEY_COLUMNS, BINDING_VALUE_COLUMNS),
            saved_servers=lambda: self.snapshot.servers,
        )
        self.catalog = CatalogTables(
            listings=self._load("listings", ["server", "agent", "kind"], ["items", "source"]),
            agent_homes=self._load("agent_homes", ["server", "agent"], []),
            pins=self._load("pins", ["server"], ["tools", "state"]),
            names=self._load("names", ["kind", "name"], ["server", "own"]),
        )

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
        self._removals.finish_if_possible()
        for table in self._tables:
            with contextlib.suppress(*WRITE_FAILURES):
                table.flush_blocking()
        self._database.close()

    async def put_server(self, name: str, spec: ServerSpec) -> None:
        """Save a server, and drop the lists of its old spec. A server that is trusted has no pins."""
        is_new = name not in self.snapshot.servers
        statements = [Statement("REPLACE INTO servers (name, spec) VALUES (?, ?)", (name, json.dumps(spec.stored())))]
        if is_new:
            # A crash just after a removal can leave rows of an earlier server that had this name.
            statements += _deletions_about(name, _TABLES_ABOUT_A_SERVER)
        else:
            statements += _deletions_about(name, ["listings", "pins"] if spec.trusted else ["listings"])
        await self._database.write(*statements)

        if is_new:
            self._forget_server(name)
        self.catalog.drop_listings(name, None)
        if spec.trusted:
            self.catalog.drop_pins(name)
        self.snapshot = replace(self.snapshot, servers=_in_order({**self.snapshot.servers, name: spec}))

    async def remove_server(self, name: str) -> None:
        """Remove a server, and its place in every agent. A later one of that name must not get those agents' keys."""
        changed_agents = {}
        for agent_name, agent in self.snapshot.agents.items():
            if name in agent.servers:
                changed_agents[agent_name] = agent.model_copy(update={"servers": _without(agent.servers, name)})

        await self._database.write(
            Statement("DELETE FROM servers WHERE name = ?", (name,)),
            *_deletions_about(name, _TABLES_ABOUT_A_SERVER),
            *(_replace_agent(agent_name, agent) for agent_name, agent in changed_agents.items()),
        )

        self._forget_server(name)
        self.snapshot = replace(
            self.snapshot,
            servers=_without(self.snapshot.servers, name),
            agents={**self.snapshot.agents, **changed_agents},
        )

    async def put_agent(self, name: str, agent: AgentSpec) -> None:
        await self._database.in_writer_thread(self._removals.prepare_for, "agent", name)
        await self._database.write(_replace_agent(name, agent))

        if name not in self.snapshot.agents:
            # If an earlier agent of this name was removed on a full disk, its rows were loaded when the store opened.
            self.catalog.forget_agent(name, self.snapshot.servers)
        self.snapshot = replace(self.snapshot, agents=_in_order({**self.snapshot.agents, name: agent}))

    async def remove_agent(self, name: str) -> None:
        """Remove an agent. Its tokens go with it, or they would open a later agent of the same name."""
        await self._database.in_writer_thread(self._removals.remove, "agent", name)

        self.catalog.forget_agent(name, self.snapshot.servers)
        tokens = {digest: token for digest, token in self.snapshot.tokens.items() if token.agent != name}
        self.snapshot = replace(self.snapshot, agents=_without(self.snapshot.agents, name), tokens=tokens)

    async def add_token(self, token: Token, secret: str) -> None:
        digest = token_digest(secret)
        row = (token.name, digest, token.scope, token.created_at, token.agent, token.expires_at)
        await self._database.in_writer_thread(self._removals.prepare_for, "token", token.name)
        await self._database.write(
            Statement(
                "INSERT INTO tokens (name, hash, scope, created_at, agent, expires_at) VALUES (?, ?, ?, ?, ?, ?)", row
            )
        )

        self.snapshot = replace(
            self.snapshot,
            tokens={**self.snapshot.tokens, digest: token},
            refused_tokens=self.snapshot.refused_tokens - {token.name},
        )

    async def remove_token(self, name: str) -> None:
        """Remove a token. It is refused from now on, even if nothing can be written and this raises."""
        self.snapshot = replace(self.snapshot, refused_tokens=self.snapshot.refused_tokens | {name})
        await self._database.in_writer_thread(self._removals.remove, "token", name)

        tokens = {digest: token for digest, token in self.snapshot.tokens.items() if token.name != name}
        self.snapshot = replace(self.snapshot, tokens=tokens, refused_tokens=self.snapshot.refused_tokens - {name})

    async def put_secret(self, name: str, value: str) -> None:
        secret = StoredSecret(value, time.time())
        await self._database.write(
            Statement(
                "REPLACE INTO secrets (name, value, updated_at) VALUES (?, ?, ?)", (name, value, secret.updated_at)
            )
        )
        await self._database.in_writer_thread(self._database.drop_old_pages)

        self.snapshot = replace(self.snapshot, secrets={**self.snapshot.secrets, name: secret})

    async def remove_secret(self, name: str) -> None:
        await self._database.write(Statement("DELETE FROM secrets WHERE name = ?", (name,)))
        await self._database.in_writer_thread(self._database.drop_old_pages)

        self.snapshot = replace(self.snapshot, secrets=_without(self.snapshot.secrets, name))

    def _read_snapshot(self) -> Snapshot:
        servers = {}
        for name, spec in self._database.read("SELECT name, spec FROM servers"):
            servers[name] = ServerSpec.model_validate_json(spec)

        agents = {}
        for name, spec in self._database.read("SELECT name, spec FROM agents"):
            if not self._removals.is_agent_removed(name):
                agents[name] = AgentSpec.model_validate_json(spec)

        secrets = {}
        for name, value, updated_at in self._database.read("SELECT name, value, updated_at FROM secrets"):
            secrets[name] = StoredSecret(value, updated_at)

        tokens = {}
        rows = self._database.read("SELECT hash, name, scope, created_at, agent, expires_at FROM tokens")
        for digest, *fields in rows:
            token = Token(*fields)
            if not self._removals.is_token_removed(token.name, token.agent):
                tokens[digest] = token

        return Snapshot(_in_order(servers), _in_order(agents), secrets, tokens)

    def _load(self, name: str, key_columns: Sequence[str], value_columns: Sequence[str]) -> MemoryTable:
        table = MemoryTable(self._database, name, key_columns, value_columns, self._has_unwritten_rows.set)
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

    def _forget_server(self, name: str) -> None:
        self.bindings.forget_server(name)
        self.catalog.forget_server(name)


def _deletions_about(server: str, tables: Sequence[str]) -> list[Statement]:
    return [Statement(f"DELETE FROM {table} WHERE server = ?", (server,)) for table in tables]


def _replace_agent(name: str, agent: AgentSpec) -> Statement:
    return Statement("REPLACE INTO agents (name, spec) VALUES (?, ?)", (name, agent.model_dump_json()))


def _without(mapping: Mapping[str, T], removed: str) -> dict[str, T]:
    return {name: value for name, value in mapping.items() if name != removed}


def _in_order(mapping: Mapping[str, T]) -> dict[str, T]:
    return {name: mapping[name] for name in sorted(mapping)}
