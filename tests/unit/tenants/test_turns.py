import asyncio

import pytest

from boxd.turns import Turns

pytestmark = pytest.mark.anyio


class Work:
    """Jobs that hold a slot until they are cancelled. A job's tenant is the first letter of its name."""

    def __init__(self, turns):
        self.turns = turns
        self.running = []
        self.tasks = {}

    async def ask(self, names):
        for name in names.split():
            self.tasks[name] = asyncio.create_task(self._run(name))
        await self.settle()

    async def end(self, names):
        for name in names.split():
            self.tasks.pop(name).cancel()
        await self.settle()

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)

    async def _run(self, name):
        async with self.turns.take(name[0]):
            self.running.append(name)
            try:
                await asyncio.Event().wait()
            finally:
                self.running.remove(name)


async def test_a_newcomer_waits_neither_for_a_backlog_nor_for_slow_holders():
    work = Work(Turns(4))
    await work.ask("a1 a2 a3 a4 a5")
    assert work.running == ["a1", "a2", "a3"]
    await work.ask("b1")
    assert work.running == ["a1", "a2", "a3", "b1"]


async def test_a_free_slot_goes_to_the_tenant_that_holds_fewest():
    work = Work(Turns(4, reserved=0))
    await work.ask("a1 a2 a3 a4 a5 a6 b1 b2 b3")
    await work.end("a1 a2")
    assert work.running == ["a3", "a4", "b1", "b2"]


async def test_tenants_that_hold_as_many_take_turns():
    work = Work(Turns(1))
    await work.ask("a1 a2 b1 b2 c1")
    order = []
    while work.running:
        order += work.running
        await work.end(order[-1])
    assert order == ["a1", "b1", "c1", "a2", "b2"]


@pytest.mark.parametrize("cancelled", ["a1 b1", "b1 a1"])
async def test_a_waiter_that_is_cancelled_as_its_turn_comes_loses_no_slot(cancelled):
    work = Work(Turns(1))
    await work.ask("a1 b1 c1")
    await work.end(cancelled)
    assert work.running == ["c1"]
    await work.end("c1")
    assert not work.turns.must_wait("d")
