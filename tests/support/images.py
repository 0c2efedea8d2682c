"""The images that the tests run on. All are made from Debian packages, so no image registry is needed."""

import contextlib
import fcntl
import io
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.harness import BASE_IMAGE, REPOSITORY, Daemon, engine

# Like python:3.11-slim: Python and pip, and neither uv, Node nor git.
PYTHON_IMAGE = "boxd-test-python"
# The same without a library that uv needs, which is how things stand on Alpine.
PIP_ONLY_IMAGE = "boxd-test-pip-only"
SYSTEMD_IMAGE = "boxd-test-systemd"


def exists(tag):
    with contextlib.closing(engine()) as client:
        return bool(client.images.list(tag))


def derive(tag, instructions):
    with contextlib.closing(engine()) as client:
        dockerfile = io.BytesIO(f"FROM {PYTHON_IMAGE}\n{instructions}\n".encode())
        client.images.build(fileobj=dockerfile, tag=tag, rm=True, forcerm=True)
    return tag


def _from_debian(tag, *args):
    if not exists(tag):
        subprocess.run([REPOSITORY / "images/debian-base", tag, *args], check=True)


@contextlib.contextmanager
def _lock(name):
    """Keeps two workers from making the same images."""
    with open(f"{tempfile.gettempdir()}/boxd-test-{name}-{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make_systemd_image():
    with _lock("systemd-image"):
        _from_debian(SYSTEMD_IMAGE, "bookworm", "systemd,dbus,dbus-user-session,python3,bubblewrap,libseccomp2,procps")


def make_all():
    """Makes the images that sandboxes run on."""

    def default():
        _from_debian(BASE_IMAGE)
        daemon = Daemon(Path(folder)).start()
        try:
            daemon.prepare(daemon.add({"command": "true"}))  # The first use builds it.
        finally:
            daemon.stop()

    def python():
        _from_debian(PYTHON_IMAGE, "bookworm", "python3,python3-venv,python3-pip")
        derive(PIP_ONLY_IMAGE, "RUN rm /usr/lib/*/libgcc_s.so.1")

    with _lock("images"), tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for done in [pool.submit(make) for make in (default, python)]:
            done.result()


if __name__ == "__main__":
    make_all()
