import os

import pytest

from boxd.daemon.search_path import drop_mount_roots_from_path


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Returns what is left of a PATH. In it and in the root, ~ stands for the test's directory, which is the home."""

    def drop(path, root):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("PATH", path.replace("~", str(tmp_path)))
        drop_mount_roots_from_path([root.replace("~", str(tmp_path))])
        return os.environ["PATH"].replace(str(tmp_path), "~")

    return drop


@pytest.mark.parametrize(
    ("path", "root", "left"),
    [
        ("~/code/app/.venv/bin:~/bin:/usr/bin", "~/code", "~/bin:/usr/bin"),
        ("~/code-tools:/usr/bin", "~/code", "~/code-tools:/usr/bin"),
        ("node_modules/.bin::.:/usr/bin", "~/code", "/usr/bin"),
        ("~/code/bin", "~/code", os.defpath),
        ("~/code/bin:~/.volta/bin:/usr/bin", "~", "~/.volta/bin:/usr/bin"),
        ("/srv/app/bin:~/.volta/bin:/usr/local/bin:/bin", "/", "~/.volta/bin:/usr/local/bin:/bin"),
        ("~/.local/app/bin:~/.local/bin", "~/.local/app", "~/.local/bin"),
        ("~/.volta/../code/bin:/usr/bin", "~", "/usr/bin"),
    ],
)
def test_only_what_a_server_could_write_is_dropped(kept, path, root, left):
    assert kept(path, root) == left


def test_a_link_counts_only_if_it_is_the_users_own_and_leads_to_no_root(kept, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "tools").mkdir()
    (tmp_path / "code/way-out").symlink_to(tmp_path / "tools")
    (tmp_path / "way-in").symlink_to("code")
    (tmp_path / "own").symlink_to("tools")
    assert kept("~/code/way-out:~/way-in:~/own", "~/code") == "~/own"
