"""Fetches lists from processes in the background, so that a fetch goes on when whoever wanted it stops waiting."""

import asyncio
import contextlib
import json
import math
import os
import shlex
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field

from boxd import clock
from boxd.catalog.contents import ListContents
from boxd.catalog.instructions import instructions_in
from boxd.catalog.kinds import INSTRUCTIONS, KEPT_KINDS, TOOLS, ListKind
from boxd.catalog.list_cache import ListCache, Listing, ListKey
from boxd.catalog.list_reader import read_list
from boxd.catalog.list_starts import ListStart, ListStarts
from boxd.catalog.pacing import Pace
from boxd.errors import BoxdError, StoppedError
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.relay.connector import Connector
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_process import SharedKey
from boxd.relay.tool_guard import ToolGuard
from boxd.tasks import Tasks

# How long a failure is reported before the server is tried again.
_FAILURE_SEC = 10
# Servers are started for their lists a few at a time.
_STARTS_AT_ONCE = max(4, 2 * (os.cpu_count() or 1))
# A list that changes while it is read is read again. A server can claim that for ever, so there is a bound.
_MAX_READS = 3


@dataclass(eq=False)
class Fetch:
    """One attempt to get a list, which all who want that list share."""

    key: ListKey
    # Where the list is kept afterwards.
    kept_key: SharedKey
    # Whether the attempt before it took longer to fail than a listing is willing to wait.
    follows_a_slow_failure: bool
    # Set if the server is started for it.
    start: ListStart | None
    began_at: float = field(default_factory=clock.now)
    ended_at: float = math.inf
    # Set if the list has changed since the reading of it began.
    is_outdated: bool = False
    # Set if the server has been edited since then, so that what its process says must not be kept.
    is_superseded: bool = False
    task: asyncio.Task[Listing] = field(init=False)

    @property
    def is_running(self) -> bool:
        return not self.task.done()

    def note_end(self, task: asyncio.Task[Listing]) -> None:
        self.ended_at = clock.now()


class ListFetcher:
    """Runs at most one fetch for each list, and puts the results into the cache."""

    def __init__(self, config: Callable[[], Config], connector: Connector, cache: ListCache) -> None:
        self._config = config
        self._connector = connector
        self._cache = cache
        # Those that run, and those that have failed. One that succeeds removes itself.
        self._fetches: dict[ListKey, Fetch] = {}
        self._tasks = Tasks()
        self._starts = ListStarts(config, _STARTS_AT_ONCE, self._tasks)

    def from_running(self, key: ListKey, kept_key: SharedKey, *, retry_at_once: bool) -> Fetch:
        """Have a process that runs asked for a list. A recent failure is given instead, unless `retry_at_once`."""
        fetch = self._current_fetch(key)
        if fetch and (fetch.is_running or not retry_at_once):
            return fetch
        return self._start(key, kept_key, starts_the_server=False)

    def from_stopped(self, kept_key: SharedKey, kind: ListKind, caller: Caller) -> Fetch:
        """Have a server started, in the caller's turn, for a list to keep. A recent failure is given instead."""
        key = ListKey(kept_key, kind)
        fetch = self._current_fetch(key) or self._start(key, kept_key, starts_the_server=True)
        if fetch.start and fetch.is_running:
            self._starts.want(fetch.start, caller.tenant, self._cache.start_limit(caller.agent))
        return fetch

    def cancel(self, servers: Collection[str], agent: str | None) -> None:
        """Cancel the fetches of these servers' lists, for one agent or for all, and forget their failures."""
        for fetch in self._matching(servers, agent):
            del self._fetches[fetch.key]
            fetch.task.cancel()

    def cancel_for_agents(self, affected: Mapping[str, Container[str]]) -> None:
        """Like `cancel`, for each of these agents' own fetches of those servers' lists."""
        for key, fetch in list(self._fetches.items()):
            if key.shared_key.agent and key.shared_key.server in affected.get(key.shared_key.agent, ()):
                del self._fetches[key]
                fetch.task.cancel()

    def outdate(self, servers: Collection[str], agent: str | None) -> None:
        """Have the running fetches of these servers' lists read them again, for one agent or for all."""
        for fetch in self._matching(servers, agent):
            fetch.is_outdated = True
            fetch.is_superseded = True

    def outdate_list(self, key: ListKey) -> None:
        """Have that one list read again, if it is being read."""
        if key in self._fetches:
            self._fetches[key].is_outdated = True

    def forget_failures(self, servers: Collection[str], agent: str | None) -> None:
        """Let these servers be tried again at once, for one agent or for all."""
        for fetch in self._matching(servers, agent):
            if not fetch.is_running:
                del self._fetches[fetch.key]

    async def close(self) -> None:
        await self._tasks.close()

    def _matching(self, servers: Collection[str], agent: str | None) -> list[Fetch]:
        return [fetch for key, fetch in self._fetches.items() if key.shared_key.is_for(servers, agent)]

    def _current_fetch(self, key: ListKey) -> Fetch | None:
        """The fetch of that list which is running, or which has failed only a moment ago."""
        fetch = self._fetches.get(key)
        if fetch is None or clock.now() > fetch.ended_at + _FAILURE_SEC:
            return None
        return fetch

    def _start(self, key: ListKey, kept_key: SharedKey, *, starts_the_server: bool) -> Fetch:
        failed = self._fetches.get(key)
        failing_took_sec = failed.ended_at - failed.began_at if failed else 0
        follows_a_slow_failure = failing_took_sec > self._config().limits.list_wait_sec
        start = self._starts.join(kept_key) if starts_the_server else None
        fetch = Fetch(key, kept_key, follows_a_slow_failure, start)

        fetch.task = self._tasks.spawn(self._run(fetch))
        fetch.task.add_done_callback(fetch.note_end)
        if start:
            fetch.task.add_done_callback(lambda _: self._starts.leave(start))
        self._fetches[key] = fetch
        return fetch

    async def _run(self, fetch: Fetch) -> Listing:
        if fetch.start:
            await fetch.start.may_begin.wait()

        with contextlib.ExitStack() as joined:
            for reads_left in reversed(range(_MAX_READS)):
                fetch.is_outdated = False
                fetch.is_superseded = False
                try:
                    # After an edit, this waits for the process that follows the one that was asked before.
                    client = await self._join(fetch, joined)
                    listing = await self._read(client, fetch.key.kind)
                except BoxdError:
                    if fetch.is_superseded and reads_left:
                        continue
                    raise
                if not fetch.is_outdated:
                    break

            if fetch.is_superseded:
                raise changed_while_listed_error()
            self._cache.add(client.shared, fetch.key.kind, listing, fetch.kept_key)
            if fetch.key.kind is TOOLS and client.shared.is_running:
                # Whoever has reviewed a process's tools has then seen its instructions too.
                self._cache.add(client.shared, INSTRUCTIONS, await self._read(client, INSTRUCTIONS), fetch.kept_key)

        del self._fetches[fetch.key]
        return listing

    async def _join(self, fetch: Fetch, joined: contextlib.ExitStack) -> SharedClient:
        """Be a client of the list's process until `joined` is closed, and wait until that process runs."""
        shared_key = fetch.key.shared_key
        sharing = self._connector.share(shared_key.server, admin_caller_for(shared_key), lists_only=True)
        client = joined.enter_context(sharing)
        await client.wait_until_ready()

        if fetch.start:
            fetch.start.process = client.shared.process
            self._fetch_the_other_lists(fetch)
        # The process stops when its last client leaves, so the other fetches must get to join it first.
        await asyncio.sleep(0)
        return client

    def _fetch_the_other_lists(self, fetch: Fetch) -> None:
        """Get all of a server's missing lists while it runs. Otherwise each would take a start of its own."""
        for kind in KEPT_KINDS:
            key = ListKey(fetch.key.shared_key, kind)
            if not self._cache.kept(fetch.kept_key, kind) and key not in self._fetches:
                self._start(key, fetch.kept_key, starts_the_server=True)

    async def _read(self, client: SharedClient, kind: ListKind) -> Listing:
        server = client.shared.key.server
        process = client.shared.process
        guard = client.shared.guard
        text = await self._read_instructions(client) if kind is INSTRUCTIONS else await read_list(client, kind)
        contents = self._cache.contents(server, kind, text)

        if guard and kind is TOOLS:
            # The last page may have named a next one that was not followed, so the guard cannot tell the list's end.
            guard.end_list()
            contents = self._cache.contents(server, kind, contents.text, await _allowed_by(guard, contents))

        return Listing(
            contents,
            source=process.version.source if process else None,
            process_id=process.id if process else None,
            fetched_at=clock.now(),
        )

    async def _read_instructions(self, client: SharedClient) -> str:
        text = instructions_in(await client.wait_until_ready())
        process = client.shared.process
        if process and client.shared.guard:
            server = client.shared.key.server
            self._cache.instruction_pins.take_in(server, text, process.version, process.own_agent)
            if not self._cache.instruction_pins.accepts(server, text):
                command = f"boxd trust {shlex.quote(server)}"
                process.progress.log(f"Its instructions have changed, and are held back until `{command}`.")
        return json.dumps([{INSTRUCTIONS.identity: text}] if text else [])


def admin_caller_for(key: SharedKey) -> Caller:
    """A caller whose requests go to the shared process with that key, and whose errors have the server's log."""
    return Caller(admin=True, token=key.token, agent=key.agent)


def changed_while_listed_error() -> StoppedError:
    return StoppedError("The server was changed while it was being listed.", "Ask again.")


async def _allowed_by(guard: ToolGuard, tools: ListContents) -> frozenset[str]:
    pace = Pace()
    allowed = set()
    for name in tools.identities:
        await pace.step()
        if guard.allows(tools.item(name) or {}):
            allowed.add(name)
    return frozenset(allowed)
