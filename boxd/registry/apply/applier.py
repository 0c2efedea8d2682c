"""Saves a whole list of servers and agents as one edit."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from boxd.errors import BoxdError, ConflictError, InvalidSpecError
from boxd.model.agent import AgentSpec
from boxd.model.server import ServerSpec
from boxd.provision.homes import KeptHomes
from boxd.registry.agents import Agents, check_binding
from boxd.registry.apply.differences import (
    FieldChange,
    ListedKind,
    RecordChange,
    agent_change,
    digest_of,
    server_change,
)
from boxd.registry.apply.exporting import export_text
from boxd.registry.apply.reading import Findings, WrittenList, read_agent, read_list, read_servers
from boxd.registry.changes import (
    AgentRemoved,
    AgentSaved,
    Changes,
    Edit,
    Effects,
    ServerRemoved,
    ServerSaved,
    SeveralEdits,
    TokenEnded,
)
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.unsaved import UnsavedServers
from boxd.registry.warnings import warnings_about
from boxd.store import Batch, DamagedRecord, Snapshot, Store
from boxd.tasks import in_thread, uncancellable
from boxd.telemetry.monitor import Monitor

_HOW_TO_GIVE_A_KEY = 'For a missing key write its value, {"from_env": "NAME"}, or in a server ${secret:NAME}. '


@dataclass(frozen=True)
class ApplyResult:
    """What a list has changed, or would change."""

    changes: list[RecordChange]
    warnings: list[str]
    digest: str


@dataclass(frozen=True)
class _CheckedAgent:
    """What one agent of a list comes to, beside the agent that was saved then."""

    previous: AgentSpec | None
    # None if it is not valid.
    spec: AgentSpec | None
    findings: Findings
    # None if it is not valid, or is as it was.
    change: RecordChange | None


@dataclass
class _Draft:
    """All that a list comes to, which is gathered before anything is saved."""

    written: WrittenList
    findings: Findings
    # The list's valid servers, changed or not.
    specs: dict[str, ServerSpec] = field(default_factory=dict)
    saved_servers: list[ServerSaved] = field(default_factory=list)
    removed_servers: set[str] = field(default_factory=set)
    checked_agents: dict[str, _CheckedAgent] = field(default_factory=dict)
    saved_agents: list[AgentSaved] = field(default_factory=list)
    removed_agents: set[str] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Applier:
    """Applies lists, and exports what is saved as one. Whatever takes long for a long list is done in threads."""

    store: Store
    servers: Servers
    unsaved: UnsavedServers
    agents: Agents
    secrets: Secrets
    homes: KeptHomes
    changes: Changes
    monitor: Monitor

    def damaged(self) -> list[DamagedRecord]:
        """The records that cannot be read."""
        return self.store.damaged()

    async def export(self, plain: Sequence[str] = ()) -> bytes:
        """Write the list as JSON. `plain` has patterns for the names of variables whose values may be shown."""
        snapshot = self.store.snapshot
        for record in sorted(snapshot.damaged):
            # A list that silently lacked it would be taken for whole.
            if record.kind in ("server", "agent"):
                raise record.error()
        return await in_thread(export_text, snapshot, plain)

    async def apply(
        self, body: bytes, *, prune: bool = False, dry_run: bool = False, digest: str | None = None
    ) -> ApplyResult:
        """Make the saved servers and agents match the list in `body`, or raise every mistake and change nothing.

        With `prune`, remove those that a section of the list lacks. With `digest`, raise unless the changes are those
        that were shown with it.
        """
        findings = Findings()
        draft = _Draft(await in_thread(read_list, body, findings), findings)

        async with self.servers.editing:
            await self._check_servers(draft, prune=prune)
            # A revocation would wait for the edit lock, so the slow part is done before that is taken.
            await in_thread(_read_agents, draft, self.store.snapshot)

            async with self.changes.edit_lock:
                result = await in_thread(_conclude, draft, self.store.snapshot, prune=prune)
                if digest not in (None, result.digest):
                    raise ConflictError(
                        "The saved servers or agents were edited after the changes were shown.",
                        "Nothing was changed. Apply the list again.",
                    )
                if dry_run or not result.changes:
                    return result
                await self._set_aside_old_homes(draft)
                effects = await self._commit(draft)

        await effects.wait()
        await self.homes.wait_until_set_aside()
        return result

    async def _check_servers(self, draft: _Draft, *, prune: bool) -> None:
        written = draft.written.servers
        if written is None:
            return
        snapshot = self.store.snapshot
        if prune:
            draft.removed_servers = _names_of("server", snapshot.servers, snapshot) - written.keys()

        draft.specs = await in_thread(read_servers, written, snapshot.servers, draft.findings)
        for name, spec in draft.specs.items():
            try:
                await self._check_server(draft, name, spec, snapshot.servers.get(name))
            except BoxdError as error:
                draft.findings.add_mistake(f"servers.{name}", error)
            # A remote server is planned without any wait.
            await asyncio.sleep(0)

    async def _check_server(self, draft: _Draft, name: str, spec: ServerSpec, previous: ServerSpec | None) -> None:
        warnings = draft.findings.warnings
        if spec == previous:
            # It is saved whatever becomes of the list, so a refusal need not keep the rest from being applied.
            try:
                await self.servers.plan(name, spec, advise=False)
            except BoxdError as error:
                warnings.append(f"servers.{name}: it is unchanged, but cannot start. {error.message} {error.hint}")
            return

        if self.unsaved.by_name(name):
            raise ConflictError("A server that is not saved has this name just now.", "Choose another.")
        plan = await self.servers.plan_to_save(name, spec, previous, is_patch=False)
        draft.saved_servers.append(ServerSaved(name, previous, spec, plan))
        if plan:
            notices = warnings_about(spec, plan, self.secrets, is_saved=True)
            warnings += [f"servers.{name}: {notice.text}" for notice in notices]

    async def _set_aside_old_homes(self, draft: _Draft) -> None:
        """An earlier agent of a new one's name may have been removed on a full disk, which left its HOMEs in place."""
        snapshot = self.store.snapshot
        new = [
            each.name for each in draft.saved_agents if not (each.previous or snapshot.is_damaged("agent", each.name))
        ]
        if new:
            await self.homes.set_aside_for_all((), new)

    @uncancellable
    async def _commit(self, draft: _Draft) -> Effects:
        tokens = [token.name for token in self.store.snapshot.tokens.values() if token.agent in draft.removed_agents]
        edits: list[Edit] = [*draft.saved_servers, *draft.saved_agents]
        edits += [ServerRemoved(name, was_saved=True) for name in sorted(draft.removed_servers)]
        edits += [AgentRemoved(name) for name in sorted(draft.removed_agents)]

        batch = Batch(
            servers={each.name: each.spec for each in draft.saved_servers},
            agents={each.name: each.spec for each in draft.saved_agents},
            removed_servers=draft.removed_servers,
            removed_agents=draft.removed_agents,
        )
        await self.store.put_batch(batch)
        effects = self.changes.publish(SeveralEdits(tuple(edits)))

        # There may be thousands of each, so others get their turn in between. The tokens open nothing meanwhile.
        for token in tokens:
            closed = self.changes.publish(TokenEnded(token))
            self.monitor.record_change("token_revoked", token=token, connections=closed.count)
            await asyncio.sleep(0)
        for edit in edits:
            self._record(edit)
            await asyncio.sleep(0)
        return effects

    def _record(self, edit: Edit) -> None:
        match edit:
            case ServerSaved():
                self.monitor.record_save(edit.name, edit.previous, edit.spec, edit.plan)
            case ServerRemoved():
                self.unsaved.remove(edit.name)
                self.monitor.record_change("server_removed", server=edit.name)
            case AgentSaved():
                self.agents.record_save(edit)
            case AgentRemoved():
                self.monitor.record_change("agent_removed", agent=edit.name)


def _read_agents(draft: _Draft, snapshot: Snapshot) -> None:
    """Check each agent of the list, unless that has been done and the saved one is still the same."""
    for name, data in (draft.written.agents or {}).items():
        previous = snapshot.agents.get(name)
        checked = draft.checked_agents.get(name)
        if checked and checked.previous is previous:
            continue
        findings = Findings()
        spec = read_agent(name, data, previous, findings)
        change = agent_change(name, previous, spec) if spec and spec is not previous else None
        draft.checked_agents[name] = _CheckedAgent(previous, spec, findings, change)


def _conclude(draft: _Draft, snapshot: Snapshot, *, prune: bool) -> ApplyResult:
    """Finish a draft against what is saved now, and tell what it changes. Raises if the list has any mistake."""
    _read_agents(draft, snapshot)
    if prune and draft.written.agents is not None:
        draft.removed_agents = _names_of("agent", snapshot.agents, snapshot) - draft.written.agents.keys()

    changes = [server_change(each.name, each.previous, each.spec) for each in draft.saved_servers]
    changes += [RecordChange("remove", "server", name) for name in sorted(draft.removed_servers)]
    for name, checked in draft.checked_agents.items():
        draft.findings.extend(checked.findings)
        if checked.spec:
            _check_servers_of(name, checked.spec, draft, snapshot)
        if checked.spec and checked.change:
            draft.saved_agents.append(AgentSaved(name, checked.previous, checked.spec))
            changes.append(checked.change)
    changes += _losses_of_unlisted_agents(draft, snapshot)
    changes += [RecordChange("remove", "agent", name) for name in sorted(draft.removed_agents)]

    if draft.findings.mistakes:
        raise _mistakes_error(draft.findings)
    return ApplyResult(changes, draft.findings.warnings, digest_of(changes))


def _check_servers_of(name: str, agent: AgentSpec, draft: _Draft, snapshot: Snapshot) -> None:
    """Check an agent's bindings against the servers as they will be."""
    listed = draft.written.servers or {}
    mistakes = draft.findings.mistakes
    for server, binding in agent.servers.items():
        spec = draft.specs.get(server) if server in listed else snapshot.servers.get(server)
        if server in draft.removed_servers:
            mistakes.append(f"agents.{name}: it has the server {server!r}, which is not in the list and is to go.")
        elif spec:
            try:
                check_binding(server, binding, spec)
            except BoxdError as error:
                draft.findings.add_mistake(f"agents.{name}", error)
        elif server not in listed and not snapshot.is_damaged("server", server):
            mistakes.append(f"agents.{name}: it has the server {server!r}, which is neither in the list nor saved.")


def _losses_of_unlisted_agents(draft: _Draft, snapshot: Snapshot) -> list[RecordChange]:
    """An agent that the list says nothing about still loses a server that is removed, with its keys for it."""
    changes = []
    for name, agent in snapshot.agents.items():
        lost = [server for server in agent.servers if server in draft.removed_servers]
        if lost and name not in draft.checked_agents and name not in draft.removed_agents:
            fields = tuple(FieldChange(f"servers.{server}", {}, None) for server in lost)
            changes.append(RecordChange("change", "agent", name, fields))
    return changes


def _names_of(kind: ListedKind, sound: Mapping[str, object], snapshot: Snapshot) -> set[str]:
    return {*sound, *(record.name for record in snapshot.damaged if record.kind == kind)}


def _mistakes_error(findings: Findings) -> InvalidSpecError:
    count = len(findings.mistakes)
    lines = [f"The list has {count} {'mistake' if count == 1 else 'mistakes'}:", *_indented(findings.mistakes)]
    # They name the secrets that are not set yet, which whoever fills an empty daemon needs to know too.
    if findings.warnings:
        lines += ["And these warnings:", *_indented(findings.warnings)]
    advice = _HOW_TO_GIVE_A_KEY if findings.lacks_keys else ""
    return InvalidSpecError("\n".join(lines), f"{advice}Nothing was changed.")


def _indented(lines: Collection[str]) -> list[str]:
    return [f"  {line}" for line in lines]
