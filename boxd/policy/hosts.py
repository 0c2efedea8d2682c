"""Decides which addresses a host list reaches, and which lists a profile admits. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import Literal

from boxd.model.hosts import Address, Rule

AddressKind = Literal["public", "private", "loopback", "link-local", "reserved"]

_PRIVATE = (
    ip_network("10.0.0.0/8"),
    ip_network("172.16.0.0/12"),
    ip_network("192.168.0.0/16"),
    ip_network("100.64.0.0/10"),
    # This range is meant for benchmarks. VPNs that stand in for DNS hand out its addresses.
    ip_network("198.18.0.0/15"),
    ip_network("fc00::/7"),
)
# Most clouds have their metadata service at a link-local address. These are the ones that lie elsewhere.
_METADATA = (
    ip_network("100.100.100.200/32"),
    ip_network("168.63.129.16/32"),
    ip_network("192.0.0.0/24"),
    ip_network("fd00:ec2::/32"),
    ip_network("fd20:ce::254/128"),
)
_NAT64 = ip_network("64:ff9b::/96")
_ROUTED_IPV6 = ip_network("2000::/3")


def address_kind(address: Address, own: Collection[Address] = ()) -> AddressKind:
    """Return what kind of address this is.

    `own` are this machine's addresses. None of them counts as public, since a connection to one passes no firewall.
    """
    if isinstance(address, IPv6Address):
        embedded = _embedded_ipv4(address)
        if embedded is not None:
            return address_kind(embedded, own)

    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local or _is_among(address, _METADATA):
        return "link-local"
    if address in own or _is_among(address, _PRIVATE):
        return "private"

    is_routed = address.version == 4 or address in _ROUTED_IPV6
    if is_routed and address.is_global and not address.is_multicast:
        return "public"
    return "reserved"


def may_reach(rule: Rule, address: Address, own: Collection[Address] = ()) -> bool:
    """Return whether the gate may connect to `address` for a host that `rule` matches."""
    if rule.address:
        return address == rule.address
    if rule.anywhere:
        return True
    kind = address_kind(address, own)
    return kind == "public" or (kind == "private" and not rule.public_only)


def rule_for(rules: Sequence[Rule], host: str, port: int) -> Rule | None:
    """Return the rule that decides about a host and a port, or None if none matches."""
    matching = (rule for rule in rules if port in rule.ports and rule.matches(host))
    return min(matching, key=_precedence, default=None)


def bounded(rule: Rule, bounds: Sequence[Rule]) -> Rule | None:
    """Return the rule, narrowed to the kinds of address that `bounds` reach. None if they lack its host or a port."""
    same_address = [bound for bound in bounds if bound.address == rule.address]
    public_only = rule.public_only
    for port in rule.ports:
        bound = rule_for(same_address, rule.host, port)
        if bound is None:
            return None
        public_only = public_only or bound.public_only
    return replace(rule, public_only=public_only)


def _precedence(rule: Rule) -> tuple[bool, bool, bool]:
    """Sort a rule with an address first, then that of an index, and a wildcard last."""
    return rule.address is None, not rule.anywhere, rule.public_only


def _embedded_ipv4(address: IPv6Address) -> IPv4Address | None:
    """Return the IPv4 address that an IPv6 address stands for, if it stands for one."""
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour


def _is_among(address: Address, networks: Sequence[IPv4Network | IPv6Network]) -> bool:
    return any(address in network for network in networks)
