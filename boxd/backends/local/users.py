"""Chooses the users that sandboxed processes run as, and writes their accounts.

The ids that boxd makes up lie above the ranges that distributions, systemd and subordinate ids use. So no user of the
host has one of them.
"""

import itertools
import os
import secrets
from collections.abc import Collection
from pathlib import Path

from boxd.policy.plan import SessionPlan, User

_FIRST_ID = 1_900_000_000

# The user of a container's main process, which does nothing but keep the container running.
KEEPER = User(_FIRST_ID, _FIRST_ID)
# The user that `writer` returns when the daemon is root.
_WRITER = User(_FIRST_ID + 1, _FIRST_ID + 1)

# The daemon never uses an id twice, so nothing that one process left behind is open to a later one.
_unused_ids = itertools.count(_FIRST_ID + 2)
# The uids of kept HOMEs outlast the daemon, so they lie far above any id that it counts up to.
_HOME_UIDS = range(2_000_000_000, 2_100_000_000)


def new_user() -> User:
    """Return a user whose uid and gid this daemon has given to no other process."""
    number = next(_unused_ids)
    return User(number, number)


def new_home_uid(taken: Collection[int]) -> int:
    """Return a uid for a new kept HOME.

    It is drawn at random, so that a new HOME does not get the uid of one that was just removed.
    """
    while True:
        uid = secrets.choice(_HOME_UIDS)
        if uid not in taken:
            return uid


def user_for_writable_files() -> User:
    """Return the user for a sandbox that writes files which the daemon must later read and delete.

    Root can do that with anyone's files. Any other daemon can do it only with its own.
    """
    if os.geteuid() == 0:
        return _WRITER
    return User(os.geteuid(), os.getegid())


def new_process_directory() -> str:
    """Return a new path in a sandbox, for the directory that holds one process's TMPDIR and temporary HOME."""
    return f"/tmp/.boxd-{secrets.token_hex(8)}"


def umask(plan: SessionPlan) -> str:
    """Return the umask of a session's processes, in octal.

    A process normally hides its files from the others in its session. A session with mounts has no others, and what is
    written in a mount should be an ordinary file of the host's.
    """
    return "022" if plan.mounts else "077"


class Accounts:
    """The /etc/passwd and /etc/group of a session. Many programs fail if they cannot look up their own user.

    The two files are made in `directory`, for the session to mount. They have an account for root from the start,
    unless the session `runs_as_root`, in which case `log_in` adds it with the right HOME.
    """

    def __init__(self, directory: Path, *, runs_as_root: bool) -> None:
        self.passwd = directory / "passwd"
        self.group = directory / "group"
        self.passwd.touch()
        self.group.touch()
        if not runs_as_root:
            self.add(User(0, 0), "/root")

    def add(self, user: User, home: str) -> str:
        """Add an account and its group, and return the account's name."""
        user_name = _name_for_id(user.uid)
        group_name = _name_for_id(user.gid)
        with self.passwd.open("a") as passwd, self.group.open("a") as group:
            passwd.write(f"{user_name}:x:{user.uid}:{user.gid}::{home}:/bin/sh\n")
            group.write(f"{group_name}:x:{user.gid}:\n")
        return user_name

    def log_in(self, user: User, home: str, process_directory: str) -> dict[str, str]:
        """Add the account of a new process, and return the variables that tell the process about it.

        `process_directory` is the path that `new_process_directory` returned for that process.
        """
        name = self.add(user, home)
        return {"HOME": home, "TMPDIR": f"{process_directory}/tmp", "USER": name, "LOGNAME": name}


def _name_for_id(number: int) -> str:
    """Return the name of a user or a group, such as `box2`."""
    if number == 0:
        return "root"
    return f"box{number % _FIRST_ID}"
