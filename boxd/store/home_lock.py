"""The lock with which one process has a home's state to itself."""

import contextlib
import fcntl
import os
from typing import Self, TextIO

from boxd.errors import ConflictError, InvalidConfigError
from boxd.model.home import Home


class HomeLock:
    """Makes this process the only daemon of a home while the block runs, and removes the home's socket afterwards."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = home.state / "lock"
        self._file: TextIO | None = None

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._file
        # If the lock's file was deleted, another daemon may have the home by now, and then the socket is its own.
        if self._is_held() or not self._path.exists():
            self._home.socket.unlink(missing_ok=True)
        self._file.close()

    def take(self) -> None:
        """Take the lock, or take it again if its file was deleted. Raises ConflictError if another process has it."""
        if self._is_held():
            return
        file = self._open()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ConflictError(
                f"A daemon is already running at {self._home.socket}.", "Use that one, or stop it with `boxd shutdown`."
            ) from None

        if self._file:
            self._file.close()
        self._file = file

    def _is_held(self) -> bool:
        with contextlib.suppress(OSError):
            return self._file is not None and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def _open(self) -> TextIO:
        """Make the state directory, private to the daemon's user, and open the lock's file in it."""
        state = self._home.state
        try:
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
            state.chmod(0o700)
            return self._path.open("w")
        except OSError as error:
            raise InvalidConfigError(
                f"Cannot keep state in {state}: {error.strerror}.", "Set BOXD_HOME to a directory that you own."
            ) from None
