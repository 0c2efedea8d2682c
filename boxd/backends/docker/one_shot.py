"""Runs short-lived containers, in which boxd does a job that needs privileges.

Such a container is made from an empty image, and its program is mounted from the host. So no image's code ever gets
those privileges.
"""

import contextlib
import io
import tarfile
import threading
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import docker

from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.container_config import HELPER_LABEL, HOME_LABEL, BindMount, ContainerConfig
from boxd.backends.docker.engine import Engine
from boxd.tasks import run_uncancelled
from boxd.telemetry.lines import last_words

_EMPTY_IMAGE = "boxd-empty"
# This keeps two threads from both importing the empty image.
_empty_image_lock = threading.Lock()


@dataclass(frozen=True)
class OneShot:
    """The description of a container that runs one program as root, and is then removed."""

    name: str
    argv: Sequence[str]
    # It has these capabilities and no others. They are named without the prefix CAP_.
    capabilities: Sequence[str]
    # These must bring in the program, since the image has nothing.
    mounts: Sequence[BindMount]
    # Each entry has the form NAME=VALUE.
    env: Sequence[str] = ()
    working_directory: str = "/"
    # With "container:NAME", it joins the network of that container.
    network_mode: str = "none"
    # With "container:NAME", it sees the processes of that container. By default it sees only its own.
    pid_mode: str = ""
    # With "host", it sees cgroups by the paths that the host does.
    cgroup_namespace_mode: str = ""
    # Whether the program stays to serve the daemon. It gets a stdin, and must exit when that ends.
    takes_orders: bool = False


def one_shot_config(job: OneShot, home_id: str) -> ContainerConfig:
    """Build the settings of a one-shot container, in the form that the engine's API takes."""
    return {
        "Image": _EMPTY_IMAGE,
        "Entrypoint": list(job.argv),
        "Env": list(job.env),
        "WorkingDir": job.working_directory,
        "OpenStdin": job.takes_orders,
        "StdinOnce": job.takes_orders,
        "Labels": {HELPER_LABEL if job.takes_orders else HOME_LABEL: home_id},
        "HostConfig": {
            "AutoRemove": True,
            "CapDrop": ["ALL"],
            "CapAdd": list(job.capabilities),
            "SecurityOpt": ["no-new-privileges"],
            "ReadonlyRootfs": True,
            "NetworkMode": job.network_mode,
            "PidMode": job.pid_mode,
            "CgroupnsMode": job.cgroup_namespace_mode,
            "LogConfig": {"Type": "none"},
            "Mounts": list(job.mounts),
        },
    }


class OneShotRunner:
    """Runs one-shot containers on an engine, and labels them as those of the daemon whose home has `home_id`."""

    def __init__(self, engine: Engine, home_id: str) -> None:
        self._engine = engine
        self._home_id = home_id

    async def run(self, job: OneShot) -> str:
        """Run a container to its end, and return the last part of what it printed."""
        async with self.start(job) as stream:
            return await last_words(stream)

    @contextlib.asynccontextmanager
    async def start(self, job: OneShot) -> AsyncIterator[AttachedStream]:
        """Start a container, and give the block its output, which the block should read to the end.

        The container removes itself when its program exits. If the block fails or is cancelled, it is removed at once.
        """
        config = one_shot_config(job, self._home_id)
        await self._engine.call(_ensure_empty_image)
        try:
            await self._engine.call(lambda api: api.create_container_from_config(config, job.name))
            # The engine keeps no log of it, so the stream is attached before the program can print anything.
            streams = f"stream=1&stdin={int(job.takes_orders)}&stdout=1&stderr=1"
            stream = await self._engine.attach(f"/containers/{job.name}/attach?{streams}")
            with contextlib.closing(stream):
                await self._engine.call(lambda api: api.start(job.name))
                yield stream
            if job.takes_orders:
                await self._engine.try_to_remove(job.name)
        except BaseException:
            await run_uncancelled(self._engine.try_to_remove(job.name))
            raise


def _ensure_empty_image(api: docker.APIClient) -> None:
    """Import an image that has only one empty file, unless the engine has it already. This blocks."""
    with _empty_image_lock:
        if api.images(_EMPTY_IMAGE, quiet=True):
            return
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("empty"))
        api.import_image_from_data(content.getvalue(), _EMPTY_IMAGE)
