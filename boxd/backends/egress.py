"""What a backend gets from a session's gate.

The gate decides where a session may connect. A backend only carries the sandbox's lookups and connections to it, and
gives the sandbox no other way out.
"""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface
from typing import Protocol

from boxd.backends.streams import ByteStream


@dataclass(frozen=True, order=True)
class Endpoint:
    """An address and a TCP port inside a sandbox."""

    address: IPv4Address
    port: int


@dataclass(frozen=True)
class EgressRoutes:
    """What a backend must set up in a sandbox's network, so that its connections reach the gate."""

    # The blocks of addresses to put on the loopback device.
    addresses: tuple[IPv4Interface, ...]
    # Where to accept connections. The address 0.0.0.0 stands for all of the sandbox's addresses.
    listeners: tuple[Endpoint, ...]


class Egress(Protocol):
    """The only way out of a session that has a host list. It may be used from `Backend.open` until `Session.aclose`."""

    @property
    def routes(self) -> EgressRoutes:
        """What to set up in the sandbox's network before anything runs there."""

    def resolve(self, name: str) -> IPv4Address | None:
        """Return the address that stands for a lowercase name inside the sandbox, or None if the name is refused."""

    async def connect(self, destination: Endpoint, inside: ByteStream) -> None:
        """Carry a connection that the sandbox made to `destination`, or reset it if it is refused.

        It returns when the connection has ended, and raises nothing. The caller then closes `inside`.
        """

    def note_closed_port(self, destination: Endpoint) -> None:
        """Record that the sandbox tried to connect where nothing listens, so that the user learns what was refused."""

    def note_failure(self, reason: str) -> None:
        """Record that the routes could not be set up. The backend must then leave the sandbox with no network."""
