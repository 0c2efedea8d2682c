"""The bounds on logs, and the damage that they survive."""

import asyncio
import json
import shutil
import threading

import pytest

from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import secret_from_file
from boxd.telemetry.audit import Audit
from boxd.telemetry.logs import Logs, file_name
from boxd.telemetry.refusal_floods import RefusalFloods
from boxd.tenants import Tenant

pytestmark = pytest.mark.anyio


def size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def open_logs(directory, **limits):
    config = Config(limits=limits)
    return Logs(directory, lambda: config)


async def texts(logs, server):
    return [json.loads(line)["text"] for line in await logs.read(server, 10**30)]


async def test_a_flood_of_refusals_keeps_within_the_bound_and_pushes_out_nobody_elses_entry(tmp_path):
    config = Config(limits={"max_audit_mb": 1})
    audit = Audit(tmp_path, lambda: config)
    audit.record("change", "token_created")
    audit.record("refusal", "forbidden", agent="quiet")
    for number in range(1000):
        audit.record("refusal", "unauthorized", message="x" * 1000, number=number)
    entries = [json.loads(line) for line in await audit.read(9999)]
    assert (entries[0]["event"], entries[1]["event"], entries[-1]["number"]) == ("token_created", "forbidden", 999)
    assert len(await audit.read(9999, agent="quiet")) == 1
    assert size(tmp_path) < MEGABYTE / 2.9


async def test_a_flood_of_refusals_is_summed_up_and_hides_no_other_tenants():
    reports = []
    floods = RefusalFloods(lambda *report: reports.append(report))
    hogs = [Tenant("agent", f"hog{number}") for number in range(20)]
    written = sum(floods.admits(hog, "capacity") for hog in hogs for _ in range(300))
    assert 1000 <= written < 1100
    assert floods.admits(Tenant("agent", "quiet"), "capacity")

    floods.end_period()
    assert sum(skipped for _, _, skipped in reports) == 6000 - written
    assert floods.admits(hogs[0], "capacity")


async def test_all_logs_together_are_bounded_and_the_oldest_of_the_large_ones_goes_first(tmp_path):
    logs = open_logs(tmp_path, max_logs_mb=1)
    logs.write("quiet", "stderr", ["one line"])
    for number in range(30):
        logs.write(f"s{number}", "stderr", ["x" * 1000] * 100)
    assert [bool(await texts(logs, f"s{number}")) for number in (0, 20, 21, 29)] == [False, False, True, True]
    assert await texts(logs, "quiet") == ["one line"]
    assert size(tmp_path) <= MEGABYTE


async def test_an_agents_flood_leaves_another_agents_lines_in_a_servers_log(tmp_path):
    logs = open_logs(tmp_path)
    logs.write("s", "stderr", ["early"], "quiet")
    for _ in range(8):
        logs.write("s", "stderr", ["x" * 2000] * 250, "hog")
        await logs.writer.flush()
    assert (await texts(logs, "s"))[0] == "early"
    assert size(tmp_path) < 2.1 * MEGABYTE


async def test_while_the_disk_stalls_a_flood_is_dropped_and_a_quiet_server_is_not(tmp_path):
    logs = open_logs(tmp_path)
    disk_works = threading.Event()
    logs.writer.afterwards(disk_works.wait)
    for _ in range(20):
        logs.write("hog", "stderr", ["x" * 2000] * 250)
    logs.write("quiet", "stderr", ["kept"])
    disk_works.set()

    assert await texts(logs, "quiet") == ["kept"]
    assert logs.writer.lost_lines > 2000
    logs.write("hog", "stderr", ["later"])
    note, later = (await texts(logs, "hog"))[-2:]
    assert (note.split()[0], later) == (f"[{logs.writer.lost_lines}", "later")


async def test_a_follower_gets_each_line_once(tmp_path):
    logs = open_logs(tmp_path)

    async def follow():
        return [entry["text"] async for entry in logs.follow("s", 100)]

    logs.write("s", "stderr", ["0"])
    following = asyncio.create_task(follow())
    for number in range(1, 10):
        logs.write("s", "stderr", [str(number)])
        await asyncio.sleep(0)
    logs.dismiss_followers()
    assert await following == list("0123456789")


async def test_a_deleted_folder_is_made_again_and_damaged_lines_are_skipped(tmp_path):
    logs = open_logs(tmp_path / "logs")
    shutil.rmtree(tmp_path / "logs")
    assert await texts(logs, "s") == []
    logs.write("s", "stderr", ["first"])
    await logs.writer.flush()

    with (tmp_path / "logs" / f"{file_name('s')}.log").open("ab") as file:
        file.write(b'7\n[]\n{"time": 1}\n\0\0\n{"time": 1, "source": "a", "text": "\xff"}\n{"time": 1, "sou')
    logs.write("s", "stderr", ["second"])
    assert await texts(logs, "s") == ["first", "second"]


async def test_a_log_that_cannot_be_written_is_reported_once_and_goes_on_later(tmp_path, caplog):
    logs = open_logs(tmp_path)
    obstacle = tmp_path / f"{file_name('s')}.log"
    obstacle.mkdir()
    for _ in range(3):
        logs.write("s", "stderr", ["lost"])
        await logs.writer.flush()
    obstacle.rmdir()
    logs.write("s", "stderr", ["kept"])
    assert await texts(logs, "s") == ["kept"]
    assert (len(caplog.records), logs.writer.lost_lines) == (1, 3)


@pytest.mark.parametrize("saved", [b"a\nb ", b"a\nb \n", b"a\nb \r\n", b"\xef\xbb\xbfa\nb \r\n"])
def test_a_secrets_file_means_the_same_however_it_was_saved(saved):
    assert secret_from_file(saved, 4) == "a\nb "
