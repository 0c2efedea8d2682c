"""The bound on all that waits in the daemon, and who gives way at it."""

import asyncio
from types import SimpleNamespace

import pytest

from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import error_reply
from boxd.relay.mailbox import Mailbox
from boxd.relay.server_queue import ServerQueue
from boxd.supervisor import buffers
from boxd.supervisor.buffers import BufferBudget, Holding
from boxd.tasks import is_done_within
from boxd.tenants import Tenant

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    fresh = BufferBudget()
    fresh.limits = lambda: DaemonLimits(max_buffer_mb=10, max_message_mb=1)
    monkeypatch.setattr(buffers, "budget", fresh)
    return fresh


def hold(agent, megabytes, cut_off):
    holding = Holding(lambda error: cut_off.append((agent, megabytes, error.message)), Tenant("agent", agent))
    holding.set(megabytes * MEGABYTE)
    return holding


async def test_the_tenant_that_holds_most_loses_its_largest_holding_whoever_grows(budget):
    cut_off = []
    greedy = [hold("greedy", size, cut_off) for size in (2, 3, 2)]
    quiet = hold("quiet", 3, cut_off)
    await asyncio.sleep(0)
    assert not cut_off

    quiet.add(MEGABYTE)
    await asyncio.sleep(0)
    ((agent, megabytes, message),) = cut_off
    assert (agent, megabytes) == ("greedy", 3)
    assert "the agent 'greedy'" in message

    greedy[1].set(9 * MEGABYTE)
    assert budget.total_bytes == 8 * MEGABYTE
    for holding in (*greedy, quiet):
        holding.close()
    assert budget.total_bytes == 0


async def test_the_largest_message_fits_however_low_the_limit_is(budget):
    budget.limits = lambda: DaemonLimits(max_buffer_mb=1, max_message_mb=64)
    cut_off = []
    hold("lone", 4 * 64, cut_off)
    await asyncio.sleep(0)
    assert not cut_off


async def test_a_mailbox_counts_its_items_until_they_are_taken_or_discarded(budget):
    mailbox = Mailbox(hold("a", 0, []))
    mailbox.put("one", MEGABYTE)
    mailbox.put("two", 2 * MEGABYTE)
    await mailbox.get()
    assert budget.total_bytes == 2 * MEGABYTE
    mailbox.close(discard=True)
    assert budget.total_bytes == 0


async def test_a_server_that_asks_without_reading_is_not_listened_to_until_it_reads():
    queue = ServerQueue(SimpleNamespace(process=SimpleNamespace(stop=None), tenant=Tenant("agent", "a")))
    for number in range(20):
        queue.put(error_reply(number, 0, "x" * 60_000))
    assert not await is_done_within(0.01, queue.pause())

    for _ in range(10):
        await queue.get()
    await queue.pause()
