"""A stand-in for an MCP registry, on loopback. It has the three routes of the registry's API that read.

To try boxd by hand, serve a folder of server.json files, and put the address that this prints into boxd.toml:

    python -m tests.support.mcp_registry FOLDER
"""

import contextlib
import json
import sys
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.mocks import serving

OFFICIAL = "io.modelcontextprotocol.registry/official"
_FIRST_PUBLISHED = datetime(2026, 1, 1, tzinfo=UTC)


def server_json(name, version="1.0.0", **fields):
    """The least that a registry accepts, and these fields."""
    return {"name": name, "description": "A server for a test.", "version": version, **fields}


@dataclass
class Reply:
    """What the stand-in sends. A `body` that is not bytes is sent as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Exchange:
    """A request that the stand-in got, and its reply. `target` is the path and the query, as they were sent."""

    target: str
    headers: dict
    reply: Reply


class StandInRegistry:
    """Make one with `mcp_registry`. A server's latest version is the last that was added and is not deleted."""

    def __init__(self, base_path, token):
        self.url = None
        self.exchanges = []
        # Whether it hangs up on every request.
        self.is_down = False
        # A Reply to give to every request, or a function of the request's target that returns one or None.
        self.override = None
        self.max_page_size = 100
        self._base_path = base_path
        self._token = token
        self._items = []
        self._files = {}

    @property
    def config(self):
        """The part of boxd.toml that names it."""
        return {"registry": {"url": self.url}}

    def add(self, *documents):
        for document in documents:
            published_at = (_FIRST_PUBLISHED + timedelta(hours=len(self._items))).strftime("%Y-%m-%dT%H:%M:%SZ")
            standing = {"status": "active", "publishedAt": published_at, "updatedAt": published_at, "isLatest": True}
            self._items.append({"server": document, "_meta": {OFFICIAL: standing}})
        self._mark_the_latest()

    def add_file(self, name, content):
        """Serve bytes, such as a bundle, and return their address."""
        self._files[f"{self._base_path}/files/{name}"] = content
        return f"{self.url}/files/{name}"

    def deprecate(self, name, version=None, message=None):
        """Without a version, this and `delete` are for all of them."""
        self._set_status(name, version, "deprecated", message)

    def delete(self, name, version=None, message=None):
        self._set_status(name, version, "deleted", message)

    def reply_to(self, target, headers):
        reply = self.override(target) if callable(self.override) else self.override
        reply = reply or self._route(urlsplit(target), headers)
        self.exchanges.append(Exchange(target, headers, reply))
        return reply

    def _set_status(self, name, version, status, message):
        items = [item for item in self._versions(name) if version in (None, item["server"]["version"])]
        assert items, f"{name} {version} was never added"
        for item in items:
            _standing(item).update(status=status, **({"statusMessage": message} if message else {}))
        self._mark_the_latest()

    def _mark_the_latest(self):
        remaining = [item for item in self._items if _standing(item)["status"] != "deleted"]
        latest = {item["server"]["name"]: item for item in self._items + remaining}
        for item in self._items:
            _standing(item)["isLatest"] = item is latest[item["server"]["name"]]

    def _versions(self, name):
        return [item for item in reversed(self._items) if item["server"]["name"] == name]

    def _route(self, address, headers):
        if address.path in self._files:
            return Reply(self._files[address.path], headers={"Content-Type": "application/octet-stream"})
        if self._token and headers.get("authorization") != f"Bearer {self._token}":
            return Reply({"error": "A valid token is needed"}, 401)
        if not address.path.startswith(f"{self._base_path}/"):
            return Reply({"error": "No such route"}, 404)

        query = dict(parse_qsl(address.query))
        # The path is split before it is decoded, so a name whose slash was not encoded finds nothing.
        match [unquote(part) for part in address.path.removeprefix(self._base_path).split("/")[1:]]:
            case ["v0.1", "servers"]:
                return self._list(query)
            case ["v0.1", "servers", name, "versions"]:
                items = _visible(self._versions(name), query)
                found = items and {"servers": items, "metadata": {"count": len(items)}}
            case ["v0.1", "servers", name, "versions", version]:
                items = _visible(self._versions(name), query)
                found = next((item for item in items if _has_version(item, version)), None)
            case _:
                return Reply({"error": "No such route"}, 404)
        return Reply(found) if found else Reply({"error": "Server not found"}, 404)

    def _list(self, query):
        limit = query.get("limit", "30")
        if not limit.isdecimal() or not 1 <= int(limit) <= 100:
            return Reply({"error": "limit must be from 1 to 100"}, 422)

        items = [
            item
            for item in sorted(_visible(self._items, query), key=_cursor)
            if query.get("search", "").lower() in item["server"]["name"].lower()
            and ("version" not in query or _has_version(item, query["version"]))
            and _cursor(item) > query.get("cursor", "")
        ]
        page = items[: min(int(limit), self.max_page_size)]
        more = {"nextCursor": _cursor(page[-1])} if len(items) > len(page) else {}
        return Reply({"servers": page, "metadata": {"count": len(page), **more}})


def _standing(item):
    return item["_meta"][OFFICIAL]


def _cursor(item):
    return f"{item['server']['name']}:{item['server']['version']}"


def _has_version(item, version):
    return _standing(item)["isLatest"] if version == "latest" else item["server"]["version"] == version


def _visible(items, query):
    return [item for item in items if _standing(item)["status"] != "deleted" or query.get("include_deleted") == "true"]


@contextlib.contextmanager
def mcp_registry(*documents, base_path="", token=None, certificate=None):
    """Serve these server.json documents, on a port that the system chooses."""
    registry = StandInRegistry(base_path, token)
    registry.add(*documents)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if registry.is_down:
                return
            reply = registry.reply_to(self.path, {name.lower(): value for name, value in self.headers.items()})
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_response(reply.status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **reply.headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with serving(Handler, "127.0.0.1", certificate) as server:
        registry.url = f"{'https' if certificate else 'http'}://127.0.0.1:{server.port}{base_path}"
        yield registry


def documents_in(folder):
    """Each server.json below a folder that has what a registry files it under. The others are named on stderr."""
    documents = {}
    for path in sorted(Path(folder).rglob("*.json")):
        try:
            document = json.loads(path.read_bytes())
            documents[document["name"] + " " + document["version"]] = document
        except (ValueError, KeyError, TypeError):
            print(f"Left out {path}, which is not JSON with a name and a version.", file=sys.stderr)
    return list(documents.values())


def main():
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    documents = documents_in(sys.argv[1])
    with mcp_registry(*documents) as registry, contextlib.suppress(KeyboardInterrupt):
        print(f'# It has {len(documents)} entries.\n[registry]\nurl = "{registry.url}"', flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
