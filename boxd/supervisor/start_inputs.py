"""All that a process is started from, so that a warm one can be told from what a start would give now."""

from dataclasses import dataclass, field

from boxd.backends import Image, Images
from boxd.diagnostics import BoxKey
from boxd.errors import BoxdError
from boxd.policy.plan import Plan
from boxd.provision.fingerprint import fingerprint
from boxd.provision.homes import KeptHomes
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.tasks import in_thread


@dataclass(frozen=True)
class StartInputs:
    """All that a process is started from. The plan has the spec, the secrets, the policy and the mounts' inodes."""

    plan: Plan
    # The most time that its profile gives a start which waits for a login. Plans that differ only in this are equal.
    longest_start_sec: float
    image: Image | None
    # The fingerprint of the project's files.
    files: int
    # A process may write its HOME as it starts, so a difference here does not by itself outdate it.
    home_files: int | None = field(compare=False)

    def has_the_same_home_files(self, other: "StartInputs") -> bool:
        """Whether the kept HOME is known to have had the same files both times."""
        return self.home_files is not None and self.home_files == other.home_files


class StartInputsReader:
    """Finds out what a saved server would be started from now."""

    def __init__(self, servers: Servers, secrets: Secrets, images: Images, homes: KeptHomes) -> None:
        self._servers = servers
        self._secrets = secrets
        self._images = images
        self._homes = homes

    async def read(self, name: str) -> StartInputs | None:
        """None if the server is remote, if its start would be refused, or if its files are being written."""
        try:
            spec = self._servers.get(name)
            plan = await self._servers.plan(name, spec, self._secrets.values_for(spec))
            if not isinstance(plan, Plan):
                return None
            image = await self._images.find(plan)
            files = await in_thread(fingerprint, plan)
            home_files = await self._home_fingerprint(name, plan)
        except BoxdError:
            return None
        if files is None:
            return None
        return StartInputs(plan, plan.ceilings[BoxKey.STARTUP_TIMEOUT_SEC], image, files, home_files)

    async def have_files_changed(self, name: str, inputs: StartInputs) -> bool:
        """Whether a server's project or its kept HOME has been written since these inputs were read."""
        if await in_thread(fingerprint, inputs.plan) != inputs.files:
            return True
        return await self._home_fingerprint(name, inputs.plan) != inputs.home_files

    async def _home_fingerprint(self, name: str, plan: Plan) -> int | None:
        return await self._homes.fingerprint_of_saved(name) if plan.persist else 0
