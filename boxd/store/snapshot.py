"""What the operator has saved, at one moment."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.store.damage import DamagedRecord, RecordKind

TokenScope = Literal["admin", "use", "metrics", "langbot"]


@dataclass(frozen=True)
class Token:
    """What a bearer token stands for. The secret itself is never kept."""

    name: str
    scope: TokenScope
    created_at: float
    # The one agent whose servers it may use.
    agent: str | None = None
    # In seconds since 1970. None if it never expires.
    expires_at: float | None = None


@dataclass(frozen=True)
class StoredSecret:
    """The value that a spec's `${secret:NAME}` stands for."""

    value: str = field(repr=False)
    updated_at: float


@dataclass(frozen=True)
class Snapshot:
    """The saved servers, agents, secrets and tokens. It never changes: an edit makes a new one."""

    # These two are in the order of their names.
    servers: Mapping[str, ServerSpec]
    agents: Mapping[str, AgentSpec]
    secrets: Mapping[str, StoredSecret]
    # By the digest of each one's secret.
    tokens: Mapping[str, Token]
    # The names of the tokens that were revoked, where the disk has not taken that yet.
    refused_tokens: frozenset[str] = frozenset()
    # These are in none of the mappings above.
    damaged: frozenset[DamagedRecord] = frozenset()

    def is_damaged(self, kind: RecordKind, name: str) -> bool:
        return bool(self.damaged) and DamagedRecord(kind, name) in self.damaged

    def refuse_damaged(self, kind: RecordKind, name: str) -> None:
        """Raise if there is such a record and it is damaged."""
        if self.is_damaged(kind, name):
            raise DamagedRecord(kind, name).error()

    def token_for(self, secret: str) -> Token | None:
        """The token that a caller has shown, if it is valid."""
        token = self.tokens.get(token_digest(secret))
        if token is None or token.name in self.refused_tokens:
            return None
        return token


def token_digest(secret: str) -> str:
    # A token is 256 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
