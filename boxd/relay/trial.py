"""Finds out whether a new process speaks MCP."""

from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import dump, request
from boxd.protocol.versions import INITIALIZE_PARAMS
from boxd.relay.exchange import Exchange
from boxd.supervisor.lease import Lease


async def try_out(lease: Lease, limits: DaemonLimits) -> None:
    """Raise unless the process answers `initialize`. Any reply will do: a server that has no handshake refuses it."""
    process = lease.process
    if not await process.started():
        raise await process.ended()

    exchange = Exchange(limits.max_message_mb * MEGABYTE)
    opening = dump(request(0, "initialize", INITIALIZE_PARAMS))
    exchange.from_client(opening)
    lease.expect_answer()
    await lease.write(opening.encode() + b"\n", None)

    while exchange.waiting:
        data = await lease.read_stdout()
        process.record_output("stdout", exchange.from_server(data).to_log)
        if data or not exchange.waiting:
            continue
        unanswered = await lease.follow_second_program()
        if unanswered is None:
            raise await process.ended()
        lease.expect_answer()
        await lease.write(b"".join(unanswered), None)
    lease.note_answer()
