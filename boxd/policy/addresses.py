"""The hosts that URLs in a text name, as entries of a host list."""

import contextlib
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from boxd.model.hosts import LOCALHOST, entry_for, parse_rule

_URL = re.compile(r"""\b([a-z][a-z0-9+]{1,20})://([^/\s?#"']+)(?=([^\s?"']*))""", re.IGNORECASE)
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


def hosts_in(text: str) -> Iterator[str]:
    """A URL that is not valid, or has no port that can be told, gives nothing."""
    for scheme, authority, path in _URL.findall(text):
        if re.search("[^/]@", path) and ":" in authority and "@" not in authority:
            continue  # That may be a user's name and the start of a password with a slash in it.
        usual = 80 if scheme.lower() in ("http", "ws") else _USUAL_PORTS.get(scheme.lower().partition("+")[0])
        for member in authority.rpartition("@")[2].split(","):  # A database's URL may name several.
            with contextlib.suppress(ValueError):
                parts = urlsplit(f"//{member}")
                if (host := parts.hostname) and (port := parts.port or usual) and "*" not in host and "=" not in host:
                    entry = entry_for(host, port)
                    yield str(parse_rule(entry + f"={LOCALHOST}" * (host == "host.docker.internal")))
