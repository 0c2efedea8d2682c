"""Finds the URLs in a text, and gives their hosts as entries of a host list."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from boxd.model.hosts import LOCALHOST, entry_for, parse_rule

# The groups are the scheme, the authority and the path. The path is not consumed, since it may hold another URL.
_URL = re.compile(r"""\b([a-z][a-z0-9+]{1,20})://([^/\s?#"']+)(?=([^\s?"']*))""", re.IGNORECASE)
_PLAIN_WEB_SCHEMES = ("http", "ws")
# By the part of the scheme before any "+".
_USUAL_PORTS = {
    **dict.fromkeys(("http", "https", "ws", "wss"), 443),
    **dict.fromkeys(("postgres", "postgresql"), 5432),
    **dict.fromkeys(("mysql", "mariadb"), 3306),
    **dict.fromkeys(("redis", "rediss"), 6379),
    **dict.fromkeys(("bolt", "neo4j"), 7687),
    "mongodb": 27017,
    "amqp": 5672,
    "amqps": 5671,
    "mqtt": 1883,
    "mqtts": 8883,
    "nats": 4222,
    "mssql": 1433,
}
# A variable like MYSQL_HOST or PGHOST. One like MCP_HOST says where the server itself would listen.
_HOST_VARIABLE = re.compile(r"(?P<prefix>(?!(?:\w*_)?(?:MCP|FASTMCP|SERVER|HTTP|SSE|BIND|LISTEN)_HOST)\w+?)HOST(NAME)?")


def hosts_in(text: str) -> Iterator[str]:
    """Yield an entry for each host. A URL that is not valid, or whose port cannot be told, gives none."""
    for scheme, authority, path in _URL.findall(text):
        # In scheme://user:pass/word@host, what looks like a host and a port is a name and the start of a password.
        if re.search("[^/]@", path) and ":" in authority and "@" not in authority:
            continue

        # A database's URL may name several hosts.
        for host_and_port in authority.rpartition("@")[2].split(","):
            entry = _host_entry(host_and_port, _usual_port(scheme.lower()))
            if entry:
                yield entry


def host_in_variable(name: str, env: Mapping[str, str]) -> str | None:
    """Return the entry for a variable that holds a bare host, if its name or a variable beside it tells the port."""
    variable = _HOST_VARIABLE.fullmatch(name)
    if not variable or not re.fullmatch(r"[\w.:-]+", env[name]) or env[name] == "0.0.0.0":
        return None

    port = env.get(f"{variable['prefix']}PORT")
    if port and ":" not in env[name]:
        return _host_entry(f"{env[name]}:{port}", None)
    service = variable["prefix"].rstrip("_").lower()
    return _host_entry(env[name], _usual_port("postgres" if service == "pg" else service))


def _usual_port(scheme: str) -> int | None:
    if scheme in _PLAIN_WEB_SCHEMES:
        return 80
    return _USUAL_PORTS.get(scheme.partition("+")[0])


def _host_entry(host_and_port: str, usual_port: int | None) -> str | None:
    try:
        parts = urlsplit(f"//{host_and_port}")
        host = parts.hostname
        port = parts.port or usual_port
        # In a host list, "*" and "=" would widen or redirect the entry.
        if not host or not port or "*" in host or "=" in host:
            return None

        entry = entry_for(host, port)
        if host == "host.docker.internal":
            entry += f"={LOCALHOST}"
        return str(parse_rule(entry))
    except ValueError:
        return None
