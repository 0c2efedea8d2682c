"""The database's schema, as the series of migrations that builds it.

A database's `user_version` is the number of migrations that it has had. So never change a migration that has been
released. Add another one instead.
"""

import sqlite3
from pathlib import Path

from boxd.errors import InvalidConfigError

MIGRATIONS = (
    # 1: saved servers, tokens, and the environment that each request of a server is bound to.
    """
    CREATE TABLE servers (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
    CREATE TABLE tokens (
        name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, admin INTEGER NOT NULL, created_at REAL NOT NULL
    );
    CREATE TABLE bindings (
        server TEXT NOT NULL, request TEXT NOT NULL, recipe TEXT NOT NULL, image TEXT NOT NULL,
        environment TEXT, used_at REAL NOT NULL, PRIMARY KEY (server, request)
    );
    """,
    # 2: secrets. A token's admin flag becomes a scope.
    """
    ALTER TABLE tokens RENAME TO old_tokens;
    CREATE TABLE tokens (
        name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, scope TEXT NOT NULL, created_at REAL NOT NULL
    );
    INSERT INTO tokens SELECT name, hash, CASE WHEN admin THEN 'admin' ELSE 'use' END, created_at FROM old_tokens;
    DROP TABLE old_tokens;
    CREATE TABLE secrets (name TEXT PRIMARY KEY, value TEXT NOT NULL, updated_at REAL NOT NULL);
    """,
    # 3: agents, and the catalog's lists, pins and names.
    """
    ALTER TABLE tokens ADD COLUMN agent TEXT;
    CREATE TABLE agents (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
    CREATE TABLE listings (
        server TEXT NOT NULL, agent TEXT NOT NULL, kind TEXT NOT NULL, items TEXT NOT NULL,
        PRIMARY KEY (server, agent, kind)
    );
    CREATE TABLE pins (server TEXT PRIMARY KEY, tools TEXT NOT NULL);
    CREATE TABLE names (
        kind TEXT NOT NULL, name TEXT NOT NULL, server TEXT NOT NULL, own TEXT NOT NULL, PRIMARY KEY (kind, name)
    );
    """,
    # 4: the state of a pin, the source of a list, and which agents have a HOME for which servers.
    """
    ALTER TABLE pins ADD COLUMN state TEXT;
    ALTER TABLE listings ADD COLUMN source TEXT;
    CREATE TABLE agent_homes (server TEXT NOT NULL, agent TEXT NOT NULL, PRIMARY KEY (server, agent));
    INSERT INTO agent_homes SELECT DISTINCT server, agent FROM listings WHERE agent != '';
    """,
    # 5: what is known about the drift of a server's dependencies.
    """
    ALTER TABLE bindings ADD COLUMN has_answered INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE bindings ADD COLUMN held_back_to TEXT;
    ALTER TABLE bindings ADD COLUMN tried_with TEXT;
    ALTER TABLE bindings ADD COLUMN try_failure TEXT;
    """,
    # 6: tokens that expire, a checksum for each row, pinned instructions, and the tokens that a restore must refuse.
    """
    ALTER TABLE tokens ADD COLUMN expires_at REAL;
    ALTER TABLE servers ADD COLUMN checksum INTEGER;
    ALTER TABLE agents ADD COLUMN checksum INTEGER;
    ALTER TABLE secrets ADD COLUMN checksum INTEGER;
    ALTER TABLE tokens ADD COLUMN checksum INTEGER;
    ALTER TABLE bindings ADD COLUMN checksum INTEGER;
    ALTER TABLE listings ADD COLUMN checksum INTEGER;
    ALTER TABLE agent_homes ADD COLUMN checksum INTEGER;
    ALTER TABLE pins ADD COLUMN checksum INTEGER;
    ALTER TABLE pins ADD COLUMN instructions TEXT;
    ALTER TABLE names ADD COLUMN checksum INTEGER;
    CREATE TABLE revoked_tokens (hash TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TRIGGER note_revocation AFTER DELETE ON tokens
    WHEN old.expires_at IS NULL OR old.expires_at > CAST(strftime('%s', 'now') AS REAL)
    BEGIN INSERT OR IGNORE INTO revoked_tokens VALUES (old.hash); END;
    """,
    # 7: logins to remote servers, those that a restore must not bring back, and the issuer of each OAuth client.
    """
    CREATE TABLE logins (
        server TEXT NOT NULL, agent TEXT NOT NULL, url TEXT NOT NULL, id TEXT NOT NULL, tokens TEXT NOT NULL,
        scopes TEXT NOT NULL, wanted_scopes TEXT NOT NULL, usable_until REAL, checksum INTEGER,
        PRIMARY KEY (server, agent, url)
    );
    CREATE TABLE ended_logins (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TRIGGER note_logout AFTER DELETE ON logins
    BEGIN INSERT OR IGNORE INTO ended_logins VALUES (old.id); END;
    CREATE TRIGGER note_new_login BEFORE INSERT ON logins
    BEGIN
        INSERT OR IGNORE INTO ended_logins
        SELECT id FROM logins WHERE server = new.server AND agent = new.agent AND url = new.url AND id != new.id;
    END;
    CREATE TABLE login_issuers (
        server TEXT NOT NULL, client_id TEXT NOT NULL, issuer TEXT NOT NULL, checksum INTEGER,
        PRIMARY KEY (server, client_id)
    );
    """,
)


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Apply the migrations that a database lacks, each in a transaction of its own. `path` names it in an error."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise InvalidConfigError(
            f"{path} has schema version {version}, and this boxd knows versions up to {len(MIGRATIONS)}.",
            "Upgrade boxd. The file was not changed.",
        )

    for new_version, statements in enumerate(MIGRATIONS[version:], start=version + 1):
        db.executescript(f"BEGIN; {statements} PRAGMA user_version = {new_version}; COMMIT;")
