import asyncio
import signal

import pytest

from boxd.backends import Exit, ExitReason
from tests.contract.driver import SHARED, read_all, read_line, real_backends_only

pytestmark = pytest.mark.stdio


async def test_a_backend_that_works_has_facts_and_finds_the_same_image_again(driver):
    health = await driver.backend.health()
    assert all((health.version, health.limits, health.network))
    assert await driver.backend.images.find(driver.plan) == driver.image


async def test_bytes_pass_both_ways_and_stopping_first_ends_the_input(driver):
    process = await driver.exec(await driver.open(), "cat")
    process.stdin.write(b"hello\n")
    assert not process.stdin.has_backlog()
    assert await read_line(process.stdout) == b"hello\n"

    assert await process.stop(30) == Exit(ExitReason.EXITED, 0)
    assert await read_all(process.stdout) == b""
    assert process.stdout.at_eof()

    assert process.stdin.is_closed()
    process.stdin.write(b"dropped")
    await process.stdin.drain()
    assert not process.stdin.has_backlog()


async def test_the_status_of_a_command_is_told(driver):
    process = await driver.exec(await driver.open(), "false")
    await process.wait()
    assert await process.stop(0) == Exit(ExitReason.EXITED, 1)


async def test_a_command_that_has_to_be_killed_is_told_from_one_that_exited(driver):
    process = await driver.exec(await driver.open(), "sleep", "100")
    assert (await process.stop(0)).reason is ExitReason.STOPPED
    assert await read_all(process.stderr) == b""


async def test_a_signal_reaches_the_command_and_waiting_can_be_cancelled(driver):
    process = await driver.exec(await driver.open(), "sleep", "100")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(process.wait(), 0.1)

    await process.signal(signal.SIGTERM)
    await process.wait()
    assert await process.stop(0) == Exit(ExitReason.EXITED, 128 + signal.SIGTERM)


async def test_closing_a_session_ends_its_process(driver):
    session = await driver.open()
    process = await driver.exec(session, "sleep", "100")
    await session.aclose()
    await process.wait()
    assert not session.accepting
    assert (await process.stop(0)).reason in (ExitReason.SESSION_LOST, ExitReason.STOPPED)


async def test_a_shared_session_outlives_each_of_its_processes(driver):
    if not driver.backend.capabilities.shared_sessions:
        pytest.skip("this backend has no shared sessions")
    session = await driver.open(SHARED)
    first = await driver.exec(session, "cat")
    second = await driver.exec(session, "cat")

    await first.stop(0)
    assert session.accepting
    second.stdin.write(b"still here\n")
    assert await read_line(second.stdout) == b"still here\n"
    await second.stop(0)


@real_backends_only
async def test_a_command_gets_its_variables_its_directory_and_a_home(driver):
    script = 'echo "$GREETING"; pwd; touch ~/file && echo writable; echo complaint >&2'
    process = await driver.exec(await driver.open(), "sh", "-c", script, env={"GREETING": "a 'b' $c"}, cwd="/usr")
    await process.wait()
    await process.stop(0)
    assert await read_all(process.stdout) == b"a 'b' $c\n/usr\nwritable\n"
    assert await read_all(process.stderr) == b"complaint\n"


@real_backends_only
async def test_a_program_that_does_not_exist_gives_status_127(driver):
    process = await driver.exec(await driver.open(), "no-such-program")
    await process.wait()
    assert await process.stop(0) == Exit(ExitReason.EXITED, 127)


@real_backends_only
async def test_a_writer_waits_for_a_command_that_is_behind_and_loses_nothing(driver):
    size = 16 * 2**20
    process = await driver.exec(await driver.open(), "wc", "-c")
    process.stdin.write(bytes(size))
    assert process.stdin.has_backlog()

    await process.stdin.drain()
    process.stdin.close()
    assert int(await read_line(process.stdout)) == size
    await process.stop(0)


@real_backends_only
async def test_stopping_kills_what_a_command_left_running(driver):
    process = await driver.exec(await driver.open(), "sh", "-c", "setsid sleep 1000 & echo started; exec cat")
    assert await read_line(process.stdout) == b"started\n"
    # An engine may let a command run a moment before it can say which process that is.
    while (usage := await process.usage()) is None:
        await asyncio.sleep(0.05)
    assert usage.memory_bytes > 0

    await process.stop(30)
    # The child has the same stdout, which therefore ends only once it is dead.
    assert await asyncio.wait_for(read_all(process.stdout), 30) == b""


@real_backends_only
async def test_a_kill_at_the_memory_limit_has_its_own_reason(driver):
    hog = "import time; held = b'x' * 256 * 2**20; time.sleep(30)"
    process = await driver.exec(await driver.open(), "python3", "-c", hog)
    await process.wait()
    ending = await process.stop(0)
    assert ending.reason is ExitReason.OUT_OF_MEMORY
    assert ending.limits_hit.memory
