"""Small facts that take a sandbox or the network to find out, kept in the daemon's state so that it is done once."""

import contextlib
import hashlib
import json
from pathlib import Path


class RuntimeNotes:
    """Lines of text under a key. A note that is lost or damaged only has to be found out again."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read(self, *key: object) -> list[str] | None:
        # Reading so small a file takes less time than handing it to a thread.
        try:
            return list(json.loads(self._path(key).read_bytes()))
        except (OSError, ValueError):
            return None

    def write(self, lines: list[str], *key: object) -> None:
        with contextlib.suppress(OSError):
            self._directory.mkdir(exist_ok=True)
            self._path(key).write_text(json.dumps(lines))

    def _path(self, key: object) -> Path:
        return self._directory / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
