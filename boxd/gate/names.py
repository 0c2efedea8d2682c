"""The addresses that stand for allowed hosts inside a sandbox, and the DNS that hands them out. Free of I/O."""

import itertools
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Network, summarize_address_range

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rrset
from dns.rdatatype import RdataType

from boxd.model.hosts import LOCALHOST, Rule, is_host_name, parse_ipv4

# They are the sandbox's own, on its loopback device. They look public, since servers that fetch URLs refuse any other
# kind, and they are from a block in which nothing public is served.
_STAND_INS = IPv4Network("30.64.0.0/10")
# All of IPv4 that a program can connect to, in as few blocks as leave out 0.0.0.0/8, which a device cannot have.
_ALL_ADDRESSES = tuple(summarize_address_range(IPv4Address("1.0.0.0"), IPv4Address("223.255.255.255")))
# A wildcard matches names without end, so the oldest are forgotten. Their addresses then lead nowhere.
_MAX_NAMES = 10_000
_TTL_SEC = 60


class StandInNames:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._takes_addresses = any(rule.matches_addresses for rule in rules)
        in_turn = (str(_STAND_INS[2 + number % (_STAND_INS.num_addresses - 3)]) for number in itertools.count())
        named = {rule.host for rule in rules}
        self._unused = (address for address in in_turn if address not in named)
        self._listed = {"localhost": str(LOCALHOST)}
        for rule in rules:
            if not rule.is_wildcard and rule.host not in self._listed:
                self._listed[rule.host] = rule.host if parse_ipv4(rule.host) else next(self._unused)
        self._matched: dict[str, str] = {}
        self._hosts = {address: host for host, address in self._listed.items()}

    def orders(self) -> list[str]:
        """What the helper must set up. Only a wildcard's ports are open on every address."""
        everywhere = {port for rule in self._rules if rule.is_wildcard for port in rule.ports}
        listeners = {
            "listen:{}:{}".format("0.0.0.0" if port in everywhere else self._listed[rule.host], port)
            for rule in self._rules
            for port in rule.ports
        }
        literals = [f"address:{host}:255.255.255.255" for host in self._listed if parse_ipv4(host)]
        if self._takes_addresses:
            # With every address on the loopback device, the gate hears of a connection to any of them.
            literals = [f"address:{block[1]}:{block.netmask}" for block in _ALL_ADDRESSES]
        return [f"address:{_STAND_INS[1]}:{_STAND_INS.netmask}", *literals, *sorted(listeners)]

    def host_at(self, address: str) -> str | None:
        if self._takes_addresses and IPv4Address(address) not in _STAND_INS:
            return self._hosts.get(address, address)
        return self._hosts.get(address)

    def address_of(self, name: str) -> str | None:
        """None for a name that no rule matches."""
        if known := self._listed.get(name) or self._matched.get(name):
            return known
        if not any(rule.matches(name) for rule in self._rules):
            return None
        if len(self._matched) >= _MAX_NAMES:
            del self._hosts[self._matched.pop(next(iter(self._matched)))]
        address = self._matched[name] = next(each for each in self._unused if each not in self._hosts)
        self._hosts[address] = name
        return address

    def answer(self, packet: bytes, on_refused: Callable[[str], None]) -> bytes | None:
        """The reply to a DNS query. Nothing of a query ever leaves the machine."""
        try:
            query = dns.message.from_wire(packet, question_only=True)
            (question,) = query.question
            reply = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        name = question.name.to_text(omit_final_dot=True).lower()
        is_a_host = is_host_name(name) and not name.endswith((".in-addr.arpa", ".ip6.arpa"))
        if not (address := is_a_host and self.address_of(name)):
            reply.set_rcode(dns.rcode.NXDOMAIN)
            if is_a_host:
                on_refused(name)
        elif question.rdtype == RdataType.A:
            reply.answer.append(dns.rrset.from_text(question.name, _TTL_SEC, "IN", "A", address))
        reply.flags |= dns.flags.AA
        return reply.to_wire()
