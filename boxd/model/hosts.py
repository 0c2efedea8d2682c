"""The entries of a host list: `HOST[:PORT][=ADDRESS]`."""

import contextlib
import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
LOCALHOST = IPv4Address("127.0.0.1")
MAX_HOSTS = 100
# The value of `install_network` that opens the indexes in use and public hosts. It may also stand in that list.
INDEXES = "indexes"
_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_][a-z0-9_-]{0,62}\.)*(?!\d+$)[a-z0-9_][a-z0-9_-]{0,62}")
# People mean these as settings. One that really is a host's name can be written with a port.
_SETTINGS = ("on", "off", "deny", "none", "host", "bridge", "all", "any", "yes", "no", "true", "false")


@dataclass(frozen=True)
class Rule:
    # A name in lower case, `*.` and a name, `*`, or an IPv4 address.
    host: str
    ports: tuple[int, ...]
    # Where it leads, whatever the name resolves to.
    address: Address | None = None
    # Set for a wildcard, and for a name that a profile admits only through one.
    public_only: bool = False
    # Set for an index in use, which is reached whatever kind of address it resolves to.
    anywhere: bool = False
    # Set for the wildcard of "indexes", which also stands for IPv4 addresses.
    matches_addresses: bool = False
    # For that wildcard, the default indexes. A mirror that stands in for one also serves the hosts of its files, so any
    # name may lead to its address. That opens nothing more, since the gate does not see which site TLS asks for.
    mirrors: tuple[str, ...] = ()

    @property
    def is_wildcard(self) -> bool:
        return self.host.startswith("*")

    def matches(self, host: str) -> bool:
        """A wildcard that a spec writes stands for names alone, and also covers a narrower wildcard."""
        if self.matches_addresses and literal(host):
            return True
        if self.is_wildcard:
            return host.endswith(self.host[1:]) and host != "localhost" and literal(host) is None
        return host == self.host

    def __str__(self) -> str:
        if self.matches_addresses:
            return f'"{INDEXES}"'
        port = "" if self.ports == WEB_PORTS else f":{self.ports[0]}"
        is_implied = self.address is None or (self.host, self.address) == ("localhost", LOCALHOST)
        return self.host + port + ("" if is_implied else f"={self.address}")


def is_host_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def literal(host: str) -> IPv4Address | None:
    with contextlib.suppress(ValueError):
        return IPv4Address(host)
    return None


def entry_for(host: str, port: int | None) -> str:
    """The shortest entry that names this host and port."""
    if host in ("localhost", str(LOCALHOST)):
        return f"localhost:{port}"
    return host if port in (None, *WEB_PORTS) else f"{host}:{port}"


def parse_rule(entry: str) -> Rule:
    """Raises ValueError, with the way to write it."""
    text, shown = entry.strip(), repr(entry[:300])
    if "/" in text or "@" in text:  # It is not quoted, since a URL may hold a password.
        raise ValueError("give a host alone, like 'api.example.com', and not a URL or a range of addresses")
    if text.lower() in _SETTINGS:
        raise ValueError(f"{shown} is not a host; write 'on', 'off' or 'deny' by itself, or list hosts")
    parts = re.fullmatch(r"(?P<host>[^:=]+)(?::(?P<port>[0-9]{1,5}))?(?:=\[?(?P<address>[^%\[\]]+)\]?)?", text)
    if not parts or not 0 < int(parts["port"] or 1) < 65536:
        raise ValueError(
            f"{shown} is not HOST[:PORT][=ADDRESS], like 'api.example.com' or 'db:5432=10.0.0.5'; "
            "an IPv6 address can stand only after '='"
        )
    host, ports = _host(parts["host"], shown), (int(parts["port"]),) if parts["port"] else WEB_PORTS
    try:
        address = ip_address(parts["address"]) if parts["address"] else None
    except ValueError:
        raise ValueError(f"{shown}: what follows '=' must be an IP address, with no port") from None
    if host.startswith("*") and address:
        raise ValueError(f"{shown}: a wildcard cannot have an address; list each name")
    if host == "localhost" and not parts["port"]:
        raise ValueError(f"{shown} needs a port, like 'localhost:5432'")
    if (own := literal(host)) and (own.is_loopback or own.is_unspecified or own.is_multicast or own.is_reserved):
        raise ValueError(f"{shown}: a server cannot connect to that address; write NAME=ADDRESS, and give it the name")
    return Rule(host, ports, address or (LOCALHOST if host == "localhost" else None), host.startswith("*"))


def _host(written: str, shown: str) -> str:
    if written == str(LOCALHOST):
        return "localhost"
    if written == "*" or literal(written):
        return written
    star, name = ("*.", written[2:]) if written.startswith("*.") else ("", written)
    # Python has only the older IDNA, which gives another name than today's clients do for these letters.
    if re.search("[\u00df\u1e9e\u03c2\u200c\u200d]", name):
        raise ValueError(f"{shown} can be encoded in two ways; write its xn-- form")
    with contextlib.suppress(UnicodeError):
        if is_host_name(name := name.removesuffix(".").encode("idna").decode().lower()):
            return star + name
    raise ValueError(f"{shown} is not a host name; a wildcard is '*', or begins with '*.'")
