"""The servers that a daemon knows: the saved ones, and those that last only while a client uses them."""

import asyncio
import secrets
import shlex
from collections.abc import Callable
from pathlib import Path

from boxd.errors import CapacityError, ConflictError, InvalidSpecError, NotFoundError
from boxd.policy.plan import Plan
from boxd.policy.planner import make_plan
from boxd.spec.config import Config
from boxd.spec.server import ServerSpec, check_name, merge_patch, parse_spec, unwrap
from boxd.store import Store
from boxd.tasks import in_thread

MAX_UNSAVED = 1000


class Servers:
    def __init__(self, store: Store, config: Callable[[], Config], own_files: list[Path]) -> None:
        self._store = store
        self._config = config
        self._own_files = own_files
        self._unsaved: dict[str, ServerSpec] = {}
        self._writing = asyncio.Lock()

    def saved(self) -> dict[str, ServerSpec]:
        return self._store.servers()

    def is_saved(self, name: str) -> bool:
        return name not in self._unsaved

    def get(self, name: str) -> ServerSpec:
        spec = self._unsaved.get(name) or self._store.server(name)
        if spec is None:
            raise NotFoundError(
                f"There is no server named {name!r}.", "`boxd ls` lists them, and `boxd add` saves one."
            )
        return spec

    async def plan(self, name: str, spec: ServerSpec) -> Plan:
        return await in_thread(make_plan, name, spec, self._config(), self._own_files)

    async def save(self, name: str, data: object, *, patch: bool, only_new: bool) -> tuple[ServerSpec | None, Plan]:
        """Check a spec, or a merge patch of one, and store it. Gives what was stored before, and the new plan."""
        check_name(name)
        async with self._writing:
            previous = self.get(name) if patch else self._store.server(name)
            if not self.is_saved(name) or (previous and only_new):
                raise ConflictError(
                    f"There is already a server named {name!r}.",
                    f"Choose another name, or change it with `boxd edit {shlex.quote(name)}`.",
                )
            if patch and previous:
                data = merge_patch(previous.stored(), unwrap(data))
            spec = parse_spec(data, previous)
            plan = await self.plan(name, spec)
            self._store.put_server(name, spec)
        return previous, plan

    async def add_unsaved(self, data: object) -> Plan:
        name = f"unsaved-{secrets.token_hex(6)}"
        spec = parse_spec(data)
        plan = await self.plan(name, spec)
        if plan.persist:
            raise InvalidSpecError(
                "box.persist: a kept HOME needs a lasting name.", "Save the server, and use its name."
            )
        if len(self._unsaved) >= MAX_UNSAVED:
            raise CapacityError(f"There are {MAX_UNSAVED} unsaved servers.", "Connect to those, or save the server.")
        self._unsaved[name] = spec
        return plan

    async def remove(self, name: str) -> None:
        async with self._writing:
            self.get(name)
            self.forget_unsaved(name)
            self._store.remove_server(name)

    def forget_unsaved(self, name: str) -> None:
        self._unsaved.pop(name, None)
