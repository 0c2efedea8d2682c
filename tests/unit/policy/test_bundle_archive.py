"""A bundle unpacks into its own folder alone, and within its limits."""

import os
import random
import stat
import struct
import zipfile

import pytest

from boxd.errors import InvalidRequestError, MessageTooLargeError
from boxd.model.config import MEGABYTE
from boxd.policy import bundle_archive
from tests.support.bundles import member, zipped


@pytest.fixture
def unpack(tmp_path):
    def unpack(content, name="files"):
        (tmp_path / "archive").write_bytes(content)
        bundle_archive.unpack_bundle(tmp_path / "archive", tmp_path / name, max_mb=1)
        return tmp_path / name

    return unpack


def link(name, target):
    return member(name, stat.S_IFLNK | 0o777), target


def test_an_archive_from_windows_gets_folders_and_programs(unpack):
    files = unpack(zipped(("bin\\", ""), ("bin\\tool", b"\x7fELF"), (".\\run.sh", "#!/bin/sh"), ("é.txt", "text")))
    modes = {name: stat.S_IMODE((files / name).stat().st_mode) for name in ("bin/tool", "run.sh", "é.txt")}
    assert modes == {"bin/tool": 0o755, "run.sh": 0o755, "é.txt": 0o644}


def test_setuid_is_dropped(unpack):
    files = unpack(zipped((member("tool", stat.S_IFREG | 0o6777), "x")))
    assert stat.S_IMODE((files / "tool").stat().st_mode) == 0o755


def test_a_signature_may_follow_the_archive(unpack):
    signature = b"MCPB_SIG_V1" + struct.pack("<I", 3000) + bytes(3000) + b"MCPB_SIG_END"
    assert (unpack(zipped(("a", "text")) + signature) / "a").read_text() == "text"


def test_a_link_that_stays_inside_is_kept(unpack):
    files = unpack(zipped(link("modules/.bin/tool", "../tool/cli.js"), ("modules/tool/cli.js", "code")))
    assert (files / "modules/.bin/tool").read_text() == "code"


def test_one_link_cannot_lift_another_out(unpack):
    files = unpack(zipped(link("a/top", ".."), link("out", "a/top/../archive")))
    assert os.readlink(files / "out") == "a/archive"


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([("../out", "")], "leads out"),
        ([("a\\..\\..\\out", "")], "leads out"),
        ([("/out", "")], "leads out"),
        ([("C:\\out", "")], "leads out"),
        ([link("a", "/etc")], "link that leads out"),
        ([link("a/b", "../..")], "link that leads out"),
        ([link("a", "."), ("a/file", "")], "both a directory and a file"),
        ([("a/file", ""), ("a", "")], "both a directory and a file"),
        ([("a", "1"), ("./a", "2")], "twice"),
        ([(member("null", stat.S_IFCHR), "")], "device"),
        ([("a/" * 65 + "b", "")], "deep"),
        ([("é" * 128, "")], "too long"),
        ([(".", "text")], "no name"),
    ],
)
def test_a_harmful_entry_is_refused(unpack, tmp_path, entries, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        unpack(zipped(*entries))
    assert set(os.listdir(tmp_path)) <= {"archive", "files"}


def test_a_method_without_a_bound_on_memory_is_refused(unpack):
    with pytest.raises(InvalidRequestError, match="another method"):
        unpack(zipped(("a", "text"), method=zipfile.ZIP_BZIP2))


def test_implied_directories_count_as_files(unpack, monkeypatch):
    monkeypatch.setattr(bundle_archive, "MAX_FILES", 3)
    unpack(zipped(("a/b/c", "")), "within")
    with pytest.raises(InvalidRequestError, match="more than 3 files"):
        unpack(zipped(("a/b/c/d", "")))


def test_too_many_files_are_refused_before_their_list_is_parsed(unpack, monkeypatch):
    content = zipped(*((name, "") for name in "abcd"))
    monkeypatch.setattr(bundle_archive, "MAX_FILES", 3)
    monkeypatch.setattr(zipfile, "ZipInfo", None)
    with pytest.raises(InvalidRequestError, match="more than 3 files"):
        unpack(content)


def test_a_list_of_far_too_many_files_is_not_read(unpack, monkeypatch):
    monkeypatch.setattr(bundle_archive, "_MAX_LIST_MB", 0.001)
    with pytest.raises(InvalidRequestError, match="list of files"):
        unpack(zipped(*((f"file{number}", "") for number in range(100))))


def test_the_size_is_bounded_whatever_the_archive_claims(unpack, tmp_path):
    unpack(zipped(("a", bytes(MEGABYTE))), "within")
    large = zipped(("a", bytes(3 * MEGABYTE)))
    with pytest.raises(MessageTooLargeError):
        unpack(large, "honest")
    assert not (tmp_path / "honest").exists()

    with pytest.raises(InvalidRequestError, match="damaged"):
        unpack(large.replace(struct.pack("<I", 3 * MEGABYTE), struct.pack("<I", 10)))
    assert (tmp_path / "files/a").stat().st_size <= 10


def test_any_damage_gives_a_refusal_or_files(unpack):
    whole = zipped(("a/b", "text" * 20), link("c", "a/b"))
    chance = random.Random(1)
    refusals = 0
    for number in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        try:
            unpack(damaged, f"files{number}")
        except (InvalidRequestError, MessageTooLargeError):
            refusals += 1
    assert refusals > 100
