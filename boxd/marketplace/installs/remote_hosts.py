"""Finds out where a remote server's address leads, since the daemon itself connects there, from outside any sandbox."""

import asyncio
import contextlib
from dataclasses import dataclass
from urllib.parse import urlsplit

from boxd.gate.upstream import look_up_kinds
from boxd.marketplace.installs.access import LOCAL_ENDINGS, NamedByUser
from boxd.marketplace.installs.choosing import web_origin
from boxd.model.hosts import entry_for
from boxd.policy.hosts import AddressKind

_LOOKUP_SEC = 5


@dataclass(frozen=True)
class RemoteHost:
    """The host that gets a remote server's calls and keys."""

    # Like https://mcp.example.com
    origin: str
    # None if its name does not resolve here, as behind a proxy.
    kind: AddressKind | None
    is_encrypted: bool

    @property
    def may_be_internal(self) -> bool:
        """Whether it leads into the daemon's own network, or can be made to.

        The owner of a name can point it anywhere later. With HTTPS no request gets there, for want of a certificate.
        """
        return self.kind not in ("public", None) or not self.is_encrypted

    def is_chosen_by_the_user(self, named: NamedByUser, registry_url: str | None) -> bool:
        """Tell whether the user's answers name this host, or whether the operator's own registry is on it."""
        parts = urlsplit(self.origin)
        if registry_url and urlsplit(registry_url).hostname == parts.hostname:
            return True
        usual_port = 443 if self.is_encrypted else 80
        return named.has_host(entry_for(parts.hostname or "", parts.port or usual_port))


async def examine_remote(url: str) -> RemoteHost:
    """Look up the host of a valid URL. Nothing connects to it."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    kinds: list[AddressKind] = []
    with contextlib.suppress(OSError, UnicodeError):
        async with asyncio.timeout(_LOOKUP_SEC):
            # `in_thread` would wait for a slow resolver to the end.
            kinds = await asyncio.to_thread(look_up_kinds, host)
    if not kinds and ("." not in host or host.endswith(LOCAL_ENDINGS)):
        kinds = ["private"]

    internal_first = sorted(kinds, key=lambda kind: kind == "public")
    origin = web_origin(url)
    return RemoteHost(origin, internal_first[0] if kinds else None, is_encrypted=origin.startswith("https:"))
