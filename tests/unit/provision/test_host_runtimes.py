"""Which programs of the host are asked for their version, which runs them outside any sandbox."""

import os

import pytest

from boxd.backends import Image
from boxd.provision.runtimes.host import HostInstallations
from tests.support.harness import write

IMAGE = Image(id="host", name="the host", path="", remedies=())


@pytest.fixture
def found_on(tmp_path, monkeypatch):
    """Returns the versions that are found with one directory as the PATH. `root` is the mount root."""
    write(tmp_path, {"elsewhere/bin/python3.70": f"#!/bin/sh\n: >{tmp_path}/ran\necho Python 3.70.0\n"})
    (tmp_path / "elsewhere/bin/python3.70").chmod(0o755)
    (tmp_path / "root").mkdir()

    def find(directory):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": str(tmp_path / directory)})
        runtimes = HostInstallations().others(IMAGE, "python", [], [str(tmp_path / "root")])
        return [str(runtime.version) for runtime in runtimes]

    return find


def test_a_link_of_the_users_own_is_followed(found_on, tmp_path):
    (tmp_path / "current").symlink_to("elsewhere")
    assert found_on("current/bin") == ["3.70.0"]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("directory", ["root/venv/bin", "shortcut/bin"])
def test_a_link_in_a_mount_root_is_not_followed_out_of_it(found_on, tmp_path, directory):
    """A server could point it at its kept HOME, which it can write too, and which lies under no root."""
    (tmp_path / "root/venv").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "shortcut").symlink_to("root/venv")
    assert found_on(directory) == []
    assert not (tmp_path / "ran").exists()
