-- A database as schema version 1 stores it. This file never changes.
BEGIN TRANSACTION;
CREATE TABLE bindings (
        server TEXT NOT NULL, request TEXT NOT NULL, recipe TEXT NOT NULL, image TEXT NOT NULL,
        environment TEXT, used_at REAL NOT NULL, PRIMARY KEY (server, request)
    );
INSERT INTO "bindings" VALUES('検索','request','recipe','image','01',1.0);
CREATE TABLE servers (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
INSERT INTO "servers" VALUES('検索','{"command": "python", "args": ["server.py"], "env": {"KEY": "value"}, "enabled": true, "box": {"host_path": "/srv/mcp/notes", "mounts": [{"source": "/srv/out", "mode": "rw"}], "network": "on", "constraints": ["mcp<2"]}}');
CREATE TABLE tokens (
        name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, admin INTEGER NOT NULL, created_at REAL NOT NULL
    );
INSERT INTO "tokens" VALUES('ops','d0f50c4a07daaaa1fa9fd5637e5c7e6493c71869924bf1649fa184c87a8b5b74',1,1.0);
COMMIT;
PRAGMA user_version = 1;
