import os

import pytest

from boxd.cli.destination import Destination


@pytest.mark.parametrize("path", ["../x", "/x", "folder/x", "link", "a/../../x", "a\0"])
def test_nothing_is_written_outside_the_directory(tmp_path, path):
    destination = Destination(tmp_path / "out")
    (tmp_path / "out/folder").symlink_to(tmp_path)
    (tmp_path / "out/link").symlink_to(tmp_path / "x")
    with pytest.raises(OSError, match="Errno"), destination.new_file(path):
        pass
    with destination.new_file("link", overwrite=True), destination.new_file("real/x"):
        pass
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(("name", "overwrite"), [("old", True), ("new", False)])
def test_a_copy_that_fails_leaves_nothing_and_loses_nothing(tmp_path, name, overwrite):
    (tmp_path / "old").write_text("mine")
    with pytest.raises(ConnectionError), Destination(tmp_path).new_file(name, overwrite=overwrite):
        raise ConnectionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "mine"}
