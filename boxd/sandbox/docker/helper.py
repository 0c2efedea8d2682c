"""Runs the gate's helper beside a session, in a container of its own that shares only the session's network.

That container has privileges over the network, so nothing of the session's image is in it. Its own image is empty,
and it runs a copy of the daemon's Python.
"""

import _socket
import contextlib
import encodings
import fcntl
import io
import os
import shutil
import sys
import tarfile
import threading
from pathlib import Path

import docker

from boxd.sandbox import files
from boxd.sandbox.docker import kit
from boxd.sandbox.docker.container import HOME_LABEL, bind
from boxd.sandbox.docker.engine import Engine
from boxd.sandbox.lines import last_words
from boxd.tasks import in_thread, to_the_end

_IMAGE = "boxd-empty"
_KIT = "/kit"


class Helper:
    def __init__(self, engine: Engine, directory: Path, home_id: str) -> None:
        self._engine = engine
        self._directory = directory
        self._home_id = home_id
        self._lock = threading.Lock()

    async def run(self, container: str, directory: Path, arguments: list[str]) -> str:
        await in_thread(self._engine.call_blocking, self._provide)
        name = f"{container}-gate"
        config = {
            "Image": _IMAGE,
            "Entrypoint": [f"{_KIT}/loader", "--library-path", _KIT, f"{_KIT}/python", "-SBPXutf8", "-c", *arguments],
            "Env": [f"PYTHONHOME={_KIT}", f"PYTHONPATH={_KIT}/modules"],
            "WorkingDir": "/gate",
            "Labels": {HOME_LABEL: self._home_id},
            "HostConfig": {
                "AutoRemove": True,
                "CapDrop": ["ALL"],
                "CapAdd": ["NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW"],
                "SecurityOpt": ["no-new-privileges"],
                "ReadonlyRootfs": True,
                "NetworkMode": f"container:{container}",
                "LogConfig": {"Type": "none"},
                "Mounts": [bind(self._directory, _KIT, writable=False), bind(directory, "/gate", writable=False)],
            },
        }
        try:
            await self._engine.call(lambda api: api.create_container_from_config(config, name))
            output = await self._engine.attach(f"/containers/{name}/attach?stream=1&stdout=1&stderr=1")
            with contextlib.closing(output):
                await self._engine.call(lambda api: api.start(name))
                return await last_words(output)
        except BaseException:
            await to_the_end(self._engine.discard(name))
            raise

    def _provide(self, api: docker.APIClient) -> None:
        with self._lock:
            if not api.images(_IMAGE, quiet=True):
                with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
                    archive.addfile(tarfile.TarInfo("empty"))
                api.import_image_from_data(content.getvalue(), _IMAGE)
            if not self._directory.exists():
                draft = self._directory.with_suffix(".draft")
                files.remove(draft)
                _copy_python(draft)
                draft.rename(self._directory)


def _copy_python(directory: Path) -> None:
    """The interpreter, what it needs to start, and the helper's imports, where those are not built in."""
    extensions = [Path(file) for module in (_socket, fcntl) if (file := getattr(module, "__file__", None))]
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    (directory / "modules/encodings").mkdir(parents=True)
    kit.copy_into(directory, {"python": python} | kit.libraries([python, *map(str, extensions)]))
    kit.copy_into(directory / "modules", {path.name: str(path) for path in extensions})
    for name in ("__init__.py", "aliases.py", "utf_8.py"):
        shutil.copyfile(Path(encodings.__file__).with_name(name), directory / "modules/encodings" / name)
