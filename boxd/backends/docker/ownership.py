"""Has the engine give a directory's files to another user, for a daemon that is not root and so cannot."""

import contextlib
import os
import secrets
import shutil
import threading
from pathlib import Path

from boxd.backends.docker import host_tools
from boxd.backends.docker.container import bind
from boxd.backends.docker.engine import Engine
from boxd.backends.docker.one_shot import OneShot
from boxd.backends.local import files
from boxd.errors import SessionFailedError
from boxd.policy import acl
from boxd.policy.plan import User
from boxd.tasks import in_thread

_PROGRAM = "/kit"
_FILES = "/files"


class OwnerChanger:
    """Runs the host's `chown` in a container that has nothing but the directory in question."""

    def __init__(self, engine: Engine, directory: Path, home_id: str) -> None:
        """`directory` is for its copy of `chown`."""
        self._engine = engine
        self._directory = directory
        self._home_id = home_id
        self._lock = threading.Lock()

    async def hand_over(self, directory: Path, user: User) -> None:
        await in_thread(self._copy_chown)
        if directory.stat().st_uid == os.geteuid():
            _keep_readable(directory)
        chown = [f"{_PROGRAM}/loader", "--library-path", _PROGRAM, f"{_PROGRAM}/chown"]
        job = OneShot(
            name=f"boxd-chown-{secrets.token_hex(6)}",
            argv=[*chown, *files.chown_arguments(_FILES, user)],
            capabilities=["CHOWN", "DAC_OVERRIDE"],
            mounts=[bind(self._directory, _PROGRAM, writable=False), bind(directory, _FILES, writable=True)],
        )
        said = await job.run(self._engine, self._home_id)
        if said or directory.stat().st_uid != user.uid:
            raise SessionFailedError(
                f"The engine could not give {directory} to uid {user.uid}.",
                "Put boxd's state on a local file system, on which root can change a file's owner.",
                log=said,
            )

    def _copy_chown(self) -> None:
        with self._lock:
            if not self._directory.exists():
                program = shutil.which("chown", path=os.defpath) or "chown"
                draft = self._directory.with_suffix(".draft")
                draft.mkdir(exist_ok=True)
                host_tools.copy_into(draft, {"chown": program} | host_tools.libraries([program]))
                draft.rename(self._directory)


def _keep_readable(directory: Path) -> None:
    """The daemon's user still needs to see whether the files have changed, and to back them up.

    That opens them to nobody else, since the directory above is closed.
    """
    directory.chmod(0o755)
    with contextlib.suppress(OSError):  # Without ACLs, the daemon takes files that it cannot list to have changed.
        acl.make_new_files_readable(directory)
