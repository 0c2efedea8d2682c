"""A backup has all of a home, and only a whole and harmless one is restored."""

import contextlib
import gzip
import io
import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from boxd.backends.local import volume_files
from boxd.backup import home_packing, swapping, writing
from boxd.backup.unpacking import unpack
from boxd.backup.writing import save_backup
from boxd.errors import DamagedError, DiskFullError
from boxd.model.server import ServerSpec
from boxd.store import Binding, Store, Token
from boxd.store.database import Database

pytestmark = pytest.mark.anyio

VOLUME = f"homes/{volume_files.volume_group(None)}/abc"
HOME = f"{VOLUME}/home"


@pytest.fixture
def state(tmp_path):
    state = tmp_path / "state"
    (state / "homes").mkdir(parents=True)
    volume_files.write_record(state / VOLUME, volume_files.new_record(state / VOLUME))
    (state / HOME).mkdir()
    (state / HOME / "notes").write_text("old")
    return state


@pytest.fixture
async def store(state):
    with contextlib.closing(Store(state / "boxd.db")) as store:
        await store.put_server("a", ServerSpec(command="server"))
        for name in ("kept", "revoked", "revoked-on-a-full-disk"):
            await store.add_token(Token(name, "use", 1.0), name)
        yield store


def back_up(state):
    file = state.with_name("backup")
    return save_backup(state, state.with_name("boxd.toml"), file), file


def stage(content, state):
    with swapping.draft_directory(state) as draft:
        contents = unpack(io.BytesIO(content), "the backup", draft)
        swapping.decide(draft)
    return contents


def restore(content, state):
    contents = stage(content, state)
    assert swapping.finish_restore(state)
    return contents


def snapshot_of(state):
    with contextlib.closing(Store(state / "boxd.db")) as store:
        return store.snapshot


def entry(name, kind=tarfile.REGTYPE, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.type = kind
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, io.BytesIO(content)


def rebuilt(file, added, without=()):
    result = io.BytesIO()
    with tarfile.open(file) as source, tarfile.open(fileobj=result, mode="w:gz") as archive:
        for member in source:
            if member.name not in without:
                archive.addfile(member, source.extractfile(member) if member.isreg() else None)
        for each in added:
            archive.addfile(*each)
    return result.getvalue()


async def test_a_home_comes_back_with_its_links_and_modes_and_nothing_that_they_lead_to(state, store, tmp_path):
    home = state / HOME
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/private").write_text("the host's own")
    (home / "link").symlink_to(tmp_path / "outside")
    (home / "bin").mkdir()
    (home / "bin/tool").write_text("#!/bin/sh")
    (home / "bin/tool").chmod(0o4750)
    os.link(home / "notes", home / "second-name")
    odd_name = os.fsdecode(b"line\nand\xff")
    (home / odd_name).write_text("odd")
    os.mkfifo(home / "fifo")
    with (home / "holes").open("wb") as holes:
        holes.truncate(2**40)

    report, file = back_up(state)
    assert report.omissions.left_out == ["abc: ~/holes: with it, the HOME has more than 1 GB of holes"]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert b"the host's own" not in gzip.decompress(file.read_bytes())

    new = tmp_path / "new"
    contents = restore(file.read_bytes(), new)
    assert (contents.homes, contents.left_out) == (1, 1)
    assert snapshot_of(new) == store.snapshot
    home = new / HOME
    assert {each.name for each in home.iterdir()} == {"bin", "link", "notes", "second-name", odd_name}
    assert (home / "link").readlink() == tmp_path / "outside"
    assert stat.S_IMODE((home / "bin/tool").stat().st_mode) == 0o750
    assert (home / "second-name").samefile(home / "notes")
    assert volume_files.read_record(new / VOLUME).path == volume_files.read_record(state / VOLUME).path


async def test_many_files_of_holes_count_together(state, store, monkeypatch):
    monkeypatch.setattr(home_packing, "_MAX_HOLE_BYTES", 3 * 2**19)
    for name in ("first", "second"):
        with (state / HOME / name).open("wb") as holes:
            holes.truncate(2**20)
    (left_out,) = back_up(state)[0].omissions.left_out
    assert left_out.startswith("abc: ~/second: ")


async def test_a_servers_database_is_copied_with_its_log_of_the_same_time(state, store, tmp_path, monkeypatch):
    def write(rows):
        with server:
            server.executemany("INSERT INTO notes VALUES (?)", [(os.urandom(500),) for _ in range(rows)])

    def add_and_let_the_server_write(archive, member, *content):
        add(archive, member, *content)
        if member.name == f"{HOME}/notes.db":
            server.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            write(1)

    add = tarfile.TarFile.addfile
    monkeypatch.setattr(tarfile.TarFile, "addfile", add_and_let_the_server_write)
    with contextlib.closing(sqlite3.connect(state / HOME / "notes.db")) as server:
        server.executescript("CREATE TABLE notes (text PRIMARY KEY); PRAGMA journal_mode = WAL")
        write(100)
        report, file = back_up(state)
    assert report.omissions.changing_databases == []

    restore(file.read_bytes(), tmp_path / "new")
    with contextlib.closing(sqlite3.connect(tmp_path / "new" / HOME / "notes.db")) as restored:
        assert restored.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert restored.execute("SELECT count(*) FROM notes").fetchall() == [(100,)]


@pytest.mark.parametrize("minds_locks", [True, False])
async def test_a_database_that_is_written_during_each_copy_is_locked_or_else_reported(
    state, store, monkeypatch, minds_locks
):
    database = state / HOME / "notes.db"
    with contextlib.closing(sqlite3.connect(database)) as server:
        server.execute("CREATE TABLE notes (text)")
    address = f"file:{database}?nolock={int(not minds_locks)}"
    # A process never waits for its own locks.
    code = f"import sqlite3; sqlite3.connect({address!r}, 0, uri=True).executescript('INSERT INTO notes VALUES (1)')"
    copy = home_packing.HomePacker._copy

    def copy_and_let_the_server_write(self, file, path, attempt):
        copied = copy(self, file, path, attempt)
        if path.endswith("notes.db"):
            subprocess.run([sys.executable, "-c", code], check=False, capture_output=True)
        return copied

    monkeypatch.setattr(home_packing.HomePacker, "_copy", copy_and_let_the_server_write)
    report, _ = back_up(state)
    assert len(report.omissions.changing_databases) == (0 if minds_locks else 1)


async def test_a_file_that_is_only_named_like_a_databases_log_is_kept_and_stored_once(state, store, tmp_path):
    home = state / HOME
    (home / "large").write_bytes(b"x" * 100_000)
    for number in range(10):
        (home / f"d{number}").write_bytes(b"SQLite format 3\0")
        (home / f"d{number}-wal").hardlink_to(home / "large")
    (home / "d0-shm").mkdir()
    (home / "d0-shm/note").write_text("kept")

    _, file = back_up(state)
    with tarfile.open(file) as archive:
        assert sum(member.size for member in archive if member.name.startswith(HOME)) < 101_000
    restore(file.read_bytes(), tmp_path / "new")
    assert (tmp_path / "new" / HOME / "d9-wal").stat().st_size == 100_000
    assert (tmp_path / "new" / HOME / "d0-shm/note").read_text() == "kept"


async def test_a_backup_that_fails_leaves_the_earlier_one(state, store, monkeypatch):
    def fail(*args):
        raise OSError("no room")

    _, file = back_up(state)
    earlier = file.read_bytes()
    monkeypatch.setattr(writing, "_add_home", fail)
    with pytest.raises(OSError, match="no room"):
        back_up(state)
    assert file.read_bytes() == earlier
    assert sorted(os.listdir(state.parent)) == ["backup", "state"]


async def test_revoked_tokens_stay_revoked_through_any_number_of_restores(state, store, monkeypatch):
    def refuse(self, statements):
        raise DiskFullError()

    content = back_up(state)[1].read_bytes()
    await store.remove_token("revoked")
    with monkeypatch.context() as patch:
        patch.setattr(Database, "commit", refuse)
        await store.remove_token("revoked-on-a-full-disk")
    later = back_up(state)[1].read_bytes()

    for each, target in ((content, state), (content, state), (later, state.with_name("empty"))):
        restore(each, target)
        assert [token.name for token in snapshot_of(target).tokens.values()] == ["kept"]


@pytest.mark.parametrize("renames", range(7))
async def test_a_restore_that_is_interrupted_is_finished_later_and_keeps_what_it_replaces(state, monkeypatch, renames):
    with contextlib.closing(Store(state / "boxd.db")) as store:
        content = back_up(state)[1].read_bytes()
        await store.put_secret("later", "value")
    (state / HOME / "notes").write_text("new")
    stage(content, state)

    rename = Path.rename
    allowed = iter(range(renames))
    with monkeypatch.context() as patch, contextlib.suppress(StopIteration):
        patch.setattr(Path, "rename", lambda path, target: (next(allowed), rename(path, target)))
        swapping.finish_restore(state)
    swapping.finish_restore(state)

    (kept,) = swapping.replaced_directories(state)
    assert [(each / HOME / "notes").read_text() for each in (state, kept)] == ["old", "new"]
    assert [list(snapshot_of(each).secrets) for each in (state, kept)] == [[], ["later"]]


async def test_an_environment_that_is_a_path_is_not_restored(state, store, tmp_path):
    await store.bindings.put(Binding("a", "request", "recipe", "image", "01-ab", 1.0))
    await store.bindings.put(Binding("b", "request", "recipe", "image", "../../outside", 1.0))
    restore(back_up(state)[1].read_bytes(), tmp_path / "new")
    with contextlib.closing(Store(tmp_path / "new/boxd.db")) as restored:
        assert restored.bindings.environments_for("recipe", "image") == ["01-ab"]


async def test_an_older_schema_is_migrated(state, store, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old")) as db:
        db.executescript((Path(__file__).parents[1] / "store/schema-1.sql").read_text("utf-8"))
    old = entry("boxd.db", content=(tmp_path / "old").read_bytes())
    restore(rebuilt(back_up(state)[1], [old], without=["boxd.db"]), tmp_path / "new")
    assert "検索" in snapshot_of(tmp_path / "new").servers


def test_a_backup_before_an_upgrade_has_all_that_the_upgrade_would_keep(tmp_path):
    def homes_of(state):
        found = {}
        for note in state.glob("homes/*/*/home/note"):
            found[note.relative_to(state)] = note.read_text(), volume_files.read_record(note.parents[1]).path
        return found

    fixture = Path(__file__).parents[2] / "fixtures/schema-3"
    old = tmp_path / "old"
    shutil.copytree(fixture / "homes", old / "homes")
    with contextlib.closing(sqlite3.connect(old / "boxd.db")) as database:
        database.executescript((fixture / "boxd.sql").read_text())

    contents = restore(back_up(old)[1].read_bytes(), tmp_path / "new")
    assert (contents.homes, contents.damaged) == (3, [])
    volume_files.migrate(old / "homes")
    assert homes_of(tmp_path / "new") == homes_of(old)
    assert snapshot_of(tmp_path / "new") == snapshot_of(old)


async def test_a_damaged_or_hostile_archive_changes_nothing(state, store, tmp_path):
    _, file = back_up(state)
    whole = file.read_bytes()
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "private").write_text("the host's own")
    link = entry(f"{HOME}/link", tarfile.SYMTYPE, linkname=str(outside))
    other = VOLUME.replace("abc", "other")

    def record(**fields):
        return entry(f"{other}/record.json", content=json.dumps({"labels": {}} | fields).encode())

    bad = [b"", b"not a backup", whole[:-4], whole[: len(whole) // 2]]
    bad += [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in (200, len(whole) - 6)]
    bad += [rebuilt(file, [], without=[name]) for name in ("end", "boxd.db", "backup.json")]
    bad.append(rebuilt(file, [entry("boxd.db", content=b"not a database" * 99)], without=["boxd.db"]))
    for added in (
        [entry(str(outside / "new"))],
        [entry("../../outside/new")],
        [entry(f"{HOME}/../../../../../../outside/new")],
        [link, entry(f"{HOME}/link/new")],
        [entry(f"{HOME}/link", tarfile.SYMTYPE, linkname=str(outside / "new")), entry(f"{HOME}/link")],
        [entry(f"{HOME}/hard", tarfile.LNKTYPE, linkname=str(outside / "private"))],
        [entry(f"{HOME}/hard", tarfile.LNKTYPE, linkname="boxd.db")],
        [entry(f"{HOME}/device", tarfile.CHRTYPE)],
        [record(), entry(f"{other}/home", tarfile.SYMTYPE, linkname=str(outside))],
        [record(path="/etc")],
        [record(labels={"uid": 0})],
    ):
        bad.append(rebuilt(file, added))

    for content in bad:
        with pytest.raises(DamagedError):
            stage(content, state)
        assert not list(state.glob("restore-*"))
    assert os.listdir(outside) == ["private"]
    assert stage(rebuilt(file, [record(), entry(f"{other}/home", tarfile.DIRTYPE)]), state).homes == 2
