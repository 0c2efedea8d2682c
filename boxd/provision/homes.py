"""The HOMEs that servers keep: which volume is whose, lending one to a process, and clearing those no longer wanted."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass

from boxd.backends import Volume, VolumeId, VolumeLoan, Volumes, volume_group
from boxd.errors import DiskFullError, is_disk_full
from boxd.policy.plan import SessionPlan
from boxd.provision import home_names
from boxd.provision.home_names import HomeName
from boxd.tasks import Tasks

_DAY_SEC = 86400
# This label has the bytes that a HOME held when it first got a bound, if that was too many, and otherwise 0. A HOME
# of an earlier release lacks it until it has been measured.
_OLDER_SIZE = "bytes_before_its_bound"
_UNKNOWN_SERVER = "a server of an earlier release"


@dataclass(frozen=True)
class CollectedHomes:
    """What `boxd gc` did with the kept HOMEs."""

    # Whose each of the deleted ones was.
    owners: list[str]
    # How many it left because it cannot tell whether they are still wanted.
    unsaved_kept: int


class KeptHomes:
    """All of a daemon's kept HOMEs. Each is a volume, labelled with its `server`, its `agent` and its `claim`."""

    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._borrower_counts = Counter[VolumeId]()
        # This is held to find or make a HOME, and to choose those that are set aside.
        self._choosing = asyncio.Lock()
        self._tasks = Tasks()
        self._setting_aside: set[asyncio.Task[None]] = set()
        # The labels of the HOMEs that are lent.
        self._labels: dict[VolumeId, dict[str, str | None]] = {}

    @contextlib.asynccontextmanager
    async def lend(self, name: HomeName, session: SessionPlan) -> AsyncIterator[VolumeLoan]:
        """Get a server's HOME ready for one process, and make it if it is new. Keep it until the block ends."""
        await self.wait_until_set_aside()
        async with self._choosing:
            volume = await self._find_or_make(name, session.agent)
            self._borrower_counts[volume] += 1
        try:
            async with self._volumes.lend(volume, session) as loan:
                yield loan
        finally:
            self._borrower_counts -= Counter([volume])
            if volume not in self._borrower_counts:
                self._labels.pop(volume, None)

    def size_before_its_bound(self, volume: VolumeId) -> int | None:
        """Return what was noted for a HOME that is lent. None means that it is older than bounds, and not measured."""
        noted = str(self._labels[volume].get(_OLDER_SIZE))
        return int(noted) if noted.isdecimal() else None

    async def note_size_before_its_bound(self, volume: VolumeId, size_bytes: int) -> None:
        """Store how large a lent HOME had grown without a bound, or 0 if it is within its bound."""
        async with self._choosing:
            self._labels[volume][_OLDER_SIZE] = str(size_bytes)
            # It may have been set aside. On a full disk the note is lost, and the next start measures again.
            with contextlib.suppress(OSError):
                if await self._volumes.describe(volume):
                    await self._volumes.ensure(volume, self._labels[volume])

    async def fingerprint_of_saved(self, server: str) -> int | None:
        """Return a number that changes with the HOME that a saved server has when no agent uses it, or else None."""
        return await self._volumes.fingerprint(VolumeId(volume_group(None), home_names.for_saved(server).id))

    def set_aside_for_server(self, server: str, *, saved: bool) -> asyncio.Task[None]:
        """Begin to set a removed server's HOMEs aside, and return the task that does so.

        From this call on, no later server of the same name can inherit the data. Only `collect` deletes it.
        """
        # A saved server's HOME is still there if its removal was cut short, so removing it again finishes that.
        prefixes = [home_names.for_saved(server).id]
        if not saved:
            prefixes.append(home_names.label_id(server))
        return self._begin_to_set_aside(lambda volume: volume.name.startswith(tuple(prefixes)))

    def set_aside_for_agent(self, agent: str) -> asyncio.Task[None]:
        """Begin to set all of an agent's HOMEs aside, and return the task that does so."""
        return self._begin_to_set_aside(lambda volume: volume.group == volume_group(agent))

    def set_aside_for_all(self, servers: Collection[str], agents: Collection[str]) -> asyncio.Task[None]:
        """Do the same for many saved servers and agents at once, in one pass over the HOMEs."""
        names = {home_names.for_saved(server).id for server in servers}
        groups = {volume_group(agent) for agent in agents}
        return self._begin_to_set_aside(lambda volume: volume.name in names or volume.group in groups)

    async def wait_until_set_aside(self) -> None:
        """Wait until every task that sets HOMEs aside has ended."""
        while self._setting_aside:
            await asyncio.wait(self._setting_aside)

    async def collect(self, unsaved_days: int | None) -> CollectedHomes:
        """Delete the HOMEs that were set aside.

        A server that is not saved may still be in an editor's file, so its HOME goes only if it is empty, or has not
        been used for `unsaved_days`.
        """
        await self.wait_until_set_aside()
        unsaved_kept = 0
        async with self._choosing:
            for volume in filter(_is_of_an_unsaved_server, await self._volumes.ids()):
                if await self._is_unwanted(volume, unsaved_days):
                    await self._volumes.set_aside(volume)
                else:
                    unsaved_kept += 1

        deleted = await self._volumes.delete_set_aside()
        return CollectedHomes([_describe_owner(volume) for volume in deleted], unsaved_kept)

    async def _find_or_make(self, name: HomeName, agent: str | None) -> VolumeId:
        volume = VolumeId(volume_group(agent), name.id)
        described = await self._volumes.describe(volume)
        claim = described.labels.get("claim") if described else None
        if name.claim is not None:
            own_volume = VolumeId(volume.group, f"{name.id}-{name.claim}")
            is_anothers = claim not in (None, name.claim) and not name.overrides_claims
            own_described = await self._volumes.describe(own_volume)
            if is_anothers or own_described:
                volume = own_volume
                described = own_described
                claim = name.claim

        labels = {"server": name.server, "agent": agent, "claim": claim or name.claim}
        older_size = described.labels.get(_OLDER_SIZE) if described else "0"
        if older_size is not None:
            labels[_OLDER_SIZE] = older_size
        await self._volumes.ensure(volume, labels)
        self._labels[volume] = labels
        return volume

    async def _is_unwanted(self, volume: VolumeId, unsaved_days: int | None) -> bool:
        # This is asked first, or a process that ends meanwhile would be judged by what its HOME was before.
        if volume in self._borrower_counts:
            return False
        described = await self._volumes.describe(volume)
        if described is None:
            return False
        is_old = unsaved_days is not None and described.unused_for_sec >= unsaved_days * _DAY_SEC
        return is_old or described.is_empty

    def _begin_to_set_aside(self, is_chosen: Callable[[VolumeId], bool]) -> asyncio.Task[None]:
        task = self._tasks.spawn_cleanup(self._set_aside(is_chosen))
        self._setting_aside.add(task)
        task.add_done_callback(self._setting_aside.discard)
        return task

    async def _set_aside(self, is_chosen: Callable[[VolumeId], bool]) -> None:
        try:
            async with self._choosing:
                for volume in filter(is_chosen, await self._volumes.ids()):
                    await self._volumes.set_aside(volume)
                    # There may be thousands, and a backend need not wait for anything to set one aside.
                    await asyncio.sleep(0)
        except OSError as error:
            if is_disk_full(error):
                raise DiskFullError() from None
            raise


def _is_of_an_unsaved_server(volume: VolumeId) -> bool:
    return volume.group == volume_group(None) and home_names.is_of_an_unsaved_server(volume.name)


def _describe_owner(volume: Volume) -> str:
    owner = volume.labels.get("server") or _UNKNOWN_SERVER
    if volume.labels.get("agent"):
        owner += f", for the agent {volume.labels['agent']}"
    if volume.is_empty:
        owner += ", which was empty"
    return owner
