"""The servers that a daemon knows: the saved ones, and those that last only while a client uses them."""

import asyncio
import secrets
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from boxd.backends.choice import Choice
from boxd.errors import CapacityError, ConflictError, InvalidSpecError, NotFoundError
from boxd.model.config import Config
from boxd.model.raw import check_name, merge_patch, unwrap
from boxd.model.server import ServerSpec, parse_spec
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Plan, RemotePlan
from boxd.policy.planner import make_plan, path_policy
from boxd.policy.remote import make_remote_plan
from boxd.provision import home_names
from boxd.provision.home_names import HomeName, Origin
from boxd.store import Store
from boxd.tasks import in_thread
from boxd.telemetry.logs import UNSAVED_PREFIX

MAX_UNSAVED = 1000


@dataclass(frozen=True)
class _Unsaved:
    spec: ServerSpec
    label: str | None
    # None if it is to keep no HOME, whatever its plan says.
    home: HomeName | None


class Servers:
    """An unsaved server has a generated name, and may have a label: the name of its log and of its kept HOME.

    Where no saved server has that name, it also stands for the last spec that was given with the label.
    """

    def __init__(self, store: Store, config: Callable[[], Config], choice: Choice) -> None:
        self._store = store
        self._config = config
        self._choice = choice
        self._unsaved: dict[str, _Unsaved] = {}
        self._labelled: dict[str, _Unsaved] = {}
        self._writing = asyncio.Lock()

    @property
    def any_unsaved(self) -> bool:
        return bool(self._unsaved)

    def saved(self) -> dict[str, ServerSpec]:
        return self._store.servers()

    def saved_spec(self, name: str) -> ServerSpec | None:
        return self._store.server(name)

    def is_saved(self, name: str) -> bool:
        return name not in self._unsaved and (name not in self._labelled or self._store.server(name) is not None)

    def label(self, name: str) -> str:
        """What people know the server as."""
        return (self._unsaved[name].label if name in self._unsaved else None) or name

    def home_name(self, name: str) -> HomeName | None:
        unsaved = self._find_unsaved(name)
        return unsaved.home if unsaved else home_names.for_saved(name)

    def get(self, name: str) -> ServerSpec:
        unsaved = self._find_unsaved(name)
        spec = unsaved.spec if unsaved else self._store.server(name)
        if spec is None:
            raise NotFoundError(
                f"There is no server named {name!r}.",
                "`boxd ls` lists them, and `boxd add` saves one. One from `boxd run --name` is known once it has run.",
            )
        return spec

    async def plan(self, name: str, spec: ServerSpec, secrets: Mapping[str, str] | None = None) -> Plan | RemotePlan:
        """Under the policy that is in force when this returns."""
        if spec.url:
            return make_remote_plan(name, spec, self._config(), secrets)
        while True:
            config, abilities = self._config(), self._choice.backend.abilities
            plan = await in_thread(make_plan, name, spec, config, self._choice.own_files, abilities, secrets)
            if config is self._config():
                return plan

    def paths(self) -> PathPolicy:
        """This reads the file system."""
        return path_policy(self._config(), self._choice.own_files)

    async def save(
        self, name: str, data: object, *, patch: bool, only_new: bool
    ) -> tuple[ServerSpec | None, Plan | RemotePlan]:
        """Check a spec, or a merge patch of one, and store it. Gives what was stored before, and the new plan."""
        check_name(name)
        async with self._writing:
            previous = self.get(name) if patch else self._store.server(name)
            if patch and not self.is_saved(name):
                raise ConflictError(f"The server {name!r} is not saved.", "Change the command that runs it instead.")
            if name in self._unsaved or (previous and only_new):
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

    async def add_unsaved(
        self, data: object, label: str | None, origin: Origin | None
    ) -> tuple[str, Plan | RemotePlan]:
        name, label = f"{UNSAVED_PREFIX}{secrets.token_hex(6)}", label and check_name(label)
        spec = parse_spec(data)
        if origin:
            spec = spec.called_with(origin.env)
        if spec.warm:
            raise InvalidSpecError(
                "warm: a server that is not saved is gone after its client, so nothing can wait for the next.",
                "Save it with `boxd add NAME --warm N`, and use it by that name.",
            )
        plan = await self.plan(label or name, spec)
        if len(self._unsaved) >= MAX_UNSAVED:
            raise CapacityError(f"There are {MAX_UNSAVED} unsaved servers.", "Connect to those, or save the server.")
        home = home_names.for_unsaved(label, spec, plan, origin) if origin and isinstance(plan, Plan) else None
        unsaved = _Unsaved(spec, label, home)
        self._unsaved[name] = unsaved
        if label:
            self._labelled.pop(label, None)
            self._labelled = dict([*self._labelled.items(), (label, unsaved)][-MAX_UNSAVED:])
        return name, plan

    async def remove(self, name: str) -> None:
        async with self._writing:
            self.forget_unsaved(name)
            self._labelled.pop(name, None)
            self._store.remove_server(name)

    def forget_unsaved(self, name: str) -> bool:
        return self._unsaved.pop(name, None) is not None

    def _find_unsaved(self, name: str) -> _Unsaved | None:
        return None if self.is_saved(name) else self._unsaved.get(name) or self._labelled[name]
