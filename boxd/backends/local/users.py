"""The users that processes run as."""

import itertools
import os
import secrets
from collections.abc import Collection
from pathlib import Path

from boxd.policy.plan import SessionPlan, User

# Above the ranges that distributions, systemd and subordinate ids use, so that no host user has one of these.
_FIRST_ID = 1_900_000_000

KEEPER = User(_FIRST_ID, _FIRST_ID)
_WRITER = User(_FIRST_ID + 1, _FIRST_ID + 1)

# An id is never used twice, so nothing that one process left behind is open to a later one.
_ids = itertools.count(_FIRST_ID + 2)
# The uids of kept HOMEs outlast the daemon, so they lie far above any that it counts up to.
_HOME_UIDS = range(2_000_000_000, 2_100_000_000)


def new_user() -> User:
    number = next(_ids)
    return User(number, number)


def new_home_uid(taken: Collection[int]) -> int:
    """Drawn at random, so that a new HOME does not get the uid of one that was just removed."""
    while True:
        uid = secrets.choice(_HOME_UIDS)
        if uid not in taken:
            return uid


def writer() -> User:
    """The user of a sandbox that writes files which the daemon must later read and delete."""
    return User(os.geteuid(), os.getegid()) if os.geteuid() else _WRITER


def own_directory() -> str:
    """Where a new process has its HOME and TMPDIR."""
    return f"/tmp/.boxd-{secrets.token_hex(8)}"


def umask(plan: SessionPlan) -> str:
    # Files made in a live mount are the owner's ordinary files, and there is no neighbour to hide them from.
    return "022" if plan.mounts else "077"


class Accounts:
    """A session's /etc/passwd and /etc/group. Programs fail when they cannot look up their own user."""

    def __init__(self, directory: Path, *, runs_as_root: bool) -> None:
        self.passwd = directory / "passwd"
        self.group = directory / "group"
        self.passwd.touch()
        self.group.touch()
        if not runs_as_root:
            self.add(User(0, 0), "/root")

    def add(self, user: User, home: str) -> str:
        name = _name_of(user.uid)
        with self.passwd.open("a") as passwd, self.group.open("a") as group:
            passwd.write(f"{name}:x:{user.uid}:{user.gid}::{home}:/bin/sh\n")
            group.write(f"{_name_of(user.gid)}:x:{user.gid}:\n")
        return name

    def log_in(self, user: User, home: str, own: str) -> dict[str, str]:
        """Add the account of a process whose `own_directory` is `own`, and give its variables."""
        name = self.add(user, home)
        return {"HOME": home, "TMPDIR": f"{own}/tmp", "USER": name, "LOGNAME": name}


def _name_of(number: int) -> str:
    return f"box{number % _FIRST_ID}" if number else "root"
