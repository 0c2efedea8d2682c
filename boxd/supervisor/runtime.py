"""What the API asks of a daemon: to keep servers, to prepare them, and to start and stop their processes."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from boxd import clock
from boxd.backends import Tree
from boxd.backends.choice import Choice
from boxd.diagnostics import EnableServer, Notice, NoticeCode, SetSecret, Step
from boxd.errors import (
    BoxdError,
    DisabledError,
    InvalidRequestError,
    ShuttingDownError,
    StoppedError,
)
from boxd.model.agent import AgentSpec
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.model.server import ServerSpec
from boxd.policy.narrowing import excess
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.home_names import Origin
from boxd.provision.journal import Journal, Listener
from boxd.registry.agents import Agents, Caller
from boxd.registry.pins import Pins
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.store import Store
from boxd.supervisor.backoff import failure_key, is_its_own_failure
from boxd.supervisor.eviction import place_for_a_process
from boxd.supervisor.preparer import Preparer
from boxd.supervisor.process import Errand, ServerProcess
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.starts import Starts
from boxd.supervisor.warm import Warm
from boxd.tasks import Tasks
from boxd.telemetry.audit import Audit
from boxd.telemetry.history import History
from boxd.telemetry.logs import Logs
from boxd.telemetry.metrics import Metrics
from boxd.telemetry.monitor import Monitor

# How long an unsaved server waits for its first client.
UNSAVED_WAIT_SEC = 300
# After an edit of only these, a server still wants the hosts that it was refused.
_SWITCHES = {"box.network", "enabled", "enabled_tools", "disabled_tools", "trusted"}


@dataclass(frozen=True)
class Change:
    """What is known of a server no longer holds: for one agent, or without `agent` for all."""

    server: str
    agent: str | None = None
    # Whether its clients must connect again, since it is no longer what they connected to.
    redefined: bool = True


class Runtime:
    def __init__(self, home: Home, store: Store, choice: Choice, config: Callable[[], Config]) -> None:
        self.config = config
        self.backend = choice.backend
        self.passed_over = choice.passed_over
        self.servers = Servers(store, config, choice)
        self.secrets = Secrets(store, home.credentials, config)
        self.logs = Logs(home.state / "logs", config)
        self.monitor = Monitor(
            Audit(home.state / "audit", config), Metrics(self.backend.name), History(home.state / "calls", config)
        )
        self.refusals = Refusals(self.monitor)
        self.pins = Pins(store)
        self.sources = SourceDigests(self.servers)
        self.preparer = Preparer(home.state, store, self.backend, config, self.monitor)
        self.processes: list[ServerProcess] = []
        # Why a saved server's last process ended, where that was a failure.
        self.failures: dict[str, BoxdError] = {}
        self._tasks = Tasks()
        self._users: Counter[str] = Counter()
        self._starts = Starts(
            config, self.servers, self.secrets, self.preparer, self.refusals, self.processes, self._note_start
        )
        self._store = store
        self.agents = Agents(store)
        self.watchers: list[Callable[[Change], None]] = []
        self.closing = False
        self.warm = Warm(config, self.servers, self._starts, self._start_warm)
        for name in self.servers.saved():
            self.warm.follow(name)
        self.monitor.metrics.processes.set_function(lambda: len(self.processes))
        self.monitor.metrics.sessions.set_function(lambda: len(self.preparer.sessions.slots))

    @property
    def busy(self) -> bool:
        """Whether stopping now would cut something short, such as an install whose client may come back."""
        has_clients = any(not process.is_warm for process in self.processes)
        return bool(has_clients or self.servers.any_unsaved or self.preparer.busy)

    async def save(
        self, name: str, data: object, *, patch: bool = False, only_new: bool = False
    ) -> tuple[bool, Plan | RemotePlan]:
        """Tells whether the server is new. A change stops its processes, so that none runs under an older policy."""
        previous, plan = await self.servers.save(name, data, patch=patch, only_new=only_new)
        spec = self.servers.get(name)
        if previous != spec:
            self.monitor.saved(previous, spec, plan)
            is_the_same_program = previous and _SWITCHES.issuperset(spec.differences(previous))
            self._forget_gate(name, plan if is_the_same_program and isinstance(plan, Plan) else None)
            self._announce(Change(name))
        if previous and previous != spec:
            await self.stop(name, "was edited")
        return previous is None, plan

    async def add_unsaved(
        self, data: object, label: str | None, origin: Origin | None = None
    ) -> tuple[str, Plan | RemotePlan]:
        """Without `origin` it is one of boxd's own, such as a trial, and keeps no HOME."""
        name, plan = await self.servers.add_unsaved(data, label, origin)
        self.monitor.defined_unsaved(plan)
        asyncio.get_running_loop().call_later(UNSAVED_WAIT_SEC, self._forget_if_unused, name)
        return name, plan

    def warnings(self, name: str, spec: ServerSpec, plan: Plan | RemotePlan) -> list[Notice]:
        notices = list(plan.warnings)
        for secret in self.secrets.missing(spec):
            message = f"There is no secret named {secret} yet."
            notices.append(Notice(NoticeCode.SECRET_MISSING, message, (SetSecret(secret),)))
        for tool in spec.enabled_tools or ():
            if tool.startswith("mcp__"):
                message = f"{tool} looks like a name in the catalog, and then matches nothing."
                notices.append(Notice(NoticeCode.TOOL_NAME_MISTAKEN, f"{message} Use the server's own name for it."))
        if self.servers.saved_spec(name) is None:
            return notices
        return [notice.for_saved_server(name) for notice in notices]

    def check_known(self, name: str) -> None:
        """A label's log and kept HOME outlast the daemon that knew its spec."""
        if not self.logs.exists(name):
            self.servers.get(name)

    async def remove(self, name: str) -> None:
        self.check_known(name)
        saved, running = name in self.servers.saved(), self.processes_of(name)
        await self.servers.remove(name)
        self.monitor.changed("server_removed", server=name)
        self._announce(Change(name))
        try:
            self.preparer.homes.set_aside_for_server(name, saved=saved)
        finally:
            await _stop_all(running, StoppedError("The server was removed.", "Save it again, or use another."))
        self.logs.remove(name)
        self._forget_gate(name)

    async def save_agent(self, name: str, data: object, *, patch: bool) -> bool:
        """Tells whether it is new."""
        if self._store.agent(name) is None:
            self.preparer.homes.set_aside_for_agent(name)
        previous, agent = self.agents.save(name, data, patch=patch)
        if previous != agent:
            event, bound = "agent_edited" if previous else "agent_added", ", ".join(agent.servers)
            self.monitor.changed(event, agent=name, mode=agent.mode, servers=bound)
        if previous:
            await self._follow_agent(name, previous, agent)
        return previous is None

    async def remove_agent(self, name: str) -> None:
        previous = self.agents.get(name)
        self._store.remove_agent(name)
        self.monitor.changed("agent_removed", agent=name)
        with contextlib.suppress(OSError):  # On a full disk, saving a new agent of this name does it.
            self.preparer.homes.set_aside_for_agent(name)
        self.preparer.sessions.expire(lambda slot: slot.plan.agent == name)
        await self._follow_agent(name, previous, AgentSpec())

    async def _follow_agent(self, name: str, was: AgentSpec, now: AgentSpec) -> None:
        """Stop the processes that the agent may no longer have, or that have its old keys."""
        changed = [server for server in self.servers.saved() if was.binding_for(server) != now.binding_for(server)]
        stopped = [each for each in self.processes if each.journal.agent == name and each.server in changed]
        for server in changed:
            self._announce(Change(server, name))
        await _stop_all(stopped, StoppedError(f"The agent {name} was changed.", "Connect again for a new process."))

    async def change_secret(self, name: str, value: str | None) -> int:
        """None removes it. Tells how many processes were stopped, since none may run on with the old value."""
        if value is None:
            self.secrets.remove(name)
        elif not self.secrets.put(name, value):
            return 0
        self.monitor.changed("secret_removed" if value is None else "secret_set", secret=name)
        self._starts.backoff.forget(lambda key: True)  # The old value may be why a server kept failing.
        for server, spec in self.servers.saved().items():
            if name in spec.secret_names():
                self._announce(Change(server, redefined=False))
        stopped = [process for process in self.processes if name in process.spec.secret_names()]
        await _stop_all(stopped, StoppedError(f"The secret {name} was changed.", "Connect again for a new process."))
        return len(stopped)

    async def enforce_policy(self) -> None:
        """Stop each process that the policy now refuses, or would give less. They may still be ending after this."""
        outdated = [slot.plan for slot in self.preparer.sessions.slots if not slot.leases]
        for process in list(self.processes):
            if (had := process.plan) or process.spec.url:  # One with no plan yet gets it under the new policy.
                try:
                    now = await self.servers.plan(process.journal.server, process.spec)
                    option = excess(had, now) if had and isinstance(now, Plan) else None
                    why, hint = option and f"Its profile now gives it less: {option}.", "Connect again."
                except BoxdError as error:
                    why, hint = error.message, error.hint
                if why:
                    process.stop(StoppedError(f"The policy has changed. {why}", hint))
                    outdated += [had.session] if had else []
        at_risk = [plan for plan in outdated if plan.network_setting != "off" or plan.kept_for]
        self.preparer.sessions.expire(lambda slot: slot.plan in at_risk)

    async def restart(self, name: str) -> int:
        self.servers.get(name)
        self._starts.backoff.forget(lambda key: key[0] in ("", self.servers.label(name)))
        self.monitor.changed("server_restarted", server=name)
        self._announce(Change(name, redefined=False))
        return await self.stop(name, "was restarted")

    async def stop(self, name: str, why: str) -> int:
        stopped = self.processes_of(name)
        await _stop_all(stopped, StoppedError(f"The server {why}.", "Connect again for a new process."))
        return len(stopped)

    def processes_of(self, name: str) -> list[ServerProcess]:
        by_label = not self.servers.is_saved(name)
        return [each for each in self.processes if each.server == name or (by_label and each.journal.server == name)]

    async def acquire(self, name: str, listener: Listener, caller: Caller) -> ServerProcess:
        """A process for one client: a warm one, or else a new one. An agent's is always new, since it is a tenant."""
        self.usable(name, caller.agent)
        if caller.agent or not (process := await self.warm.take(name)):
            return self.connect(name, listener, caller)
        process.hand_to(listener, reads_logs=caller.admin)
        return process

    def connect(
        self,
        name: str,
        listener: Listener,
        caller: Caller,
        *,
        trial: bool = False,
        errand: Errand | None = None,
        trees: Sequence[Tree] = (),
    ) -> ServerProcess:
        """A new process for one client. It is prepared and started in the background."""
        spec = self.usable(name, caller.agent)
        after = place_for_a_process(self.processes, self.config().limits.max_processes)
        journal = self._journal(name, listener, caller)
        watch = self.monitor.watch(journal.server, saved=journal.saved)
        run = partial(self._starts.run, after=after, trial=trial)
        process = ServerProcess(name, spec, journal, run, watch, self._tasks, errand, trees)
        if journal.saved:
            process.pins = self.pins.of(name)
            process.basis = self.pins.basis(name)
        if caller.agent and self.agents.binding(caller.agent, name).has_keys:
            process.keyed_agent = caller.agent
        self.processes.append(process)
        self._users[name] += 1
        began = clock.now()

        def gone(_: object) -> None:
            self.processes.remove(process)
            if not (trial or errand or process.is_probed or process.is_warm) and is_its_own_failure(process):
                self._starts.backoff.failed(
                    failure_key(journal, spec), began, clock.now(), self.config().limits.healthy_after_sec
                )
            if journal.saved and not trial:
                self._note_end(process)
            self._users[name] -= 1
            self._forget_if_unused(name)
            self.warm.wake()

        process.task.add_done_callback(gone)
        return process

    async def prepare(self, name: str, listener: Listener, caller: Caller) -> None:
        spec, journal = self.usable(name, caller.agent), self._journal(name, listener, caller)
        self._users[name] += 1
        try:
            with _explained(journal):
                await self._tasks.spawn(self._starts.prepare(spec, journal))
        finally:
            self._users[name] -= 1
            asyncio.get_running_loop().call_later(UNSAVED_WAIT_SEC, self._forget_if_unused, name)

    async def fetch_image(self, name: str, spec: ServerSpec) -> None:
        """Check a spec that is not run yet, and get its image."""
        plan, journal = await self.servers.plan(name, spec), Journal(name, self.logs, lambda event: None)
        assert isinstance(plan, Plan)
        with _explained(journal):
            await self.preparer.image(plan, journal)

    async def update(self, name: str, listener: Listener, try_out: Callable[[ServerProcess], Awaitable[None]]) -> None:
        """Resolve the dependencies afresh, and adopt them only if `try_out` finds that the server starts on them."""
        if self.servers.get(name).url:
            raise InvalidRequestError(f"{name} is a remote server, so it has nothing to update.", "Name a local one.")
        with self.preparer.dependencies.hold():
            process = self.connect(name, listener, Caller(), trial=True)
            try:
                await try_out(process)
                assert process.prepared and process.prepared.adopt
                process.prepared.adopt()
                if process.pins is not None:
                    process.pins.note_update()
                self.monitor.changed("server_updated", server=name)
                self._announce(Change(name, redefined=False))
            except BoxdError as error:
                error.advice = f"The server keeps the environment it had. {error.advice}".strip()
                raise
            finally:
                process.release()
            await process.ended()

    async def build_image(self, base: str | None, listener: Listener, *, fresh: bool) -> None:
        journal = Journal("the image", None, listener)
        with _explained(journal):
            image = await self.preparer.build_image(base, journal, fresh=fresh)
        self.monitor.changed("image_built", image=image.name)
        journal.enter("image", Step.IMAGE_READY, f"Built {image.name}")

    def usable(self, name: str, agent: str | None = None) -> ServerSpec:
        """The spec, with the agent's own keys."""
        binding, spec = agent and self.agents.binding(agent, name), self.servers.get(name)
        spec = binding.applied_to(name, spec) if binding else spec
        if self.closing:
            raise ShuttingDownError()
        if not spec.enabled:
            raise DisabledError(f"The server {name!r} is disabled.", fixes=[EnableServer(name)])
        return spec

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Keeps an unsaved server while a client has no process of its own."""
        self._users[name] += 1
        try:
            yield
        finally:
            self._users[name] -= 1
            self._forget_if_unused(name)

    async def drain(self) -> None:
        """Take no more clients or calls, and return when those calls that are running have been answered."""
        self.closing = True
        await self.warm.close(ShuttingDownError())
        for process in self.processes:
            process.draining.set()
            if process.state == "preparing":
                process.stop(ShuttingDownError())
        for process in list(self.processes):
            await process.drained.wait()

    async def close(self) -> None:
        self.closing = True
        await self.warm.close(ShuttingDownError())
        await _stop_all(list(self.processes), ShuttingDownError())
        await self._tasks.close()
        await self.preparer.close()
        self.logs.dismiss_followers()

    async def _note_start(self, process: ServerProcess, plan: Plan) -> None:
        """Record what a process is started from, before its project is staged."""
        if not process.journal.saved:
            return
        if process.journal.agent and plan.persist:
            self._store.catalog.add_home(process.server, process.journal.agent)
        process.basis.source = await self.sources.for_a_start(process.server, plan)

    def _note_end(self, process: ServerProcess) -> None:
        error, has_answered = process.outcome(), process.journal.phase == "run"
        if not (isinstance(error, StoppedError) or process.is_probed or (has_answered and process.exit_status == 0)):
            self.failures[process.server] = error
        elif has_answered:
            self.failures.pop(process.server, None)

    def _start_warm(self, name: str) -> ServerProcess:
        process = self.connect(name, lambda event: None, Caller())
        process.is_warm = True
        return process

    def _journal(self, name: str, listener: Listener, caller: Caller) -> Journal:
        label, saved = self.servers.label(name), self.servers.is_saved(name)
        home = self.servers.home_name(name)
        return Journal(label, self.logs, listener, saved=saved, reads_logs=caller.admin, agent=caller.agent, home=home)

    def _announce(self, change: Change) -> None:
        if change.agent is None:
            self.failures.pop(change.server, None)
            self.warm.follow(change.server)
            self.pins.follow(change.server)
            self.sources.forget(change.server)
        for watcher in list(self.watchers):
            watcher(change)

    def _forget_gate(self, name: str, new_plan: Plan | None = None) -> None:
        if new_plan:
            self.refusals.keep_those_beyond(new_plan)
        else:
            self.refusals.forget(name)
        self.preparer.sessions.expire(lambda slot: slot.plan.only_for == name)

    def _forget_if_unused(self, name: str) -> None:
        if not self._users[name]:
            self._users.pop(name, None)
            if self.servers.forget_unsaved(name):
                self.logs.remove(name)
                self._forget_gate(name)
                self._announce(Change(name))


@contextlib.contextmanager
def _explained(journal: Journal) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise journal.failure(error) from None


async def _stop_all(processes: list[ServerProcess], reason: BoxdError) -> None:
    for process in processes:
        process.stop(reason)
    for process in processes:
        await process.ended()
