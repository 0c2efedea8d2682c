"""What the API asks of a daemon: to keep servers, to prepare them, and to start and stop their processes."""

import asyncio
import contextlib
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

from boxd.errors import BoxdError, CapacityError, DisabledError, ShuttingDownError, StoppedError
from boxd.policy.plan import Plan
from boxd.runtime.journal import Journal, Listener
from boxd.runtime.logs import Logs
from boxd.runtime.preparer import Prepared, Preparer
from boxd.runtime.process import Process
from boxd.runtime.servers import Servers
from boxd.sandbox.choice import Choice
from boxd.spec.config import Config
from boxd.spec.raw import unescape
from boxd.spec.server import ServerSpec
from boxd.store import Store
from boxd.tasks import Tasks

# How long an unsaved server waits for its first client.
UNSAVED_WAIT_SEC = 300


class Runtime:
    def __init__(self, state: Path, store: Store, choice: Choice, config: Callable[[], Config]) -> None:
        self.config = config
        self.backend = choice.backend
        self.passed_over = choice.passed_over
        self.servers = Servers(store, config, choice)
        self.logs = Logs(state / "logs")
        self.preparer = Preparer(state, store, self.backend, config)
        self.processes: list[Process] = []
        self._tasks = Tasks()
        self._users: Counter[str] = Counter()
        self._closing = False

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut something short, such as an install whose client may come back."""
        return bool(self.processes or self.servers.any_unsaved or self.preparer.busy)

    async def save(self, name: str, data: object, *, patch: bool = False, only_new: bool = False) -> tuple[bool, Plan]:
        """Tells whether the server is new. A change stops its processes, so that none runs under an older policy."""
        previous, plan = await self.servers.save(name, data, patch=patch, only_new=only_new)
        if previous and previous != self.servers.get(name):
            await self.stop(name, "was edited")
        return previous is None, plan

    async def add_unsaved(self, data: object, label: str | None) -> tuple[str, Plan]:
        name, plan = await self.servers.add_unsaved(data, label)
        asyncio.get_running_loop().call_later(UNSAVED_WAIT_SEC, self._forget_if_unused, name)
        return name, plan

    def check_known(self, name: str) -> None:
        """A label's log and kept HOME outlast the daemon that knew its spec."""
        if not self.logs.exists(name):
            self.servers.get(name)

    async def remove(self, name: str) -> None:
        self.check_known(name)
        saved, running = name in self.servers.saved(), self.processes_of(name)
        await self.servers.remove(name)
        self.preparer.set_home_aside(name, saved=saved)
        await _stop_all(running, StoppedError("The server was removed.", "Save it again, or use another."))
        self.logs.remove(name)

    async def stop(self, name: str, why: str) -> int:
        stopped = self.processes_of(name)
        await _stop_all(stopped, StoppedError(f"The server {why}.", "Connect again for a new process."))
        return len(stopped)

    def processes_of(self, name: str) -> list[Process]:
        by_label = not self.servers.is_saved(name)
        return [each for each in self.processes if each.server == name or (by_label and each.journal.server == name)]

    def connect(self, name: str, listener: Listener, *, trial: bool = False) -> Process:
        """A new process for one client. It is prepared and started in the background."""
        spec = self.usable(name)
        if self._closing:
            raise ShuttingDownError()
        if len(self.processes) >= (limit := self.config().limits.max_processes):
            raise CapacityError(
                f"All {limit} processes are in use.", "Close a client, or raise limits.max_processes in boxd.toml."
            )
        journal = self._journal(name, spec, listener)
        saved = self.servers.is_saved(name)
        process = Process(
            name, spec, journal, lambda: self._prepared(spec, journal, saved=saved, trial=trial), self._tasks
        )
        self.processes.append(process)
        self._users[name] += 1

        def gone(_: object) -> None:
            self.processes.remove(process)
            self._users[name] -= 1
            self._forget_if_unused(name)

        process.task.add_done_callback(gone)
        return process

    async def prepare(self, name: str, listener: Listener) -> None:
        spec = self.usable(name)
        journal = self._journal(name, spec, listener)

        async def work() -> None:
            async with self._prepared(spec, journal, saved=self.servers.is_saved(name)):
                pass

        self._users[name] += 1
        try:
            with _explained(journal):
                await self._tasks.spawn(work())
        finally:
            self._users[name] -= 1
            asyncio.get_running_loop().call_later(UNSAVED_WAIT_SEC, self._forget_if_unused, name)

    async def update(self, name: str, listener: Listener, try_out: Callable[[Process], Awaitable[None]]) -> None:
        """Resolve the dependencies afresh, and adopt them only if `try_out` finds that the server starts on them."""
        with self.preparer.dependencies.hold():
            process = self.connect(name, listener, trial=True)
            try:
                await try_out(process)
                assert process.prepared and process.prepared.adopt
                process.prepared.adopt()
            except BoxdError as error:
                error.hint = f"The server keeps the environment it had. {error.hint}"
                raise
            finally:
                process.release()
            await process.ended()

    async def build_image(self, base: str | None, listener: Listener, *, fresh: bool) -> None:
        journal = Journal("the image", None, listener)
        with _explained(journal):
            image = await self.preparer.build_image(base, journal, fresh=fresh)
        journal.enter("image", f"Built {image.name}")

    def usable(self, name: str) -> ServerSpec:
        spec = self.servers.get(name)
        if not spec.enabled:
            raise DisabledError(f"The server {name!r} is disabled.", f"Run `boxd edit {shlex.quote(name)} --enable`.")
        return spec

    async def close(self) -> None:
        self._closing = True
        await _stop_all(list(self.processes), ShuttingDownError())
        await self._tasks.close()
        await self.preparer.close()
        self.logs.dismiss_followers()

    def _journal(self, name: str, spec: ServerSpec, listener: Listener) -> Journal:
        return Journal(self.servers.label(name), self.logs, listener, map(unescape, spec.env.values()))

    @contextlib.asynccontextmanager
    async def _prepared(
        self, spec: ServerSpec, journal: Journal, *, saved: bool, trial: bool = False
    ) -> AsyncIterator[tuple[Plan, Prepared]]:
        plan = await self.servers.plan(journal.server, spec)
        async with self.preparer.prepared(plan, journal, saved=saved, trial=trial) as prepared:
            yield plan, prepared

    def _forget_if_unused(self, name: str) -> None:
        if not self._users[name]:
            self._users.pop(name, None)
            if self.servers.forget_unsaved(name):
                self.logs.remove(name)


@contextlib.contextmanager
def _explained(journal: Journal) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise journal.failure(error) from None


async def _stop_all(processes: list[Process], reason: BoxdError) -> None:
    for process in processes:
        process.stop(reason)
    for process in processes:
        await process.ended()
