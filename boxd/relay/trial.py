"""Finds out whether a new process speaks MCP."""

from boxd import __version__
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import dump, request
from boxd.relay.exchange import Exchange
from boxd.supervisor.lease import Lease

_HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "boxd", "version": __version__}}


async def try_out(lease: Lease, limits: DaemonLimits) -> None:
    """Raise unless the process answers `initialize`. Any reply will do: a server that has no handshake refuses it."""
    process = lease.process
    if await process.started():
        exchange = Exchange(limits.max_message_mb * MEGABYTE)
        routed = exchange.from_client(dump(request(0, "initialize", _HELLO)))
        lease.expect_answer()
        await lease.write(b"".join(routed.to_server), None)

        while data := await lease.read_stdout():
            process.progress.record_output("stdout", exchange.from_server(data).to_log)
            if not exchange.waiting:
                lease.note_answer()
                return
    raise await process.ended()
