"""Which addresses a host list reaches, and which lists a profile admits. Nothing here does I/O."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Literal

from boxd.model.hosts import Address, Rule

AddressKind = Literal["public", "private", "loopback", "link-local", "reserved"]

# The last of IPv4 is for benchmarks, and is what VPNs that stand in for DNS hand out.
_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15", "fc00::/7")
# Clouds' metadata services that lie outside the link-local ranges, where the others are.
_METADATA = ("100.100.100.200/32", "168.63.129.16/32", "192.0.0.0/24", "fd00:ec2::/32", "fd20:ce::254/128")
_NAT64 = ip_network("64:ff9b::/96")
_ROUTED_IPV6 = ip_network("2000::/3")


def kind_of(address: Address, own: Collection[Address] = ()) -> AddressKind:
    """`own` are this machine's addresses. One of them is never public, since it is behind any firewall."""
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return kind_of(inner, own)
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local or _among(address, _METADATA):
        return "link-local"
    if address in own or _among(address, _PRIVATE):
        return "private"
    is_routed = address.is_global and not address.is_multicast and (address.version == 4 or address in _ROUTED_IPV6)
    return "public" if is_routed else "reserved"


def may_reach(rule: Rule, address: Address, own: Collection[Address] = ()) -> bool:
    """Whether the gate may connect to `address` for a host that `rule` matches."""
    if rule.address:
        return address == rule.address
    if rule.anywhere:
        return True
    return kind_of(address, own) in (("public",) if rule.public_only else ("public", "private"))


def rule_for(rules: Sequence[Rule], host: str, port: int) -> Rule | None:
    """Of those that match, one with an address comes first, then an index's, and a wildcard last."""
    matching = (rule for rule in rules if port in rule.ports and rule.matches(host))
    return min(matching, key=lambda rule: (rule.address is None, not rule.anywhere, rule.public_only), default=None)


def bounded(rule: Rule, bounds: Sequence[Rule]) -> Rule | None:
    """The rule, reaching no more than `bounds` do. None if it asks for more."""
    alike = [bound for bound in bounds if bound.address == rule.address]
    found = [rule_for(alike, rule.host, port) for port in rule.ports]
    if not all(found):
        return None
    return replace(rule, public_only=rule.public_only or any(bound and bound.public_only for bound in found))


def _among(address: Address, networks: Sequence[str]) -> bool:
    return any(address in ip_network(network) for network in networks)
