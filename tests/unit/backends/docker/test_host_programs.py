"""Copies of the host's programs, with the libraries that they need."""

import pytest

from boxd.backends.docker import host_programs


@pytest.mark.parametrize(
    "line",
    ["/opt/py/bin/../lib/libpython3.so.1", "$ORIGIN/../lib/libpython3.so.1 => /opt/py/bin/../lib/libpython3.so.1"],
)
def test_a_library_that_is_asked_for_by_its_path_is_not_taken_for_the_loader(tmp_path, monkeypatch, line):
    listing = f"\t{line} (0x1)\n\tlibc.so.6 => /lib/libc.so.6 (0x2)\n\t/lib64/ld-linux-x86-64.so.2 (0x3)\n"
    (tmp_path / "ldd").write_text(f"#!/bin/sh\nprintf '{listing}'\n")
    (tmp_path / "ldd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    assert host_programs.find_libraries(["python"]) == {
        "libpython3.so.1": "/opt/py/bin/../lib/libpython3.so.1",
        "libc.so.6": "/lib/libc.so.6",
        "loader": "/lib64/ld-linux-x86-64.so.2",
    }


@pytest.mark.anyio
async def test_a_copy_that_failed_halfway_is_made_anew_and_then_kept(tmp_path):
    attempts = []

    def make(directory):
        attempts.append(directory)
        directory.mkdir()
        (directory / f"attempt-{len(attempts)}").touch()
        if len(attempts) == 1:
            raise OSError("disk full")

    copy = host_programs.LazyCopy(tmp_path / "copy", make)
    with pytest.raises(OSError, match="disk full"):
        await copy.ensure()
    await copy.ensure()
    directory = await copy.ensure()

    assert [path.name for path in directory.iterdir()] == ["attempt-2"]
