"""Short-lived containers in which boxd does a privileged chore. They hold nothing of any image's code."""

import contextlib
import io
import tarfile
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import docker

from boxd.backends.docker.container import HOME_LABEL
from boxd.backends.docker.engine import Engine, Stream
from boxd.tasks import run_uncancelled
from boxd.telemetry.lines import last_words

_EMPTY_IMAGE = "boxd-empty"
_image_lock = threading.Lock()


@dataclass(frozen=True)
class OneShot:
    """One run of a program that the container gets through `mounts`, as root with only `capabilities`."""

    name: str
    argv: Sequence[str]
    capabilities: Sequence[str]
    mounts: Sequence[dict[str, Any]]
    env: Sequence[str] = field(default_factory=list)
    working_directory: str = "/"
    network: str = "none"
    # Like `network`, this can name another container, as "container:NAME".
    pids: str = ""

    async def run(self, engine: Engine, home_id: str) -> str:
        """Gives the end of what it printed."""
        async with self.started(engine, home_id) as output:
            return await last_words(output)

    @contextlib.asynccontextmanager
    async def started(self, engine: Engine, home_id: str) -> AsyncIterator[Stream]:
        await engine.call(_provide_empty_image)
        try:
            await engine.call(lambda api: api.create_container_from_config(self._config(home_id), self.name))
            output = await engine.attach(f"/containers/{self.name}/attach?stream=1&stdout=1&stderr=1")
            with contextlib.closing(output):
                await engine.call(lambda api: api.start(self.name))
                yield output
        except BaseException:
            await run_uncancelled(engine.discard(self.name))
            raise

    def _config(self, home_id: str) -> dict[str, Any]:
        return {
            "Image": _EMPTY_IMAGE,
            "Entrypoint": list(self.argv),
            "Env": list(self.env),
            "WorkingDir": self.working_directory,
            "Labels": {HOME_LABEL: home_id},
            "HostConfig": {
                "AutoRemove": True,
                "CapDrop": ["ALL"],
                "CapAdd": list(self.capabilities),
                "SecurityOpt": ["no-new-privileges"],
                "ReadonlyRootfs": True,
                "NetworkMode": self.network,
                "PidMode": self.pids,
                "LogConfig": {"Type": "none"},
                "Mounts": list(self.mounts),
            },
        }


def _provide_empty_image(api: docker.APIClient) -> None:
    with _image_lock:
        if not api.images(_EMPTY_IMAGE, quiet=True):
            content = io.BytesIO()
            with tarfile.open(fileobj=content, mode="w") as archive:
                archive.addfile(tarfile.TarInfo("empty"))
            api.import_image_from_data(content.getvalue(), _EMPTY_IMAGE)
