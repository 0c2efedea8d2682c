"""Builds made-up `server.json` documents, and takes them as far as a spec."""

from boxd.marketplace.entries.specs import make_spec
from boxd.marketplace.server_json.reading import read_server_json

SHA256 = "ab" * 32
_IDENTIFIERS = {"npm": "@acme/notes-mcp", "pypi": "notes-mcp", "oci": "images.example.com/acme/notes"}


def package(kind="npm", **fields):
    usual = {"identifier": _IDENTIFIERS.get(kind, "notes"), "version": "1.2.3", "transport": {"type": "stdio"}}
    return {"registryType": kind} | usual | fields


def remote(url="https://mcp.example.com/mcp", **fields):
    return {"type": "streamable-http", "url": url} | fields


def named(name, value=None, **fields):
    return {"type": "named", "name": name, "value": value} | fields


def words(*values):
    return [{"type": "positional", "value": value} for value in values]


def document(*ways):
    packages = [way for way in ways if "url" not in way]
    remotes = [way for way in ways if "url" in way]
    return {"name": "com.example/notes", "version": "1.2.3", "packages": packages, "remotes": remotes}


def option_of(way):
    entry = read_server_json(document(way))
    assert entry.unusable == ()
    return entry.options[0]


def reason_for(way):
    entry = read_server_json(document(way))
    assert entry.options == ()
    return entry.unusable[0].reason


def secret_name(key):
    return f"notes.{key}"[:64]


def made(way, answers=None):
    return make_spec(option_of(way), answers or {}, secret_name)


def line_of(way, answers=None):
    spec = made(way, answers).spec
    return " ".join([spec.get("command") or spec["box"]["image"], *spec.get("args", [])])
