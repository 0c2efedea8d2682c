"""Gives a directory's files to another user, for a daemon that is not root.

Only root may change the owner of a file. The engine runs as root, so such a daemon has a container do it.
"""

import contextlib
import os
import secrets
from pathlib import Path

from boxd.backends.docker import host_programs
from boxd.backends.docker.container_config import bind_mount
from boxd.backends.docker.one_shot import OneShot, OneShotRunner
from boxd.backends.local import files
from boxd.errors import SessionFailedError
from boxd.policy import acl
from boxd.policy.plan import User

# These are paths in the container that runs `chown`.
_CHOWN_DIRECTORY = "/kit"
_FILES_DIRECTORY = "/files"


class OwnerChanger:
    """Runs the host's `chown` in a container that holds nothing else but the directory to be changed.

    It keeps its copy of that program in `chown_directory`.
    """

    def __init__(self, runner: OneShotRunner, chown_directory: Path) -> None:
        self._runner = runner
        self._chown = host_programs.LazyCopy(chown_directory, _copy_chown)

    async def hand_over(self, directory: Path, user: User) -> None:
        """Make `user` the owner of a directory and of all that is in it, or raise SessionFailedError."""
        chown_copy = await self._chown.ensure()
        # The daemon can change the directory's permissions only while it is still the owner.
        if directory.stat().st_uid == os.geteuid():
            _keep_readable(directory)

        output = await self._runner.run(_chown_job(chown_copy, directory, user))

        # `chown` prints nothing when it succeeds.
        if output or directory.stat().st_uid != user.uid:
            raise SessionFailedError(
                f"The engine could not give {directory} to uid {user.uid}.",
                "Put boxd's state on a local file system, on which root can change a file's owner.",
                log=output,
            )


def _chown_job(chown_copy: Path, directory: Path, user: User) -> OneShot:
    """Describe the container that gives `directory` to `user`."""
    loader = host_programs.loader_argv(_CHOWN_DIRECTORY)
    return OneShot(
        name=f"boxd-chown-{secrets.token_hex(6)}",
        argv=[*loader, f"{_CHOWN_DIRECTORY}/chown", *files.chown_arguments(_FILES_DIRECTORY, user)],
        # DAC_OVERRIDE lets it enter the directories that their present owner has closed to others.
        capabilities=["CHOWN", "DAC_OVERRIDE"],
        mounts=[
            bind_mount(chown_copy, _CHOWN_DIRECTORY, writable=False),
            bind_mount(directory, _FILES_DIRECTORY, writable=True),
        ],
    )


def _copy_chown(directory: Path) -> None:
    """Copy the host's `chown` and its libraries into a new directory. This blocks."""
    directory.mkdir()
    host_programs.copy_into(directory, host_programs.find_with_libraries(["chown"]))


def _keep_readable(directory: Path) -> None:
    """Let the daemon's user read a directory after it has been given away.

    That user still needs to see whether the files have changed, and to back them up. This opens them to nobody else,
    because the directory above is closed.
    """
    directory.chmod(0o755)
    # A file system may have no ACLs. The daemon then assumes that the files which it cannot list have changed.
    with contextlib.suppress(OSError):
        acl.make_new_files_readable(directory)
