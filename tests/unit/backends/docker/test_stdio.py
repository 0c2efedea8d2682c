"""The daemon's ends of the FIFOs that carry a process's stdio."""

import asyncio
import io
import os

import uvloop

from boxd.backends.docker.stdio import FifoStdio


def test_each_descriptor_is_closed_exactly_once(tmp_path, monkeypatch):
    """A second close would hit whatever another thread had opened meanwhile."""
    second_closes = []

    class Watched(io.FileIO):
        def close(self):
            try:
                super().close()
            except OSError as error:
                second_closes.append(error)

    def held():
        paths = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return [path for path in paths if path.startswith(str(tmp_path))]

    async def use():
        fifos = FifoStdio(tmp_path)
        with open(tmp_path / "stdin"), open(tmp_path / "stdout", "w"), open(tmp_path / "stderr", "w"):
            await fifos.connect(None)
            assert len(held()) == 2 * 3
        fifos.close()
        await asyncio.sleep(0.05)

    for name in ("stdin", "stdout", "stderr"):
        os.mkfifo(tmp_path / name)
    monkeypatch.setattr(io, "FileIO", Watched)
    uvloop.run(use())
    assert (second_closes, held()) == ([], [])
