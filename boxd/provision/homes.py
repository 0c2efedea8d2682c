"""The HOMEs that servers keep: lending one to a process, and clearing those that are no longer wanted."""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from boxd.backends import HOMES, Backend, Launch, Tree
from boxd.backends.local import files
from boxd.errors import ConflictError
from boxd.model.hints import DataFile
from boxd.policy.plan import SessionPlan, User
from boxd.provision import home_files, home_names
from boxd.provision.home_files import Record
from boxd.provision.home_names import HomeName
from boxd.tasks import in_thread, run_uncancelled

_DAY_SEC = 86400
# Long enough for the processes that an edit has stopped to end.
_OTHER_USER_WAIT_SEC = 15


@dataclass(frozen=True)
class KeptHome:
    """A kept HOME, ready for one process."""

    files: Path
    record: Record
    # The process's session. It is private if the HOME needs that, and then names the user to run as.
    session: SessionPlan

    def given_to(self, launch: Launch, data: DataFile | None) -> Launch:
        env = dict(launch.env)
        if data:
            env[data.variable] = posixpath.join(self.record.path, env.get(data.variable) or data.file)
        launch = replace(launch, env=env, home=self.record.path)
        if self.session.private:
            return replace(launch, trees=(*launch.trees, Tree(self.record.path, (self.files,), writable=True)))
        return replace(launch, uid=self.record.uid)


@dataclass
class _Use:
    """The processes that have one HOME now. They all run as the user who owns its files."""

    user: User
    count: int = 0
    handing_over: asyncio.Lock = field(default_factory=asyncio.Lock)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class KeptHomes:
    """All of a daemon's kept HOMEs."""

    def __init__(self, directory: Path, backend: Backend) -> None:
        self._directory = directory
        self._backend = backend
        self._uses: dict[Path, _Use] = {}
        # Held to find or make a HOME, and to choose those that `gc` removes.
        self._lock = asyncio.Lock()
        directory.mkdir(exist_ok=True)
        home_files.migrate(directory)

    def tree_for_shared_sessions(self, agent: str | None) -> Tree:
        """Every shared session needs it, since a container's mounts are fixed before its later servers are known."""
        folder = home_files.folder_of(self._directory, agent)
        home_files.make_folder(folder)
        return Tree(HOMES, (folder,), writable=True)

    def files_of_saved(self, name: str) -> Path:
        """Where a saved server's HOME is, or will be, when no agent uses it."""
        return home_files.files_of(home_files.folder_of(self._directory, None) / home_names.for_saved(name).id)

    @contextlib.asynccontextmanager
    async def lend(self, name: HomeName, session: SessionPlan) -> AsyncIterator[KeptHome]:
        async with self._lock:
            directory = await in_thread(self._find, name, session.agent)
            record = await in_thread(_open, directory, name, session.agent)
        if not record.fits_a_shared_session:
            session = replace(session, private=True, max_processes=1)
        user = session.user or self._user_for(record)
        async with self._using(directory, user) as use:
            async with use.handing_over:
                await run_uncancelled(self._backend.hand_over(home_files.files_of(directory), user))
            if session.private:
                session = replace(session, user=user)
            else:
                files.admit_only(directory, uids=[record.uid])
            yield KeptHome(home_files.files_of(directory), record, session)

    def set_aside_for_server(self, name: str, *, saved: bool) -> None:
        """A later server of the same name must not inherit the data, and only `collect` deletes it."""
        # A saved server's HOME is still there if its removal was cut short, so removing it again finishes that.
        home_ids = [home_names.for_saved(name).id]
        if not saved:
            home_ids.append(home_names.label_id(name))
        for folder in home_files.all_folders(self._directory):
            for directory in list(folder.iterdir()):
                if directory.name.startswith(tuple(home_ids)):
                    home_files.set_aside(directory, self._directory)

    def set_aside_for_agent(self, agent: str) -> None:
        for directory in list(home_files.folder_of(self._directory, agent).glob("*")):
            home_files.set_aside(directory, self._directory)

    async def collect(self, unsaved_days: int | None) -> list[str]:
        """Delete the HOMEs that were set aside, and tell whose they were.

        A server that is not saved may still be in an editor's file, so its HOME goes only if it is empty, or has not
        been used for `unsaved_days`.
        """
        async with self._lock:
            for directory in self._of_unsaved_servers():
                is_old = unsaved_days is not None and home_files.unused_for_sec(directory) >= unsaved_days * _DAY_SEC
                if directory not in self._uses and (is_old or home_files.is_empty(directory)):
                    home_files.set_aside(directory, self._directory)
        owners = []
        for directory in sorted(self._directory.glob(f"{home_files.SET_ASIDE_PREFIX}*")):
            record = home_files.read_record(directory)
            if os.geteuid() != 0 and home_files.files_of(directory).exists():
                await self._backend.hand_over(home_files.files_of(directory), User(os.geteuid(), os.getegid()))
            owner = record.owner if record else Record.server
            owners.append(f"{owner}, which was empty" if home_files.is_empty(directory) else owner)
            await in_thread(files.remove, directory)
        return owners

    def count_of_unsaved(self) -> int:
        return len(self._of_unsaved_servers())

    def remove_empty_folders(self, mounted_for: Collection[str | None]) -> None:
        """`mounted_for` are the agents who have a session, which must keep the very folder that it mounted."""
        mounted = {home_files.folder_of(self._directory, agent) for agent in mounted_for}
        if not self._lock.locked():
            for folder in set(home_files.all_folders(self._directory)) - mounted:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _of_unsaved_servers(self) -> list[Path]:
        directories = home_files.folder_of(self._directory, None).glob("*")
        return [directory for directory in directories if home_names.is_of_an_unsaved_server(directory.name)]

    def _find(self, name: HomeName, agent: str | None) -> Path:
        folder = home_files.folder_of(self._directory, agent)
        usual = folder / name.id
        if name.claim is None:
            return usual
        own = folder / f"{name.id}-{name.claim}"
        record = home_files.read_record(usual)
        is_anothers = record is not None and record.claim not in (None, name.claim)
        if own.exists() or (is_anothers and not name.overrides_claims):
            return own
        return usual

    def _user_for(self, record: Record) -> User:
        if self._backend.abilities.any_user:
            return User(record.uid, record.uid)
        return User(os.geteuid(), os.getegid())

    @contextlib.asynccontextmanager
    async def _using(self, directory: Path, user: User) -> AsyncIterator[_Use]:
        """Giving the files to another user would take them from under the processes that run."""
        while (use := self._uses.setdefault(directory, _Use(user))).user.uid != user.uid:
            try:
                await asyncio.wait_for(use.ended.wait(), _OTHER_USER_WAIT_SEC)
            except TimeoutError:
                raise ConflictError(
                    f"Its kept HOME is in use by a process that runs as another user (uid {use.user.uid}), "
                    "since the two have different mounts.",
                    "Close that process's client, or give this server a --name of its own, or --no-persist.",
                    phase="session",
                ) from None
        use.count += 1
        try:
            yield use
        finally:
            home_files.note_use(directory)
            use.count -= 1
            if use.count == 0:
                del self._uses[directory]
                use.ended.set()


def _open(directory: Path, name: HomeName, agent: str | None) -> Record:
    """Make the HOME if it is new, and bring its record up to date."""
    stored = home_files.read_record(directory)
    record = stored or home_files.new_record(directory)
    record = replace(record, server=name.server, agent=agent, claim=record.claim or name.claim)
    if record != stored:
        home_files.write_record(directory, record)
    home_files.files_of(directory).mkdir(mode=0o700, exist_ok=True)
    home_files.note_use(directory)
    return record
