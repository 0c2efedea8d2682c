"""Writes files that a server has made into a directory of the user's."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from boxd.errors import InvalidRequestError

# What a server keeps may hold its logins, so the files are for their user alone. None of them is executable.
_FILE_MODE = 0o600


class Destination:
    """A directory outside which nothing is written, whatever the paths are and whichever links it has.

    Making one makes the directory. Its methods raise OSError.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequestError(f"Cannot make {directory}: {error.strerror}.", "Name a directory.") from None
        if not os.access(directory, os.W_OK | os.X_OK):
            raise InvalidRequestError(f"You may not write in {directory}.", "Name another directory.")

    def make_directory(self, path: str) -> None:
        """Make a directory and those above it, unless they are there."""
        with self._entered(_names_in(path)):
            pass

    @contextlib.contextmanager
    def new_file(self, path: str, *, overwrite: bool = False) -> Iterator[BinaryIO]:
        """Give the block a file to write. If the block fails, no part of it is left, and an older file is as it was.

        Without `overwrite`, this raises FileExistsError if the path is taken.
        """
        *parents, name = _names_in(path)
        draft = f".boxd-{secrets.token_hex(8)}" if overwrite else name
        with self._entered(parents) as parent:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _FILE_MODE, dir_fd=parent)
            try:
                with open(descriptor, "wb") as file:
                    yield file
                if overwrite:
                    os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                os.unlink(draft, dir_fd=parent)
                raise

    @contextlib.contextmanager
    def _entered(self, names: list[str]) -> Iterator[int]:
        """Give a descriptor of the directory that these names lead to, through no link."""
        with contextlib.ExitStack() as opened:
            descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
            opened.callback(os.close, descriptor)
            for name in names:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
                descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            yield descriptor


def _names_in(path: str) -> list[str]:
    names = path.split("/")
    if {"", ".", ".."} & set(names) or "\0" in path:
        raise OSError(0, "This is no path inside the directory")
    return names
