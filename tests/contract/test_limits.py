"""Each process has limits of its own, also where it shares a session."""

import asyncio
import os
import signal
from dataclasses import replace

import pytest

from boxd.backends import TREES, ExitReason, Layer, LimitsHit, Tree, VolumeId, volume_group
from boxd.backends.docker.cgroup_access import DirectAccess, HelperAccess
from boxd.backends.protocol import SessionTakenError
from boxd.errors import ProcessExitedError
from boxd.policy.plan import Limits
from tests.contract.driver import PRIVATE, SHARED, read_line

SMALL = Limits(cpus=1, memory_mb=64, pids_limit=24)
# With two seats, a hog that got past its own limits would soon be at those of the session.
PAIR = replace(SHARED, limits=SMALL, max_processes=2)
# It runs each line of its input as Python, and answers "ok" or the name of the error.
OBEY = """
import errno, os, sys, time
def fork_until_refused():
    while True:
        if os.fork() == 0:
            os.setsid()
            time.sleep(600)
def fill(path):
    with open(path, "wb", buffering=0) as file:
        for _ in range(400):
            file.write(bytes(2**20))
for line in sys.stdin:
    try:
        exec(line)
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""
TAKE_MOST = "held = b'x' * 40 * 2**20"
USE_A_LITTLE = (
    "[open(f'{top}/mine', 'w').write('x' * 2**20) for top in ('/tmp', '/dev/shm')]; assert not os.system(':')"
)

on_docker = pytest.mark.parametrize("backend", ["docker"], indirect=True)


async def refuse(*args):
    raise PermissionError("not on this engine")


@pytest.fixture(params=["directly", "through_the_helper"])
def way(request, monkeypatch):
    if request.param == "through_the_helper":
        monkeypatch.setattr("boxd.backends.docker.cgroup_ways._is_root_with_cgroups", lambda: False)
    elif os.geteuid() != 0:
        pytest.skip("only root reaches the cgroups directly")


async def start(driver, session, **options):
    return await driver.exec(session, "python3", "-Sc", OBEY, **options)


async def ask(process, line):
    """Return the answer to a line, which is empty if the process has died."""
    process.stdin.write(f"{line}\n".encode())
    return (await read_line(process.stdout)).decode().strip()


async def ending_of(process):
    await process.wait()
    return await process.stop(0)


@on_docker
async def test_only_the_process_that_takes_too_much_memory_suffers_even_among_those_of_one_home(driver, way):
    loan = await driver.lend(VolumeId(volume_group(None), "notes"), PAIR)
    session = await driver.open(loan.plan, volume=loan)
    quiet, hog = [await start(driver, session, home=loan.path, volume=loan) for _ in range(2)]
    assert await ask(quiet, TAKE_MOST) == await ask(hog, TAKE_MOST) == "ok"
    assert (await quiet.usage()).memory_bytes > 40 * 2**20

    assert await ask(hog, "more = b'x' * 400 * 2**20") == ""
    assert (await ending_of(hog)).reason is ExitReason.OUT_OF_MEMORY
    assert await ask(quiet, "pass") == "ok"

    await quiet.signal(signal.SIGKILL)
    ending = await ending_of(quiet)
    assert (ending.reason, ending.status, ending.limits_hit) == (ExitReason.EXITED, 137, LimitsHit())


@on_docker
async def test_a_fork_hog_keeps_nobody_from_starting_and_is_stopped_alone(driver, way):
    session = await driver.open(PAIR)
    hog = await start(driver, session)
    assert await ask(hog, "fork_until_refused()") == "EAGAIN"
    assert await hog.limits_hit() == LimitsHit(pids=True)

    quiet = await start(driver, session)
    assert await ask(quiet, USE_A_LITTLE) == "ok"
    hog.stdin.write(b"os.execvp('sh', ['sh', '-c', 'trap \"\" TERM; while :; do :; done'])\n")
    ending = await hog.stop(0.1)
    assert ending.limits_hit == LimitsHit(pids=True)
    assert await asyncio.wait_for(hog.stdout.read(1), 30) == b""
    assert session.accepting
    assert await ask(quiet, USE_A_LITTLE) == "ok"
    assert (await quiet.stop(0)).limits_hit == LimitsHit()


@on_docker
@pytest.mark.integration
async def test_nobody_can_fill_the_scratch_space_for_a_neighbour(driver):
    driver.image = replace(driver.image, volumes=("/data",))
    session = await driver.open(PAIR)
    quiet = await start(driver, session)
    many_files = "any(os.mknod(f'/data/{number}') for number in range(10**6))"
    for filling in ("fill('/tmp/big')", "fill('/dev/shm/big')", "fill('/data/big')", many_files):
        hog = await start(driver, session)
        assert await ask(hog, filling) in ("", "ENOMEM")
        assert await ask(quiet, f"{USE_A_LITTLE}; open('/data/mine', 'w').write('x' * 2**20)") == "ok"
        await hog.stop(0)

    # On a slow machine, so many files are still being removed when the stop returns.
    assert await ask(quiet, "while os.listdir('/data') != ['mine']: time.sleep(0.5)") == "ok"
    assert await ask(quiet, "assert os.listdir('/dev/shm') == ['mine'] and 'big' not in os.listdir('/tmp')") == "ok"
    assert (await quiet.stop(0)).limits_hit == LimitsHit()


@on_docker
@pytest.mark.integration
async def test_a_session_takes_no_more_processes_once_the_dead_have_left_too_much_in_it(driver):
    session = await driver.open(PAIR)
    quiet = await start(driver, session)
    assert await ask(quiet, "os.mkdir('/tmp/open'); os.chmod('/tmp/open', 0o777)") == "ok"
    for name in ("first", "second"):
        assert session.accepting
        litterer = await start(driver, session)
        assert await ask(litterer, f"open('/tmp/open/{name}', 'wb').writelines([bytes(2**20)] * 40)") == "ok"
        await litterer.stop(0)

    assert not session.accepting
    assert await ask(quiet, TAKE_MOST) == "ok"
    await quiet.stop(0)


@on_docker
async def test_a_process_can_read_its_limits_and_neither_change_nor_leave_them(driver):
    process = await start(driver, await driver.open(PAIR))
    find = "import glob; [file] = glob.glob('/sys/fs/cgroup/**/process-0/pids.max', recursive=True)"
    assert await ask(process, f"{find}; assert open(file).read() == '24\\n'") == "ok"
    for path in ("file", "os.path.dirname(file) + '/../cgroup.procs'"):
        assert await ask(process, f"open({path}, 'w')") in ("EROFS", "EACCES")
    await process.stop(0)


@on_docker
@pytest.mark.integration
async def test_a_process_can_be_stopped_after_its_session_s_files_were_deleted(driver, tmp_path):
    trees = (Tree(f"{TREES}/project", (Layer(await driver.put({"file": b""})),)),)
    process = await start(driver, await driver.open(PAIR, trees=trees), trees=trees)
    (tmp_path / "state/sessions").rename(tmp_path / "deleted")
    assert (await process.stop(0)).reason is ExitReason.STOPPED


@on_docker
async def test_no_program_or_library_of_a_server_s_runs_before_it_is_under_its_limits(driver):
    # A package can install a program of any name, and its programs come first on PATH.
    plant = '#!/bin/sh\necho $0 >>/tmp/ran; exec /bin/${0##*/} "$@"\n'
    session = await driver.open(PAIR)
    planter = await start(driver, session)
    assert await ask(planter, "os.umask(0); os.mkdir('/tmp/bin'); open('/tmp/ran', 'w').close()") == "ok"
    for path in ("/tmp/bin/sh", "/tmp/bin/mkdir"):
        assert await ask(planter, f"open({path!r}, 'w').write({plant!r}); os.chmod({path!r}, 0o755)") == "ok"

    # The image's mkdir needs a library of this name.
    assert await ask(planter, "open('/tmp/bin/libselinux.so.1', 'w').close()") == "ok"

    env = {"PATH": "/tmp/bin:/usr/local/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": "/tmp/bin"}
    process = await start(driver, session, env=env)
    assert await ask(process, "print(*open('/tmp/ran').read().split(), end='')") == "ok"
    assert await ask(process, "print(*[name for name in os.environ if 'HELD' in name], end='')") == "ok"
    # The server itself gets both.
    assert (
        await ask(process, "print(os.system('mkdir /tmp/made') >> 8, open('/tmp/ran').read())") == "127 /tmp/bin/mkdir"
    )
    await process.stop(0)
    await planter.stop(0)


@on_docker
@pytest.mark.integration
async def test_a_number_of_cpus_that_a_float_cannot_hold_does_not_keep_containers_from_being_divided(driver):
    # The engine's limit and the process's must not round apart, since version 1 refuses a child with the higher one.
    plan = replace(PRIVATE, limits=replace(SMALL, cpus=0.2547))
    await driver.open(plan)
    assert (await driver.open(PAIR)).accepting


@on_docker
@pytest.mark.integration
async def test_where_a_container_cannot_be_divided_it_has_the_limits_of_its_one_process(driver, monkeypatch):
    monkeypatch.setattr(DirectAccess, "make_directory", refuse)
    monkeypatch.setattr(HelperAccess, "make_directory", refuse)
    session = await driver.open(PAIR)
    assert not session.accepting
    assert "a container for each process" in (await driver.backend.health()).limits

    hog = await start(driver, session)
    with pytest.raises(SessionTakenError):
        await start(driver, session)
    assert await ask(hog, "fill('/tmp/big')") == "ENOSPC"
    assert await ask(hog, "fork_until_refused()") == "EAGAIN"
    assert (await hog.stop(0)).limits_hit.pids
    assert await asyncio.wait_for(hog.stdout.read(1), 30) == b""


@on_docker
async def test_the_commands_of_a_shell_share_their_limits(driver):
    session = await driver.open(replace(PRIVATE, limits=SMALL, kept_for="shell/1", max_processes=8))
    first, second = [await start(driver, session) for _ in range(2)]
    assert await ask(second, "os.fork() or os._exit(0); os.wait()") == "ok"
    assert await ask(first, "fork_until_refused()") == "EAGAIN"
    assert await ask(second, "os.fork() or os._exit(0); os.wait()") == "EAGAIN"
    with pytest.raises(ProcessExitedError, match="pids_limit"):
        await start(driver, session)

    assert (await first.stop(0)).limits_hit.pids
    assert await ask(second, "pass") == "ok"
    await second.stop(0)


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
async def test_empty_files_count_as_memory(driver):
    hog = await start(driver, await driver.open(replace(PRIVATE, limits=SMALL)))
    many_files = "any(os.mknod(f'/tmp/{number}') for number in range(200_000)); time.sleep(30)"
    assert await ask(hog, many_files) in ("", "ENOMEM", "ENOSPC")
    await hog.stop(0)
