"""Answers a sandbox's DNS queries with the addresses that its gate gives. This module does no I/O."""

from collections.abc import Callable
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.rcode
import dns.rrset
from dns.rdatatype import RdataType

_TTL_SEC = 60


def answer_query(packet: bytes, resolve: Callable[[str], IPv4Address | None]) -> bytes | None:
    """Return the reply to a DNS query, or None if the packet is not a query with one question."""
    try:
        query = dns.message.from_wire(packet, question_only=True)
        (question,) = query.question
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None

    address = resolve(question.name.to_text(omit_final_dot=True).lower())
    if address is None:
        reply.set_rcode(dns.rcode.NXDOMAIN)
    elif question.rdtype == RdataType.A:
        reply.answer.append(dns.rrset.from_text(question.name, _TTL_SEC, "IN", "A", str(address)))
    reply.flags |= dns.flags.AA
    return reply.to_wire()
