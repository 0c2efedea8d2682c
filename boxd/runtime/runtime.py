"""What the API asks of a daemon: to keep servers, to prepare them, and to start and stop their processes."""

import asyncio
import contextlib
import shlex
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from boxd.errors import (
    BoxdError,
    CapacityError,
    DisabledError,
    ShuttingDownError,
    StoppedError,
)
from boxd.policy.narrowing import excess
from boxd.policy.plan import Plan
from boxd.runtime.audit import Audit
from boxd.runtime.backoff import Backoff, failure_key, is_its_own_failure
from boxd.runtime.journal import Journal, Listener
from boxd.runtime.logs import Logs
from boxd.runtime.metrics import Metrics
from boxd.runtime.monitor import Monitor
from boxd.runtime.preparer import Prepared, Preparer
from boxd.runtime.process import Process
from boxd.runtime.refusals import Refusals
from boxd.runtime.secrets import Secrets
from boxd.runtime.servers import Servers
from boxd.sandbox.choice import Choice
from boxd.spec.config import Config
from boxd.spec.home import Home
from boxd.spec.raw import unescape
from boxd.spec.server import ServerSpec
from boxd.store import Store
from boxd.tasks import Tasks

# How long an unsaved server waits for its first client.
UNSAVED_WAIT_SEC = 300


class Runtime:
    def __init__(self, home: Home, store: Store, choice: Choice, config: Callable[[], Config]) -> None:
        self.config = config
        self.backend = choice.backend
        self.passed_over = choice.passed_over
        self.servers = Servers(store, config, choice)
        self.secrets = Secrets(store, home.credentials, config)
        self.logs = Logs(home.state / "logs", config)
        self.monitor = Monitor(Audit(home.state / "audit", config), Metrics(self.backend.name))
        self.refusals = Refusals(self.monitor)
        self.preparer = Preparer(home.state, store, self.backend, config, self.monitor)
        self.processes: list[Process] = []
        self._tasks = Tasks()
        self._users: Counter[str] = Counter()
        self._backoff = Backoff()
        self.closing = False
        self.monitor.metrics.processes.set_function(lambda: len(self.processes))
        self.monitor.metrics.sessions.set_function(lambda: len(self.preparer.sessions.slots))

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut something short, such as an install whose client may come back."""
        return bool(self.processes or self.servers.any_unsaved or self.preparer.busy)

    async def save(self, name: str, data: object, *, patch: bool = False, only_new: bool = False) -> tuple[bool, Plan]:
        """Tells whether the server is new. A change stops its processes, so that none runs under an older policy."""
        previous, plan = await self.servers.save(name, data, patch=patch, only_new=only_new)
        spec = self.servers.get(name)
        if previous != spec:
            self.monitor.saved(previous, spec, plan)
            self._forget_gate(name)
        if previous and previous != spec:
            await self.stop(name, "was edited")
        return previous is None, plan

    async def add_unsaved(self, data: object, label: str | None) -> tuple[str, Plan]:
        name, plan = await self.servers.add_unsaved(data, label)
        self.monitor.defined_unsaved(plan)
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
        self.monitor.changed("server_removed", server=name)
        self.preparer.set_home_aside(name, saved=saved)
        await _stop_all(running, StoppedError("The server was removed.", "Save it again, or use another."))
        self.logs.remove(name)
        self._forget_gate(name)

    async def change_secret(self, name: str, value: str | None) -> int:
        """None removes it. Tells how many processes were stopped, since none may run on with the old value."""
        if value is None:
            self.secrets.remove(name)
        elif not self.secrets.put(name, value):
            return 0
        self.monitor.changed("secret_removed" if value is None else "secret_set", secret=name)
        self._backoff = Backoff()  # The old value may be why a server kept failing.
        stopped = [process for process in self.processes if name in process.spec.secret_names()]
        await _stop_all(stopped, StoppedError(f"The secret {name} was changed.", "Connect again for a new process."))
        return len(stopped)

    async def enforce_policy(self) -> None:
        """Stop each process that the policy now refuses, or would give less. They may still be ending after this."""
        outdated = [slot.plan for slot in self.preparer.sessions.slots if not slot.leases]
        for process in list(self.processes):
            if had := process.plan:  # One with no plan yet gets it under the new policy.
                try:
                    option = excess(had, await self.servers.plan(had.name, process.spec))
                    why, hint = option and f"Its profile now gives it less: {option}.", "Connect again."
                except BoxdError as error:
                    why, hint = error.message, error.hint
                if why:
                    process.stop(StoppedError(f"The policy has changed. {why}", hint))
                    outdated.append(had.session)
        self.preparer.sessions.expire(lambda slot: slot.plan in outdated and slot.plan.network_setting != "off")

    async def restart(self, name: str) -> int:
        self._backoff.forget(failure_key(self.servers.label(name), self.servers.get(name)))
        self.monitor.changed("server_restarted", server=name)
        return await self.stop(name, "was restarted")

    async def stop(self, name: str, why: str) -> int:
        stopped = self.processes_of(name)
        await _stop_all(stopped, StoppedError(f"The server {why}.", "Connect again for a new process."))
        return len(stopped)

    def processes_of(self, name: str) -> list[Process]:
        by_label = not self.servers.is_saved(name)
        return [each for each in self.processes if each.server == name or (by_label and each.journal.server == name)]

    def connect(self, name: str, listener: Listener, *, admin: bool = True, trial: bool = False) -> Process:
        """A new process for one client. It is prepared and started in the background."""
        spec = self.usable(name)
        if len(self.processes) >= (limit := self.config().limits.max_processes):
            raise CapacityError(
                f"All {limit} processes are in use.", "Close a client, or raise limits.max_processes in boxd.toml."
            )
        journal = self._journal(name, listener, admin=admin)
        watch = self.monitor.watch(journal.server, saved=journal.saved)
        process = Process(name, spec, journal, partial(self._prepared, spec, journal, trial=trial), watch, self._tasks)
        self.processes.append(process)
        self._users[name] += 1
        began = time.monotonic()

        def gone(_: object) -> None:
            self.processes.remove(process)
            if not trial and is_its_own_failure(process):
                self._backoff.failed(
                    failure_key(journal.server, spec), began, time.monotonic(), self.config().limits.healthy_after_sec
                )
            self._users[name] -= 1
            self._forget_if_unused(name)

        process.task.add_done_callback(gone)
        return process

    async def prepare(self, name: str, listener: Listener, *, admin: bool) -> None:
        spec = self.usable(name)
        journal = self._journal(name, listener, admin=admin)

        async def work() -> None:
            async with self._prepared(spec, journal, lambda plan: None):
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
                self.monitor.changed("server_updated", server=name)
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
        self.monitor.changed("image_built", image=image.name)
        journal.enter("image", f"Built {image.name}")

    def usable(self, name: str) -> ServerSpec:
        spec = self.servers.get(name)
        if self.closing:
            raise ShuttingDownError()
        if not spec.enabled:
            raise DisabledError(f"The server {name!r} is disabled.", f"Run `boxd edit {shlex.quote(name)} --enable`.")
        return spec

    async def drain(self) -> None:
        """Take no more clients or calls, and return when those calls that are running have been answered."""
        self.closing = True
        for process in self.processes:
            process.draining.set()
            if process.state == "preparing":
                process.stop(ShuttingDownError())
        for process in list(self.processes):
            await process.released.wait()  # Its client has been sent all that it said.

    async def close(self) -> None:
        self.closing = True
        await _stop_all(list(self.processes), ShuttingDownError())
        await self._tasks.close()
        await self.preparer.close()
        self.logs.dismiss_followers()

    def _journal(self, name: str, listener: Listener, *, admin: bool) -> Journal:
        saved = self.servers.is_saved(name)
        return Journal(self.servers.label(name), self.logs, listener, saved=saved, reads_logs=admin)

    @contextlib.asynccontextmanager
    async def _prepared(
        self, spec: ServerSpec, journal: Journal, on_plan: Callable[[Plan], None], *, trial: bool = False
    ) -> AsyncIterator[Prepared]:
        seconds, failures = self._backoff.wait_for(failure_key(journal.server, spec), time.monotonic())
        if seconds and not trial:
            journal.warn(f"The server has failed {failures} times in a row, so this start waits {seconds:.1f} s.")
            await asyncio.sleep(seconds)
        secrets = self.secrets.values_for(spec)
        journal.mask((unescape(value, secrets) for value in spec.env.values()), secrets.values())
        on_plan(plan := await self.servers.plan(journal.server, spec, secrets))
        on_refusal = self.refusals.listener(plan, spec, journal)
        async with self.preparer.prepared(plan, journal, on_refusal, trial=trial) as prepared:
            yield prepared

    def _forget_gate(self, name: str) -> None:
        self.refusals.forget(name)
        self.preparer.sessions.expire(lambda slot: slot.plan.only_for == name)

    def _forget_if_unused(self, name: str) -> None:
        if not self._users[name]:
            self._users.pop(name, None)
            if self.servers.forget_unsaved(name):
                self.logs.remove(name)
                self._forget_gate(name)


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
