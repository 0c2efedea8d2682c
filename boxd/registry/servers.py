"""The servers that a daemon knows: finding one, planning it, and editing the saved ones."""

import asyncio
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from boxd.backends.registry import Choice
from boxd.diagnostics import EnableServer
from boxd.errors import BoxdError, ConflictError, DisabledError, InvalidSpecError, NotFoundError
from boxd.model.config import Config
from boxd.model.raw import check_name, flatten_spec, merge_patch
from boxd.model.server import ServerSpec, parse_spec
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Plan, RemotePlan
from boxd.policy.planner import make_plan, path_policy
from boxd.policy.remote import make_remote_plan
from boxd.provision import home_names
from boxd.provision.home_names import Origin
from boxd.registry.agents import Agents
from boxd.registry.changes import Changes, Effects, ServerRemoved, ServerRestarted, ServerSaved
from boxd.registry.previews import Previewer
from boxd.registry.reductions import only_takes_away
from boxd.registry.references import InlineServer, Server, ServerReference, generate_name
from boxd.registry.unsaved import UnsavedServers
from boxd.store import Store
from boxd.tasks import in_thread, uncancellable
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True)
class SaveResult:
    """What came of saving a server."""

    is_new: bool
    # None if the edit only took away from a server that the policy refuses.
    plan: Plan | RemotePlan | None


@dataclass(frozen=True)
class InlineDefinition:
    """An inline server that has passed the policy, with the plan that it got."""

    server: InlineServer
    plan: Plan | RemotePlan


class Servers:
    """All the servers that have a name: the saved ones, and those in `unsaved`.

    A saved server hides an unsaved one whose label is the same as its name.
    """

    def __init__(
        self,
        store: Store,
        unsaved: UnsavedServers,
        agents: Agents,
        config: Callable[[], Config],
        choice: Choice,
        changes: Changes,
        monitor: Monitor,
        bundles: Path,
    ) -> None:
        # The directory of the stored bundles.
        self.bundles = bundles
        self._store = store
        self._unsaved = unsaved
        self._agents = agents
        self._config = config
        self._choice = choice
        self._changes = changes
        self._monitor = monitor
        # Planning reads files and may be slow. It happens under this lock, so that it holds up no other kind of edit.
        self.editing = asyncio.Lock()

    def saved(self) -> Mapping[str, ServerSpec]:
        """The saved servers, in the order of their names."""
        return self._store.snapshot.servers

    def saved_spec(self, name: str) -> ServerSpec | None:
        return self.saved().get(name)

    def all_specs(self) -> list[ServerSpec]:
        """The specs of the saved and the unsaved servers."""
        return [*self.saved().values(), *self._unsaved.specs()]

    def has_damaged(self) -> bool:
        """Whether any saved server cannot be read."""
        return any(record.kind == "server" for record in self._store.damaged())

    def is_saved(self, name: str) -> bool:
        return name in self.saved()

    def is_damaged(self, name: str) -> bool:
        """Whether a server of that name is saved and cannot be read. It can only be replaced or removed."""
        return self._store.snapshot.is_damaged("server", name)

    def is_unsaved(self, name: str) -> bool:
        """Whether the name is an unsaved server's name or label. An unknown name is neither saved nor unsaved."""
        return self._find_unsaved(name) is not None

    def label(self, name: str) -> str:
        """What people know the server as."""
        unsaved = self._unsaved.by_name(name)
        return unsaved.label if unsaved else name

    def get(self, name: str) -> ServerSpec:
        """The spec of a saved or an unsaved server."""
        unsaved = self._find_unsaved(name)
        spec = unsaved.spec if unsaved else self.saved_spec(name)
        if spec is None:
            self._store.snapshot.refuse_damaged("server", name)
            raise NotFoundError(
                f"There is no server named {name!r}.",
                "`boxd ls` lists them, and `boxd add` saves one. One from `boxd run --name` is known once it has run.",
            )
        return spec

    def resolve(self, reference: ServerReference, agent: str | None = None) -> Server:
        """The server as that agent has it, enabled or not. Raises if it is unknown, or not the agent's."""
        return self._resolve_for_agent(reference, agent) if agent else self._resolve(reference)

    def require_enabled(self, reference: ServerReference, agent: str | None = None) -> Server:
        """The server as that agent may use it now. Raises if it is unknown, disabled, or not the agent's."""
        server = self.resolve(reference, agent)
        if not server.spec.enabled:
            raise DisabledError(f"The server {server.name!r} is disabled.", fixes=[EnableServer(server.name)])
        return server

    async def plan(
        self, name: str, spec: ServerSpec, secrets: Mapping[str, str] | None = None, *, advise: bool = True
    ) -> Plan | RemotePlan:
        """Plan a spec under the policy that is in force when this returns. Without `advise` it has no warnings."""
        if spec.url:
            return make_remote_plan(name, spec, self._config(), secrets)
        while True:
            config = self._config()
            capabilities = self._choice.backend.capabilities
            own_files = self._choice.own_files
            plan = await in_thread(
                make_plan, name, spec, config, own_files, capabilities, secrets, advise=advise, bundles=self.bundles
            )
            if config is self._config():
                return plan

    def paths(self) -> PathPolicy:
        """The rules for host paths. This reads the file system, so call it in a thread."""
        return path_policy(self._config(), self._choice.own_files)

    def previewer(self) -> Previewer:
        """What shows the plan and the needs of a spec that is not saved yet, under the policy in force."""
        return Previewer(self._config(), self._choice.own_files, self._choice.backend.capabilities, self.bundles)

    async def define_inline(self, data: object, label: str | None, origin: Origin | None = None) -> InlineDefinition:
        """Check a spec that is to be run without being saved.

        Without `origin` it is one of boxd's own making, such as a trial, and keeps no HOME.
        """
        name = generate_name()
        if label:
            label = check_name(label)
        spec = parse_spec(data)
        if origin:
            spec = spec.called_with(origin.env)
        if spec.warm:
            raise InvalidSpecError(
                "warm: a server that is not saved is gone after its client, so nothing can wait for the next.",
                "Save it with `boxd add NAME --warm N`, and use it by that name.",
            )

        plan = await self.plan(label or name, spec)
        home = None
        if origin and isinstance(plan, Plan):
            home = home_names.for_unsaved(label, spec, plan, origin)
        self._monitor.record_inline_server(plan)
        return InlineDefinition(InlineServer(name, label or name, spec, home), plan)

    async def add_unsaved(self, data: object, label: str | None, origin: Origin) -> InlineDefinition:
        """Like `define_inline`, but clients can then ask for the server by its generated name."""
        definition = await self.define_inline(data, label, origin)
        self._unsaved.add(definition.server)
        return definition

    async def save(self, name: str, data: object, *, patch: bool = False, only_new: bool = False) -> SaveResult:
        """Check a spec, or a merge patch of one, and store it. Processes that must stop at once are gone on return."""
        check_name(name)
        async with self.editing:
            previous = self._spec_to_replace(name, patch=patch, only_new=only_new)
            if patch and previous:
                data = merge_patch(previous.stored(), flatten_spec(data))
            spec = parse_spec(data, previous)
            plan = await self.plan_to_save(name, spec, previous, is_patch=patch)
            if spec == previous:
                return SaveResult(is_new=False, plan=plan)

            async with self._changes.edit_lock:
                effects = await self._commit_save(ServerSaved(name, previous, spec, plan))
        await effects.wait()
        return SaveResult(is_new=previous is None, plan=plan)

    async def remove(self, name: str) -> None:
        """Remove a server, or what is kept under a label. Its processes and its log are gone on return."""
        async with self.editing, self._changes.edit_lock:
            effects = await self._commit_removal(ServerRemoved(name, self.is_saved(name) or self.is_damaged(name)))
        await effects.wait()

    async def restart(self, name: str) -> int:
        """Stop a server's processes, and tell how many there were."""
        self._monitor.record_change("server_restarted", server=name)
        effects = self._changes.publish(ServerRestarted(name, self.label(name), self.is_saved(name)))
        await effects.wait()
        return effects.count

    async def plan_to_save(
        self, name: str, spec: ServerSpec, previous: ServerSpec | None, *, is_patch: bool
    ) -> Plan | RemotePlan | None:
        """Plan a spec that is to be saved, or return None if it may be saved without a plan.

        A server that can no longer be planned, say because its folder was moved, must still let itself be switched off
        or be given less. That is safe, since each start is planned afresh.
        """
        try:
            return await self.plan(name, spec)
        except BoxdError:
            if previous is None or not only_takes_away(previous, spec):
                raise
            # A user who saves an unchanged spec hears why it does not work, unless they switch it off once more.
            if spec == previous and not (is_patch and (not spec.enabled or spec.disabled_tools)):
                raise
            if await self._can_be_planned(name, previous):
                raise
            return None

    async def _can_be_planned(self, name: str, spec: ServerSpec) -> bool:
        try:
            await self.plan(name, spec, advise=False)
        except BoxdError:
            return False
        return True

    @uncancellable
    async def _commit_save(self, change: ServerSaved) -> Effects:
        await self._store.put_server(change.name, change.spec)
        self._monitor.record_save(change.name, change.previous, change.spec, change.plan)
        return self._changes.publish(change)

    @uncancellable
    async def _commit_removal(self, change: ServerRemoved) -> Effects:
        await self._store.remove_server(change.name)
        self._unsaved.remove(change.name)
        self._monitor.record_change("server_removed", server=change.name)
        return self._changes.publish(change)

    def _find_unsaved(self, name: str) -> InlineServer | None:
        if self.is_saved(name) or self.is_damaged(name):
            return None
        return self._unsaved.by_name(name) or self._unsaved.by_label(name)

    def _resolve(self, reference: ServerReference) -> Server:
        if isinstance(reference, InlineServer):
            return Server(
                reference.name,
                reference.label,
                reference.spec,
                reference.home,
                is_inline=True,
                draft_of=reference.draft_of,
            )
        name = reference
        unsaved = self._find_unsaved(name)
        if unsaved:
            return Server(name, unsaved.label, unsaved.spec, unsaved.home, is_inline=name == unsaved.name)
        return Server(name, name, self.get(name), home_names.for_saved(name), is_saved=True)

    def _resolve_for_agent(self, reference: ServerReference, agent: str) -> Server:
        name = reference.name if isinstance(reference, InlineServer) else reference
        # This comes first, so that an agent cannot tell a server that it lacks from one that does not exist.
        binding = self._agents.binding(agent, name)
        server = self._resolve(name)
        spec = binding.applied_to(name, server.spec)
        return replace(server, spec=spec, agent=agent, has_agents_keys=self._agents.has_own_access(agent, name))

    def _spec_to_replace(self, name: str, *, patch: bool, only_new: bool) -> ServerSpec | None:
        if patch and self.is_unsaved(name):
            raise ConflictError(f"The server {name!r} is not saved.", "Change the command that runs it instead.")
        previous = self.get(name) if patch else self.saved_spec(name)
        if self._unsaved.by_name(name) or (previous and only_new):
            raise ConflictError(
                f"There is already a server named {name!r}.",
                f"Choose another name, or change it with `boxd edit {shlex.quote(name)}`.",
            )
        return previous
