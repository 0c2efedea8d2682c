"""Holds each server to its `disk_mb`, by stopping its processes. No file of a HOME or a workspace is deleted for it."""

import contextlib
import math
import signal
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from functools import partial

from boxd.backends import MeasuredSize, Storage, VolumeId, VolumeLoan
from boxd.diagnostics import BoxKey, Notice, NoticeCode, RaiseLimit
from boxd.errors import BoxdError, DiskFullError, DiskLimitError
from boxd.model.config import MEGABYTE, Config
from boxd.policy.paths import HostPath
from boxd.policy.plan import Mount, Plan
from boxd.provision.disk_watch import Area, Bound, Breach, DiskWatch, slack_above
from boxd.provision.homes import KeptHomes
from boxd.registry.references import Server
from boxd.supervisor.preparer import Prepared
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.request import Purpose, StartRequest
from boxd.supervisor.sessions import Sessions
from boxd.tasks import is_done_within
from boxd.telemetry.progress import ProgressReporter

# A start waits no longer than this for the size of a HOME that was within its bound when it was last measured.
_MEASURING_WAIT_SEC = 0.05
# A HOME that was above its bound before it had one may grow by this part of the bound, so that its server still works.
_GROWTH_OF_AN_OLDER_HOME = 1 / 8
# Agents come and go, and so do their HOMEs. Beyond this many, the sizes of those that are not in use are forgotten.
_MOST_AREAS = 10_000


@dataclass(frozen=True)
class _Start:
    """One process that is about to start."""

    request: StartRequest
    plan: Plan
    prepared: Prepared
    progress: ProgressReporter

    @property
    def limit_bytes(self) -> int:
        return self.plan.disk_mb * MEGABYTE

    @property
    def raise_limit(self) -> RaiseLimit:
        return RaiseLimit(BoxKey.DISK_MB, self.plan.disk_mb, purpose="If it needs more room")


class DiskBounds:
    """Bounds a process's kept HOME, its writable root and its LangBot workspace, each by itself."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        storage: Storage,
        watch: DiskWatch,
        homes: KeptHomes,
        processes: ProcessTable,
        sessions: Sessions,
    ) -> None:
        self._config = config
        self._storage = storage
        self._watch = watch
        self._homes = homes
        self._processes = processes
        self._sessions = sessions
        # These outlast their processes, so that most starts need no measurement.
        self._areas: dict[VolumeId | HostPath, Area] = {}
        # The bounds of each shell's session, by its id. What a command leaves running can write until that is closed.
        self._lasting: dict[str, contextlib.ExitStack] = {}
        # Who was stopped for writing into the reserve. Each new start would take some more of it.
        self._barred: set[Hashable] = set()

    @contextlib.asynccontextmanager
    async def enforced(
        self, request: StartRequest, plan: Plan, prepared: Prepared, progress: ProgressReporter
    ) -> AsyncIterator[None]:
        """Bound the process that `prepared` is for while the block runs, or raise if it has no room to start."""
        start = _Start(request, plan, prepared, progress)
        self._forget_closed_shells()
        with contextlib.ExitStack() as bounds:
            home = prepared.provisioned.launch.volume
            if home:
                await self._bound_home(start, home, bounds)

            if not plan.session.kept_for:
                await self._bound_session(start, bounds)
            elif prepared.session_id not in self._lasting:
                with contextlib.ExitStack() as lasting:
                    await self._bound_session(start, lasting)
                    # Another command of the shell may have come first meanwhile.
                    if prepared.session_id not in self._lasting:
                        self._lasting[prepared.session_id] = lasting.pop_all()
            yield

    async def _bound_home(self, start: _Start, home: VolumeLoan, bounds: contextlib.ExitStack) -> None:
        area = self._area(home.id, home.path)
        limit_bytes = await self._limit_of_home(start, home.id, area)
        way_out = _way_out_of_a_full_home(start.request.server)
        # A lone user's other servers need not wait because one of them has filled the disk.
        culprit = home.id if start.request.tenant.kind == "user" else start.request.tenant

        if start.request.purpose is Purpose.COMMAND:
            limit_bytes = await self._limit_for_tidying_up(area, limit_bytes)
        else:
            self._refuse_if_barred(culprit, way_out)
            if await self._is_over(area, limit_bytes):
                raise self._error(start, "kept HOME", Breach.OVER_ITS_LIMIT, way_out)

        async def stop(breach: Breach) -> None:
            if breach is Breach.INTO_THE_RESERVE:
                self._barred.add(culprit)
            for process in list(self._processes):
                if process.prepared is start.prepared:
                    await _stop_at_once(process, self._error(start, "kept HOME", breach, way_out))

        bounds.enter_context(self._watch.bounding(area, Bound(limit_bytes, stop)))

    async def _bound_session(self, start: _Start, bounds: contextlib.ExitStack) -> None:
        if not start.plan.session.read_only_root:
            area = Area(partial(self._measure_root, start), may_be_elsewhere=True)
            stop = partial(self._stop_session, start, "writable root", "What it wrote there goes with its sandbox.")
            bounds.enter_context(self._watch.bounding(area, Bound(start.limit_bytes, stop)))

        for mount in self._workspaces(start):
            self._refuse_if_barred(mount.source, "Remove some files from its workspace on the host.")
            area = self._area(mount.source, mount.target)
            limit_bytes = await self._limit_for_tidying_up(area, start.limit_bytes)
            stop = partial(self._stop_writers_of_a_workspace, start, mount.source)
            bounds.enter_context(self._watch.bounding(area, Bound(limit_bytes, stop)))

    def _workspaces(self, start: _Start) -> list[Mount]:
        """Return the mounts that LangBot's users can write. Other mounts are the operator's own, and have no bound."""
        langbot = self._config().langbot
        if not langbot.enabled or start.request.server.spec.box.profile != langbot.profile:
            return []
        return [mount for mount in start.plan.session.mounts if mount.writable and mount.source.is_directory]

    def _area(self, content: VolumeId | HostPath, target: str) -> Area:
        measure = partial(self._storage.measure, {target: content})
        if len(self._areas) >= _MOST_AREAS and content not in self._areas:
            self._areas = {known: area for known, area in self._areas.items() if area.bounds}
        area = self._areas.setdefault(content, Area(measure, may_be_elsewhere=isinstance(content, HostPath)))
        area.measure = measure
        return area

    async def _limit_of_home(self, start: _Start, home: VolumeId, area: Area) -> int:
        """Return `disk_mb`, or more for a HOME that an earlier release has let grow beyond it."""
        older_bytes = self._homes.size_before_its_bound(home)
        if older_bytes == 0:
            return start.limit_bytes

        if older_bytes is None or self._watch.may_be_over(area, start.limit_bytes):
            await self._watch.measure(area, math.inf, thorough=True)
        if area.size_bytes is None or not area.was_seen_whole:
            return start.limit_bytes
        if area.size_bytes <= start.limit_bytes:
            await self._homes.note_size_before_its_bound(home, 0)
            return start.limit_bytes
        if older_bytes is None:
            older_bytes = area.size_bytes
            await self._homes.note_size_before_its_bound(home, older_bytes)

        limit_bytes = older_bytes + max(int(start.limit_bytes * _GROWTH_OF_AN_OLDER_HOME), MEGABYTE)
        message = (
            f"Its kept HOME is above disk_mb ({start.plan.disk_mb} MB), as it was before it had a bound. "
            f"The server is stopped if that grows beyond {limit_bytes // MEGABYTE} MB."
        )
        start.progress.warn(Notice(NoticeCode.LIMIT_REACHED, message, (start.raise_limit,)))
        return limit_bytes

    async def _limit_for_tidying_up(self, area: Area, limit_bytes: int) -> int:
        """Return a limit under which a command can run and remove files, however many there are."""
        if self._watch.may_be_over(area, limit_bytes):
            await self._watch.measure(area, math.inf, thorough=True)
        return max(limit_bytes, (area.size_bytes or 0) + slack_above(limit_bytes))

    async def _is_over(self, area: Area, limit_bytes: int) -> bool:
        if not self._watch.may_be_over(area, limit_bytes):
            return False
        was_over = (area.size_bytes or 0) > limit_bytes
        measuring = self._watch.measure(area, limit_bytes, thorough=area.size_bytes is not None)
        await is_done_within(None if was_over else _MEASURING_WAIT_SEC, measuring)
        return (area.size_bytes or 0) > limit_bytes

    def _refuse_if_barred(self, culprit: Hashable, advice: str) -> None:
        if self._barred and not self._watch.is_down_to_the_reserve():
            self._barred.clear()
        if culprit in self._barred:
            raise self._reserve_error(advice)

    async def _measure_root(self, start: _Start, stop_at: float, *, thorough: bool) -> MeasuredSize | None:
        size_bytes = await start.prepared.session.root_size()
        if size_bytes is None:
            self._forget_closed_shells()
            return None
        return MeasuredSize(size_bytes)

    async def _stop_writers_of_a_workspace(self, start: _Start, workspace: HostPath, breach: Breach) -> None:
        # The next command may run so that it can tidy up. It may write instead, and so can each one after it.
        if self._watch.is_down_to_the_reserve():
            self._barred.add(workspace)
        await self._stop_session(start, "workspace", "Nothing in it was deleted. Remove some files.", breach)

    async def _stop_session(self, start: _Start, what: str, advice: str, breach: Breach) -> None:
        session_id = start.prepared.session_id
        for process in list(self._processes):
            if process.prepared and process.prepared.session_id == session_id:
                await _stop_at_once(process, self._error(start, what, breach, advice))
        self._sessions.expire(lambda slot: slot.id == session_id)
        self._forget_closed_shells()

    def _forget_closed_shells(self) -> None:
        if self._lasting:
            for session_id in self._lasting.keys() - {slot.id for slot in self._sessions.slots}:
                self._lasting.pop(session_id).close()

    def _error(self, start: _Start, what: str, breach: Breach, advice: str) -> BoxdError:
        if breach is Breach.INTO_THE_RESERVE:
            return self._reserve_error(advice)
        message = f"Its {what} holds more than disk_mb ({start.plan.disk_mb} MB)."
        return DiskLimitError(message, advice, fixes=[start.raise_limit], phase=start.progress.phase)

    def _reserve_error(self, advice: str) -> DiskFullError:
        reserve_mb = self._watch.reserve_bytes // MEGABYTE
        return DiskFullError.worded(
            f"It has written into the disk's last {reserve_mb} MB, which must stay free for the daemon and others.",
            f"{advice} `boxd gc` may free some space too. The reserve is limits.min_free_mb in boxd.toml.",
            phase="run",
        )


async def _stop_at_once(process: ServerProcess, reason: BoxdError) -> None:
    """Stop a process. If it is being stopped for another reason, it loses the seconds that it has left to exit."""
    if process.state != "stopping":
        process.stop(reason, at_once=True)
    elif process.handle and not isinstance(process.stop_reason, DiskLimitError | DiskFullError):
        with contextlib.suppress(BoxdError):
            await process.handle.signal(signal.SIGKILL)


def _way_out_of_a_full_home(server: Server) -> str:
    # A name has no character that a shell would read.
    which = f"{server.label} --agent {server.agent}" if server.agent else server.label
    copying = f"`boxd files {which}` copies its files out"
    return f"Nothing was deleted. {copying}, and `boxd shell {which}` lets you remove some."
