"""Parses the entries of a host list, which say what a server may connect to: `HOST[:PORT][=ADDRESS]`."""

import contextlib
import re
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = IPv4Address | IPv6Address

WEB_PORTS = (80, 443)
LOCALHOST = IPv4Address("127.0.0.1")
MAX_HOSTS = 100
# The usual names of this machine, as the host of a parsed URL gives them.
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# The value of `install_network` that opens the indexes in use and public hosts. It may also stand in that list.
INDEXES = "indexes"
# In the place of an entry's address, this lets its name lead to public addresses only.
PUBLIC = "public"
_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_][a-z0-9_-]{0,62}\.)*(?!\d+$)[a-z0-9_][a-z0-9_-]{0,62}")
_ENTRY = re.compile(r"(?P<host>[^:=]+)(?::(?P<port>[0-9]{1,5}))?(?:=\[?(?P<address>[^%\[\]]+)\]?)?")
# Python has only the older IDNA, which encodes these letters differently from today's clients.
_AMBIGUOUS_IN_IDNA = re.compile("[\u00df\u1e9e\u03c2\u200c\u200d]")
_MAX_PORT = 65535
_MAX_QUOTED_CHARS = 300
# People who write one of these mean a setting. A host that really has such a name can be written with a port.
_SETTINGS = ("on", "off", "deny", "none", "host", "bridge", "all", "any", "yes", "no", "true", "false")


@dataclass(frozen=True)
class Rule:
    """One entry of a host list, which allows connections to some ports of one host or of a wildcard's hosts."""

    # A name in lower case, `*.` and a name, `*`, or an IPv4 address.
    host: str
    ports: tuple[int, ...]
    # If this is set, connections go to this address, whatever the name resolves to.
    address: Address | None = None
    # Whether the name must resolve to a public address. That holds for a wildcard, and for a name that a profile admits
    # only through a wildcard.
    public_only: bool = False
    # Whether the name may resolve to any kind of address. That holds for a package index that is in use.
    anywhere: bool = False
    # Whether this is the wildcard that "indexes" stands for, which matches IPv4 addresses as well as names.
    matches_addresses: bool = False
    # For that wildcard, the default indexes. A mirror that stands in for one also serves the hosts of its files, so any
    # name may lead to its address. That opens nothing more, since the gate does not see which site TLS asks for.
    mirrors: tuple[str, ...] = ()
    # Whether the entry is written with `=public`. This is only its spelling, and `public_only` is what counts.
    says_public: bool = field(default=False, compare=False, repr=False)

    @property
    def is_wildcard(self) -> bool:
        return self.host.startswith("*")

    def matches(self, host: str) -> bool:
        """Tell whether the rule covers a host, which may itself be a narrower wildcard.

        A wildcard that a spec writes covers only names, and never `localhost` or an IP address.
        """
        if self.matches_addresses and parse_ipv4(host):
            return True
        if self.is_wildcard:
            return host.endswith(self.host[1:]) and host != "localhost" and parse_ipv4(host) is None
        return host == self.host

    def __str__(self) -> str:
        """Return the entry in its usual spelling, without the parts that are implied."""
        if self.matches_addresses:
            return f'"{INDEXES}"'

        text = self.host
        if self.ports != WEB_PORTS:
            text += f":{self.ports[0]}"
        is_plain_localhost = self.host == "localhost" and self.address == LOCALHOST
        if self.address is not None and not is_plain_localhost:
            text += f"={self.address}"
        if self.says_public:
            text += f"={PUBLIC}"
        return text


def is_host_name(text: str) -> bool:
    """Tell whether the text is a DNS name in lower-case ASCII."""
    return bool(_NAME.fullmatch(text))


def parse_ipv4(host: str) -> IPv4Address | None:
    """Return the host as an IPv4 address, or None if it is not written as one."""
    with contextlib.suppress(ValueError):
        return IPv4Address(host)
    return None


def entry_for(host: str, port: int | None) -> str:
    """The shortest entry that names this host and port."""
    if host in ("localhost", str(LOCALHOST)):
        return f"localhost:{port}"
    return host if port in (None, *WEB_PORTS) else f"{host}:{port}"


def parse_rule(entry: str) -> Rule:
    """Parse one entry of a host list. Raises ValueError with a message that says how to write it."""
    quoted = repr(entry[:_MAX_QUOTED_CHARS])
    parts = _split_entry(entry.strip(), quoted)
    host = _normalize_host(parts["host"], quoted)
    ports = (int(parts["port"]),) if parts["port"] else WEB_PORTS
    is_wildcard = host.startswith("*")
    says_public = parts["address"] == PUBLIC
    try:
        address = ip_address(parts["address"]) if parts["address"] and not says_public else None
    except ValueError:
        raise ValueError(f"{quoted}: what follows '=' must be an IP address, with no port, or '{PUBLIC}'") from None

    if host == "localhost" and says_public:
        raise ValueError(f"{quoted}: localhost has no public address")
    if is_wildcard and address:
        raise ValueError(f"{quoted}: a wildcard cannot have an address; list each name")
    if host == "localhost" and not parts["port"]:
        raise ValueError(f"{quoted} needs a port, like 'localhost:5432'")
    if _is_unreachable_address(host):
        raise ValueError(f"{quoted}: a server cannot connect to that address; write NAME=ADDRESS, and give it the name")

    if host == "localhost" and address is None:
        address = LOCALHOST
    return Rule(host, ports, address, public_only=is_wildcard or says_public, says_public=says_public)


def _split_entry(text: str, quoted: str) -> re.Match[str]:
    """Split an entry into the groups `host`, `port` and `address`. `quoted` is how errors show the entry."""
    if "/" in text or "@" in text:
        # This message does not quote the entry, since a URL may hold a password.
        raise ValueError("give a host alone, like 'api.example.com', and not a URL or a range of addresses")
    if text.lower() in _SETTINGS:
        raise ValueError(f"{quoted} is not a host; write 'on', 'off' or 'deny' by itself, or list hosts")

    parts = _ENTRY.fullmatch(text)
    if not parts or (parts["port"] and not 1 <= int(parts["port"]) <= _MAX_PORT):
        raise ValueError(
            f"{quoted} is not HOST[:PORT][=ADDRESS], like 'api.example.com' or 'db:5432=10.0.0.5'; "
            "an IPv6 address can stand only after '='"
        )
    return parts


def _normalize_host(written: str, quoted: str) -> str:
    """Return the host in the form that `Rule.host` has."""
    if written == str(LOCALHOST):
        return "localhost"
    if written == "*" or parse_ipv4(written):
        return written

    wildcard = "*." if written.startswith("*.") else ""
    name = written.removeprefix(wildcard).removesuffix(".")
    if _AMBIGUOUS_IN_IDNA.search(name):
        raise ValueError(f"{quoted} can be encoded in two ways; write its xn-- form")
    with contextlib.suppress(UnicodeError):
        ascii_name = name.encode("idna").decode().lower()
        if is_host_name(ascii_name):
            return wildcard + ascii_name
    raise ValueError(f"{quoted} is not a host name; a wildcard is '*', or begins with '*.'")


def _is_unreachable_address(host: str) -> bool:
    address = parse_ipv4(host)
    if address is None:
        return False
    return address.is_loopback or address.is_unspecified or address.is_multicast or address.is_reserved
