"""Decides on each lookup and each connection of one session, and carries the bytes of those that it allows."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from ipaddress import IPv4Address

from boxd.backends import ByteStream, EgressRoutes, Endpoint
from boxd.backends.streams import SocketStream, copy_both_ways
from boxd.gate.names import StandInNames
from boxd.gate.proxy import ProxySettings
from boxd.gate.refusal import Refusal, RefusedError
from boxd.gate.upstream import UpstreamConnector
from boxd.model.config import GateConfig
from boxd.model.hosts import Rule, entry_for, is_host_name
from boxd.policy.hosts import rule_for

_REVERSE_LOOKUPS = (".in-addr.arpa", ".ip6.arpa")


class Gate:
    """The gate of one session, which a backend uses as its `Egress`. Its owner closes it after the session.

    `report` is told of each refusal, however often it repeats. `offered_ports` are the session's `box.ports`.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        config: GateConfig,
        proxies: Mapping[str, str],
        report: Callable[[Refusal], None],
        offered_ports: Collection[int] = (),
    ) -> None:
        self._rules = rules
        self._report = report
        self._offered_ports = offered_ports
        self._names = StandInNames(rules)
        self._connector = UpstreamConnector(ProxySettings(proxies, config.proxy_resolves))
        self._max_connections = config.max_connections
        self._connection_count = 0

    @property
    def routes(self) -> EgressRoutes:
        """What the backend must set up in the sandbox's network."""
        return self._names.routes()

    def resolve(self, name: str) -> IPv4Address | None:
        """Return the address that stands for an allowed name. Nothing of a lookup ever leaves the machine."""
        if not is_host_name(name) or name.endswith(_REVERSE_LOOKUPS):
            return None
        address = self._names.address_of(name)
        if address is None:
            self._report(_unlisted_host_refusal(name, None))
            return None
        return IPv4Address(address)

    async def connect(self, destination: Endpoint, inside: ByteStream) -> None:
        """Carry one of the sandbox's connections until it ends, or reset it if it is refused."""
        self._connection_count += 1
        try:
            await self._carry(destination, inside)
        except RefusedError as error:
            self._report(error.refusal)
            inside.reset()
        except OSError:
            inside.reset()
        finally:
            self._connection_count -= 1

    def note_closed_port(self, destination: Endpoint) -> None:
        """Report an attempt on a port of an allowed host that the host list does not open."""
        host = self._names.host_at(str(destination.address))
        if host == "localhost" and destination.port in self._offered_ports:
            return  # That is the server's own port, which the daemon tries too.
        if host and destination.port and not rule_for(self._rules, host, destination.port):
            self._report(self._closed_port_refusal(host, destination.port))

    def note_failure(self, reason: str) -> None:
        """Report that the session has no network, because the backend could not set up the routes."""
        message = f"The gate could not start ({reason}), so the session has no network. `boxd doctor` checks it."
        self._report(Refusal(message, is_total=True))

    def close(self) -> None:
        """Release the threads that resolve names."""
        self._connector.close()

    async def _carry(self, destination: Endpoint, inside: ByteStream) -> None:
        outside = await self._connect_outward(destination)
        with contextlib.closing(outside):
            # A far end that vanished would otherwise hold one of the session's connections for ever.
            outside.keep_alive()
            is_complete = await copy_both_ways(inside, outside)
        if not is_complete:
            # The program would otherwise take a stream that was cut short for a whole one.
            inside.reset()

    async def _connect_outward(self, destination: Endpoint) -> SocketStream:
        """Connect to the host that the sandbox means, or raise RefusedError."""
        # The address that the program connected to tells which name it looked up.
        host = self._names.host_at(str(destination.address))
        if host is None:
            raise RefusedError("Refused a connection to an address that stands for no allowed name.")

        rule = rule_for(self._rules, host, destination.port)
        if rule is None:
            refusal = self._closed_port_refusal(host, destination.port)
            raise RefusedError(refusal.message, refusal.entry)

        if self._connection_count > self._max_connections:
            raise RefusedError(
                f"Refused a connection: {self._max_connections} are open. "
                "Raise max_connections under [gate] in boxd.toml."
            )
        return await self._connector.connect(rule, host, destination.port)

    def _closed_port_refusal(self, host: str, port: int) -> Refusal:
        refusal = _unlisted_host_refusal(host, port)
        if host == "localhost":
            return replace(refusal, fix_purpose="Unless the server only looks for a free port")

        # If the host list ties this host to an address, the entry that opens another port must do so too.
        for rule in self._rules:
            if rule.host == host and rule.address:
                return replace(refusal, entry=f"{refusal.entry}={rule.address}")
        return refusal


def _unlisted_host_refusal(host: str, port: int | None) -> Refusal:
    destination = f"{host}:{port}" if port else host
    return Refusal(f"Refused {destination}, which is not among its hosts.", entry_for(host, port))
