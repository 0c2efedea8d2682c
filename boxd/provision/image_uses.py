"""Remembers which images unsaved servers have used, since nothing else tells `boxd gc` that they are still wanted."""

import contextlib
import time
from pathlib import Path


class ImageUses:
    """An empty file in `directory` for each such image, whose time of change is that of the last use."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def note(self, image_id: str) -> None:
        """Record a use. On a full disk it is lost, which is no reason to stop a server."""
        with contextlib.suppress(OSError):
            self._directory.mkdir(exist_ok=True)
            (self._directory / image_id).touch()

    def keep_recent(self, seconds: float) -> set[str]:
        """Forget the images that have not been used for that long, and return the ids of the others. This blocks."""
        recent = set()
        for file in self._directory.glob("*"):
            if time.time() - file.stat().st_mtime < seconds:
                recent.add(file.name)
            else:
                file.unlink()
        return recent
