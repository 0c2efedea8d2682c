"""All that a process is started from, so that a warm one can be told from what a start would give now."""

from dataclasses import dataclass, field
from pathlib import Path

from boxd.backends import Backend, Image
from boxd.errors import BoxdError
from boxd.policy.plan import Plan
from boxd.provision.fingerprint import fingerprint, home_fingerprint
from boxd.provision.homes import KeptHomes
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.tasks import in_thread


@dataclass(frozen=True)
class StartInputs:
    """All that a process is started from. The plan has the spec, the secrets, the policy and the mounts' inodes."""

    plan: Plan
    image: Image | None
    # The fingerprint of the project's files.
    files: int
    kept_home: Path | None
    # A process may write its HOME as it starts, so a difference here does not by itself outdate it.
    home_files: int | None = field(compare=False)

    def has_the_same_home_files(self, other: "StartInputs") -> bool:
        """Whether the kept HOME is known to have had the same files both times."""
        return self.home_files is not None and self.home_files == other.home_files

    def have_files_changed(self) -> bool:
        """Whether the project or the kept HOME has been written since. This blocks, so call it in a thread."""
        return fingerprint(self.plan) != self.files or home_fingerprint(self.kept_home) != self.home_files


class StartInputsReader:
    """Finds out what a saved server would be started from now."""

    def __init__(self, servers: Servers, secrets: Secrets, backend: Backend, homes: KeptHomes) -> None:
        self._servers = servers
        self._secrets = secrets
        self._backend = backend
        self._homes = homes

    async def read(self, name: str) -> StartInputs | None:
        """None if the server is remote, if its start would be refused, or if its files are being written."""
        try:
            spec = self._servers.get(name)
            plan = await self._servers.plan(name, spec, self._secrets.values_for(spec))
            if not isinstance(plan, Plan):
                return None
            image = await self._backend.find_image(plan)
            home = self._homes.files_of_saved(name) if plan.persist else None
            files = await in_thread(fingerprint, plan)
            home_files = await in_thread(home_fingerprint, home)
        except BoxdError:
            return None
        return None if files is None else StartInputs(plan, image, files, home, home_files)
