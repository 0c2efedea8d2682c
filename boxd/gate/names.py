"""The addresses that stand for allowed hosts inside a sandbox. This module does no I/O.

Such an address is called a stand-in. A lookup in the sandbox returns it, and a connection to it arrives at the gate.
"""

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, summarize_address_range

from boxd.backends import EgressRoutes, Endpoint
from boxd.model.hosts import LOCALHOST, Rule, parse_ipv4

# The stand-ins are the sandbox's own addresses, on its loopback device. They look public, since servers that fetch URLs
# refuse any other kind, and they are from a block in which nothing public is served.
_STAND_INS = IPv4Network("30.64.0.0/10")
# All of IPv4 that a program can connect to, in as few blocks as leave out 0.0.0.0/8, which a device cannot have.
_ALL_ADDRESSES = tuple(summarize_address_range(IPv4Address("1.0.0.0"), IPv4Address("223.255.255.255")))
_ANY_ADDRESS = IPv4Address("0.0.0.0")
# A wildcard matches names without end, so the oldest are forgotten. Their addresses then lead nowhere.
_MAX_NAMES = 10_000


class StandInNames:
    """Gives each allowed name an address of its own, and tells which name an address stands for."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._allows_any_address = any(rule.matches_addresses for rule in rules)
        named_hosts = {rule.host for rule in rules}
        self._free_addresses = (address for address in _cycle_stand_ins() if address not in named_hosts)

        # The addresses of the hosts that the rules name, and of those that a wildcard has matched so far.
        self._listed = {"localhost": str(LOCALHOST)}
        self._matched: dict[str, str] = {}
        for rule in rules:
            if not rule.is_wildcard and rule.host not in self._listed:
                self._listed[rule.host] = rule.host if parse_ipv4(rule.host) else next(self._free_addresses)
        self._hosts_by_address = {address: host for host, address in self._listed.items()}

    def routes(self) -> EgressRoutes:
        """Return what a sandbox's network needs. Only a wildcard's ports are open on every address."""
        if self._allows_any_address:
            # With every address on the loopback device, the gate hears of a connection to any of them.
            literals = [_whole_block(block) for block in _ALL_ADDRESSES]
        else:
            literals = [IPv4Interface(host) for host in self._listed if parse_ipv4(host)]

        wildcard_ports: set[int] = set()
        for rule in self._rules:
            if rule.is_wildcard:
                wildcard_ports.update(rule.ports)

        listeners = set()
        for rule in self._rules:
            for port in rule.ports:
                address = _ANY_ADDRESS if port in wildcard_ports else IPv4Address(self._listed[rule.host])
                listeners.add(Endpoint(address, port))
        return EgressRoutes((_whole_block(_STAND_INS), *literals), tuple(sorted(listeners)))

    def host_at(self, address: str) -> str | None:
        """Return the host that an address stands for, or None if it stands for none."""
        if self._allows_any_address and IPv4Address(address) not in _STAND_INS:
            return self._hosts_by_address.get(address, address)
        return self._hosts_by_address.get(address)

    def address_of(self, name: str) -> str | None:
        """Return the address that stands for a name, or None if no rule matches the name."""
        known = self._listed.get(name) or self._matched.get(name)
        if known:
            return known
        if not any(rule.matches(name) for rule in self._rules):
            return None

        if len(self._matched) >= _MAX_NAMES:
            oldest_name = next(iter(self._matched))
            del self._hosts_by_address[self._matched.pop(oldest_name)]
        address = next(free for free in self._free_addresses if free not in self._hosts_by_address)
        self._matched[name] = address
        self._hosts_by_address[address] = name
        return address


def _cycle_stand_ins() -> Iterator[str]:
    """Yield the stand-ins in order, and start again after the last."""
    # The block's first address is its own, the second is the device's, and the last is for broadcasts.
    usable_offsets = range(2, _STAND_INS.num_addresses - 1)
    while True:
        for offset in usable_offsets:
            yield str(_STAND_INS[offset])


def _whole_block(block: IPv4Network) -> IPv4Interface:
    """Return the address that makes a loopback device answer at every address of a block."""
    return IPv4Interface((block[1], block.prefixlen))
