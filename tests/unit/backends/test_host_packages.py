"""What bubblewrap takes for installed on a host whose package manager is not dpkg."""

import pytest

from boxd.backends.bubblewrap import packages as host
from boxd.backends.packages import Packages
from boxd.errors import ImageUnavailableError
from tests.support.fake_backend import IMAGE

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("has_an_unused_dpkg", [False, True])
async def test_another_manager_or_a_program_shows_that_a_package_is_there(tmp_path, monkeypatch, has_an_unused_dpkg):
    programs = {"rpm": '[ "$3" = libpq ]', "pandoc": ""}
    if has_an_unused_dpkg:
        programs["dpkg-query"] = ""
        (tmp_path / "status").touch()
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(host, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setattr(host, "_DPKG_STATUS", tmp_path / "status")

    assert await host.HostPackages().find(IMAGE, Packages(("libpq", "pandoc"))) == IMAGE
    with pytest.raises(ImageUnavailableError, match=r"has no libpq5\.$") as refusal:
        await host.HostPackages().find(IMAGE, Packages(("libpq", "libpq5")))
    assert "Those are Debian's names" in refusal.value.hint
