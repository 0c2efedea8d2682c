"""A backend carries a sandbox's lookups and connections to any `Egress`. This one answers them itself."""

import asyncio
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface

from boxd.backends import EgressRoutes, Endpoint
from tests.contract.driver import PRIVATE, read_all, real_backends_only

pytestmark = real_backends_only

ADDRESS = IPv4Address("30.64.0.2")
SHOUTS = Endpoint(ADDRESS, 80)
RESETS = Endpoint(ADDRESS, 81)
CLOSED = Endpoint(ADDRESS, 82)

CLIENT = """
import socket
def attempt(host, port):
    try:
        with socket.create_connection((host, port), 30) as connection:
            if port == 80:
                connection.sendall(b"hello")
                connection.shutdown(socket.SHUT_WR)
            return connection.makefile().read()
    except OSError as error:
        return type(error).__name__
print(*(attempt("allowed.test", port) for port in (80, 81, 82)), attempt("other.test", 80))
print(*(name for _, name in socket.if_nameindex()))
"""


class RecordingEgress:
    routes = EgressRoutes((IPv4Interface("30.64.0.1/10"),), (SHOUTS, RESETS))

    def __init__(self):
        self.closed_ports = asyncio.Queue()
        self.failures = []

    def resolve(self, name):
        return ADDRESS if name == "allowed.test" else None

    async def connect(self, destination, inside):
        if destination == RESETS:
            inside.reset()
        else:
            await inside.write((await read_all(inside)).upper())
            await inside.write_eof()

    def note_closed_port(self, destination):
        self.closed_ports.put_nowait(destination)

    def note_failure(self, reason):
        self.failures.append(reason)


async def test_the_egress_gets_each_lookup_and_connection_and_is_the_only_way_out(driver):
    egress = RecordingEgress()
    session = await driver.open(replace(PRIVATE, hosts=()), egress)

    output = await driver.output_of(session, 'python3 -c "$CLIENT"', env={"CLIENT": CLIENT})

    assert egress.failures == []
    assert output == "HELLO ConnectionResetError ConnectionRefusedError gaierror\nlo"
    assert await egress.closed_ports.get() == CLOSED
