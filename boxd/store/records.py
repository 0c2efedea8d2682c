"""How servers, agents, secrets and tokens are written as rows, and read back. These functions block."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeVar, get_args

from boxd.errors import BoxdError
from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.store.damage import DamagedRecord, RecordKind
from boxd.store.database import WRITE_FAILURES, Database
from boxd.store.rows import Row, Statement, is_text, replace_row
from boxd.store.snapshot import Snapshot, StoredSecret, Token, TokenScope

T = TypeVar("T")

TABLES: dict[RecordKind, str] = {"server": "servers", "agent": "agents", "secret": "secrets", "token": "tokens"}
# The tables that have rows about a saved server, beside `servers` itself.
TABLES_ABOUT_A_SERVER = ("bindings", "listings", "pins", "agent_homes", "logins", "login_issuers")

_COLUMNS: dict[RecordKind, tuple[str, ...]] = {
    "server": ("name", "spec"),
    "agent": ("name", "spec"),
    "secret": ("name", "value", "updated_at"),
    "token": ("name", "hash", "scope", "created_at", "agent", "expires_at"),
}
# Beyond ASCII anything may be a letter, since the Python that saved a name may have known more of Unicode.
_MAY_BE_A_NAME = re.compile(r"[\w.\x80-\U0010ffff-]+")
# No row has this as its true checksum.
_WRONG_CHECKSUM = -1


def write_server(name: str, spec: ServerSpec) -> Statement:
    return _write("server", name, json.dumps(spec.stored()))


def write_agent(name: str, agent: AgentSpec) -> Statement:
    return _write("agent", name, agent.model_dump_json(exclude_none=True))


def write_secret(name: str, secret: StoredSecret) -> Statement:
    return _write("secret", name, secret.value, secret.updated_at)


def write_token(token: Token, digest: str) -> Statement:
    return _write("token", token.name, digest, token.scope, token.created_at, token.agent, token.expires_at)


def delete_about_server(server: str, tables: Sequence[str] = TABLES_ABOUT_A_SERVER) -> list[Statement]:
    return [Statement(f"DELETE FROM {table} WHERE server = ?", (server,)) for table in tables]


def delete_records(database: Database, kind: RecordKind, names: Set[str]) -> Iterator[Statement]:
    """The statements that delete records, with all that belongs to them."""
    if not names:
        return
    # One statement for all names reads each table once, where one for each name would read it for each.
    listed = (json.dumps(list(names)),)
    is_listed = "IN (SELECT value FROM json_each(?))"
    yield Statement(f"DELETE FROM {TABLES[kind]} WHERE name {is_listed}", listed)

    if kind == "agent":
        # Its tokens would otherwise open a later agent of the same name.
        for table in ("tokens", "listings", "agent_homes", "logins"):
            yield Statement(f"DELETE FROM {table} WHERE agent {is_listed}", listed)
    elif kind == "server":
        for table in TABLES_ABOUT_A_SERVER:
            yield Statement(f"DELETE FROM {table} WHERE server {is_listed}", listed)
        yield from _take_from_agents(database, names)


def agents_without(agents: Mapping[str, AgentSpec], servers: Set[str]) -> dict[str, AgentSpec]:
    """Those of the agents that have any of these servers, as they are without them."""
    changed = {}
    for name, agent in agents.items():
        if not agent.servers.keys().isdisjoint(servers):
            kept = {server: binding for server, binding in agent.servers.items() if server not in servers}
            changed[name] = agent.model_copy(update={"servers": kept})
    return changed


def mend_names(database: Database) -> None:
    """Give each record whose name can no longer be typed a name by which it can be removed. It stays damaged."""
    for table in TABLES.values():
        for row_id, name in database.read(f"SELECT rowid, name FROM {table}"):
            if is_text(name) and _MAY_BE_A_NAME.fullmatch(name):
                continue
            readable = re.sub(r"[^\w.-]", "_", str(name))[:40]
            rename = f"UPDATE {table} SET name = ?, checksum = ? WHERE rowid = ?"
            with contextlib.suppress(*WRITE_FAILURES):
                database.commit([Statement(rename, (f"{readable}-{row_id}", _WRONG_CHECKSUM, row_id))])


def read_snapshot(database: Database, removed: Mapping[RecordKind, Set[str]]) -> Snapshot:
    """Read all records but those that are `removed`, which the database still has."""
    damaged = set()

    def read(kind: RecordKind, parse: Callable[..., T]) -> dict[str, T]:
        found = {}
        for row in database.read_rows(TABLES[kind], _COLUMNS[kind]):
            name = row.values[0]
            if name in removed[kind] or not is_text(name):
                continue
            record = _parse_row(row, parse)
            if record is None:
                damaged.add(DamagedRecord(kind, name))
            else:
                found[name] = record
        return in_order(found)

    servers = read("server", lambda name, spec: ServerSpec.model_validate_json(spec))
    agents = read("agent", lambda name, spec: AgentSpec.model_validate_json(spec))
    if removed["server"]:
        agents |= agents_without(agents, removed["server"])
    secrets = read("secret", _parse_secret)

    tokens = {}
    for by_digest in read("token", _parse_token).values():
        tokens.update({digest: token for digest, token in by_digest.items() if token.agent not in removed["agent"]})
    return Snapshot(servers, agents, secrets, tokens, damaged=frozenset(damaged))


def in_order(mapping: Mapping[str, T]) -> dict[str, T]:
    return {name: mapping[name] for name in sorted(mapping)}


def _write(kind: RecordKind, *values: object) -> Statement:
    return replace_row(TABLES[kind], _COLUMNS[kind], values)


def _parse_row(row: Row, parse: Callable[..., T]) -> T | None:
    """Give what `parse` makes of a row's values, or None if the row is damaged."""
    if row.is_damaged:
        return None
    try:
        return parse(*row.values)
    except (ValueError, TypeError, BoxdError):
        return None


def _parse_secret(name: str, value: Any, updated_at: Any) -> StoredSecret:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("not a secret's value")
    return StoredSecret(value, float(updated_at))


def _parse_token(name: str, digest: Any, scope: Any, created_at: Any, agent: Any, expires_at: Any) -> dict[str, Token]:
    if scope not in get_args(TokenScope) or not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError("not a token")
    return {digest: Token(name, scope, float(created_at), agent, None if expires_at is None else float(expires_at))}


def _take_from_agents(database: Database, servers: Set[str]) -> Iterator[Statement]:
    """Take removed servers out of every agent. A later server of the same name must not get those agents' keys."""
    for row in list(database.read_rows("agents", _COLUMNS["agent"])):
        # Writing a damaged row again would give it a checksum that fits.
        agent = _parse_row(row, lambda name, spec: json.loads(spec))
        bindings = agent.get("servers") if isinstance(agent, dict) else None
        if isinstance(bindings, dict) and not bindings.keys().isdisjoint(servers):
            kept = {server: binding for server, binding in bindings.items() if server not in servers}
            yield _write("agent", row.values[0], json.dumps({**(agent or {}), "servers": kept}))
