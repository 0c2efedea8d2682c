"""Volumes as directories in the daemon's state, each of which belongs to the user that its server runs as."""

import asyncio
import contextlib
import itertools
import os
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from boxd.backends import Volume, VolumeEntry, VolumeId, VolumeLoan
from boxd.backends.local import files, volume_files, volume_reading
from boxd.errors import ConflictError, SessionFailedError, is_disk_full
from boxd.files import CACHES, UnknownFingerprintError, fingerprint_directory, give_up_spare_room
from boxd.policy.plan import SessionPlan, User
from boxd.tasks import in_thread, run_uncancelled

# A function that gives a directory, and all that sandboxes have written in it, to a user.
HandOver = Callable[[Path, User], Awaitable[None]]

# This is long enough for the processes that an edit has stopped to end.
_OTHER_USER_WAIT_SEC = 15
_ENTRIES_AT_ONCE = 200

Item = TypeVar("Item")


@dataclass
class _Borrowers:
    """The processes that have one volume now. They all run as the user who owns its files."""

    user: User
    # The uid in the volume's record.
    own_uid: int
    count: int = 0
    handing_over: asyncio.Lock = field(default_factory=asyncio.Lock)
    all_gone: asyncio.Event = field(default_factory=asyncio.Event)


class LocalVolumes:
    """The `Volumes` of a backend on the daemon's machine. The methods from `files_of` on are for that backend.

    `any_user` says whether the backend can run a process as a user other than the daemon's.
    """

    def __init__(self, directory: Path, hand_over: HandOver, *, any_user: bool) -> None:
        self._directory = directory
        self._hand_over = hand_over
        self._any_user = any_user
        self._borrowers: dict[VolumeId, _Borrowers] = {}
        # How many sessions have mounted the folder of each group.
        self._mount_counts = Counter[str]()
        # This is held while a volume is made, so that its uid is its own and its group's folder stays.
        self._making = asyncio.Lock()
        directory.mkdir(exist_ok=True)
        volume_files.migrate(directory)

    async def ids(self) -> list[VolumeId]:
        return await in_thread(_list_ids, self._directory)

    async def describe(self, volume: VolumeId) -> Volume | None:
        return await in_thread(volume_files.describe, self._directory_of(volume))

    async def ensure(self, volume: VolumeId, labels: Mapping[str, str | None]) -> None:
        async with self._making:
            borrowers = self._borrowers.get(volume)
            await in_thread(_ensure, self._directory_of(volume), labels, borrowers.own_uid if borrowers else None)

    @contextlib.asynccontextmanager
    async def lend(self, volume: VolumeId, plan: SessionPlan) -> AsyncIterator[VolumeLoan]:
        directory = self._directory_of(volume)
        record = volume_files.read_record(directory)
        if record is None:
            raise SessionFailedError("Its kept HOME was set aside while it started.", "Connect again.")
        if not record.fits_a_shared_session:
            plan = replace(plan, private=True, max_processes=1)
        own_user = User(record.uid, record.uid) if self._any_user else _daemons_user()
        user = plan.user or own_user

        async with self._borrowing(volume, user, record.uid) as borrowers:
            async with borrowers.handing_over:
                await run_uncancelled(self._hand_over(self.files_of(volume), user))
            if plan.private:
                plan = replace(plan, user=user)
            else:
                files.admit_only(directory, uids=[record.uid])
            yield VolumeLoan(volume, record.path, plan)

    async def fingerprint(self, volume: VolumeId) -> int | None:
        return await in_thread(_fingerprint, self.files_of(volume))

    def walk(self, volume: VolumeId, path: str) -> AsyncGenerator[VolumeEntry]:
        return _from_a_thread(volume_reading.walk(self.files_of(volume), path), at_once=_ENTRIES_AT_ONCE)

    def read_file(self, volume: VolumeId, path: str) -> AsyncGenerator[bytes]:
        return _from_a_thread(volume_reading.read(self.files_of(volume), path), at_once=1)

    async def set_aside(self, volume: VolumeId) -> None:
        with contextlib.suppress(FileNotFoundError):
            try:
                volume_files.set_aside(self._directory_of(volume), self._directory)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                give_up_spare_room(self._directory.parent)
                volume_files.set_aside(self._directory_of(volume), self._directory)

    async def delete_set_aside(self) -> list[Volume]:
        deleted = []
        for directory in volume_files.set_aside_directories(self._directory):
            # A daemon that is not root can neither list nor delete the files of another user.
            if os.geteuid() != 0 and volume_files.files_of(directory).exists():
                give_up_spare_room(self._directory.parent)
                await self._hand_over(volume_files.files_of(directory), _daemons_user())
            volume = volume_files.describe(directory)
            await in_thread(files.remove, directory)
            if volume:
                deleted.append(volume)
        return deleted

    def files_of(self, volume: VolumeId) -> Path:
        """Return the directory that a private session mounts to get a volume."""
        return volume_files.files_of(self._directory_of(volume))

    def owner_of(self, volume: VolumeId) -> int:
        """Return the uid that the processes which have borrowed a volume must run as."""
        return self._borrowers[volume].user.uid

    @contextlib.contextmanager
    def group_folder(self, group: str) -> Iterator[Path]:
        """Give the directory that a shared session mounts to get a group's volumes. It stays while the block runs."""
        folder = self._directory / group
        volume_files.make_group_folder(folder)
        self._mount_counts[group] += 1
        try:
            yield folder
        finally:
            self._mount_counts -= Counter([group])

    async def remove_empty_group_folders(self) -> None:
        """Remove the folders that have no volume, unless a session has mounted them."""
        async with self._making:
            for folder in volume_files.group_folders(self._directory):
                if folder.name not in self._mount_counts:
                    with contextlib.suppress(OSError):
                        folder.rmdir()

    def _directory_of(self, volume: VolumeId) -> Path:
        return self._directory / volume.group / volume.name

    @contextlib.asynccontextmanager
    async def _borrowing(self, volume: VolumeId, user: User, own_uid: int) -> AsyncIterator[_Borrowers]:
        """Count a process among a volume's borrowers, once none of them runs as another user.

        Giving the files to another user would take them from under the processes that run.
        """
        borrowers = self._borrowers.setdefault(volume, _Borrowers(user, own_uid))
        while borrowers.user.uid != user.uid:
            await _wait_until_gone(borrowers)
            borrowers = self._borrowers.setdefault(volume, _Borrowers(user, own_uid))

        borrowers.count += 1
        try:
            yield borrowers
        finally:
            volume_files.note_use(self._directory_of(volume))
            borrowers.count -= 1
            if borrowers.count == 0:
                del self._borrowers[volume]
                borrowers.all_gone.set()


async def _from_a_thread(items: Generator[Item], *, at_once: int) -> AsyncGenerator[Item]:
    """Yield the items of a generator that blocks. A thread is taken only while the next few are fetched."""
    with contextlib.closing(items):
        while batch := await in_thread(lambda: list(itertools.islice(items, at_once))):
            for item in batch:
                yield item


async def _wait_until_gone(borrowers: _Borrowers) -> None:
    try:
        await asyncio.wait_for(borrowers.all_gone.wait(), _OTHER_USER_WAIT_SEC)
    except TimeoutError:
        raise ConflictError(
            f"Its kept HOME is in use by a process that runs as another user (uid {borrowers.user.uid}), "
            "since the two have different mounts.",
            "Close that process's client, or give this server a --name of its own, or --no-persist.",
            phase="session",
        ) from None


def _list_ids(homes: Path) -> list[VolumeId]:
    found = []
    for folder in volume_files.group_folders(homes):
        # An empty folder may be removed meanwhile.
        with contextlib.suppress(FileNotFoundError):
            found += [VolumeId(folder.name, name) for name in os.listdir(folder)]
    return found


def _daemons_user() -> User:
    return User(os.geteuid(), os.getegid())


def _ensure(directory: Path, labels: Mapping[str, str | None], uid_in_use: int | None) -> None:
    stored = volume_files.read_record(directory)
    record = replace(stored or volume_files.new_record(directory), labels=dict(labels))
    if stored is None and uid_in_use is not None:
        # It was deleted from under its processes. With another uid, a new process would have to wait for their end.
        record = replace(record, uid=uid_in_use)
    if record != stored:
        volume_files.write_record(directory, record)
    volume_files.files_of(directory).mkdir(mode=0o700, exist_ok=True)
    volume_files.note_use(directory)


def _fingerprint(directory: Path) -> int | None:
    if not directory.exists():
        return 0
    try:
        with contextlib.ExitStack() as opened:
            descriptor = os.open(directory, os.O_PATH)
            opened.callback(os.close, descriptor)
            return fingerprint_directory(descriptor, CACHES)
    except (OSError, UnknownFingerprintError):
        return None
