"""What counts as the size of a sandbox's files."""

import math
import os

from boxd.backends.local import disk_usage
from boxd.backends.local.disk_usage import ENTRY_BYTES, Place

MEGABYTE = 1024 * 1024


def size_of(directory, stop_at=math.inf):
    return disk_usage.measure([Place(str(directory), str(directory))], stop_at).total_bytes


def test_blocks_count_once_and_holes_and_what_links_lead_to_not_at_all(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "outside").write_bytes(os.urandom(MEGABYTE))
    (home / "link").symlink_to(tmp_path)
    (home / "data").write_bytes(os.urandom(MEGABYTE))
    (home / "again").hardlink_to(home / "data")
    with (home / "sparse").open("w") as sparse:
        sparse.truncate(1000 * MEGABYTE)
    assert MEGABYTE <= size_of(home) < 1.1 * MEGABYTE


def test_empty_files_count_and_the_walk_ends_once_it_has_enough(tmp_path):
    for number in range(50):
        (tmp_path / str(number)).touch()
    assert size_of(tmp_path) == 50 * ENTRY_BYTES
    assert size_of(tmp_path, stop_at=10 * ENTRY_BYTES) == 11 * ENTRY_BYTES


def test_a_closed_directory_is_counted_and_stays_closed(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir()
    (closed / "data").write_bytes(os.urandom(MEGABYTE))
    closed.chmod(0)
    assert size_of(tmp_path) >= MEGABYTE
    assert closed.stat().st_mode & 0o777 == 0
    closed.chmod(0o700)


def test_a_deleted_file_counts_until_it_is_closed(tmp_path):
    with (tmp_path / "data").open("wb", buffering=0) as file:
        file.write(os.urandom(MEGABYTE))
        (tmp_path / "data").unlink()
        assert size_of(tmp_path) >= MEGABYTE
    assert size_of(tmp_path) == 0


def test_directories_that_are_nested_too_deeply_to_walk_count_as_more_than_any_bound(tmp_path, monkeypatch):
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    assert size_of(tmp_path) < MEGABYTE
    monkeypatch.setattr(disk_usage, "_MAX_DEPTH", 3)
    assert size_of(tmp_path) > 1 << 60
