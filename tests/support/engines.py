"""A second engine that a test may stop. It has network and mount namespaces of its own, and leaves the host's alone."""

import contextlib
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import docker
import psutil

from tests.support.harness import PATIENCE_SEC, engine, eventually

# Of its socket.
GROUP = 4242
# With a /run of its own it finds no containerd of the host's, and with a /var/lib it may have a folder there.
_START = """
set -e
mount -t tmpfs tmpfs /var/lib
while [ "$1" != -- ]; do mkdir -p "$2"; mount --bind "$1" "$2"; shift 2; done
shift
exec dockerd --bridge=none --iptables=false "$@"
"""


class OwnEngine:
    def __init__(self, image, seen_at=None):
        """It is given a copy of `image`. `seen_at` maps folders to the paths at which it is to see them."""
        self._folder = Path(tempfile.mkdtemp(prefix="boxd-engine.", dir="/var/tmp"))
        (run := self._folder / "run").mkdir()
        (self._folder / "daemon.json").write_text("{}")
        self._binds = [word for pair in {run: "/run", **(seen_at or {})}.items() for word in pair]
        self.socket = run / "docker.sock"
        self.url = f"unix://{self.socket}"
        self.start()
        with contextlib.closing(engine()) as usual:
            self.client.images.load(usual.api.get_image(image))

    def start(self):
        options = f"--data-root={self._folder}/data", f"--config-file={self._folder}/daemon.json", f"--group={GROUP}"
        with (self._folder / "log").open("a") as log:
            argv = ["unshare", "--net", "--mount", "sh", "-c", _START, "sh", *self._binds, "--", *options]
            self._process = subprocess.Popen(argv, stdout=log, stderr=log)
        self.client = eventually(self._connect, PATIENCE_SEC)

    def stop(self, number=signal.SIGTERM):
        self.client.close()
        helpers = psutil.Process(self._process.pid).children()
        self._process.send_signal(number)
        self._process.wait(PATIENCE_SEC)
        # A new engine would take a containerd that is still dying for its own.
        eventually(lambda: not any(each.is_running() for each in helpers))

    def close(self):
        if self._process.poll() is not None:
            self.start()  # It clears up after one that was killed.
        self.stop()
        shutil.rmtree(self._folder)

    def _connect(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-1000:]
        with contextlib.suppress(docker.errors.DockerException):
            return docker.DockerClient(self.url, version="auto")
        return None
