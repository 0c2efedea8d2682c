"""A `boxd login` that is running, for a test to answer."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support import forking
from tests.support.harness import PATIENCE_SEC, eventually


class LoginCommand:
    """It has been told to wait by the time that `logging_in` gives it."""

    def __init__(self, process, folder, stdin):
        self.process = process
        self.stdin = stdin
        self._folder = folder

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()

    @property
    def address(self):
        """With --no-browser, it is all that stdout has."""
        (line,) = self.stdout.splitlines()
        return line

    def parameter(self, name):
        return parse_qs(urlsplit(self.address).query)[name][0]

    def paste(self, text):
        print(text, file=self.stdin, flush=True)

    def status(self):
        return self.process.wait(PATIENCE_SEC)


@contextlib.contextmanager
def logging_in(daemon, *args, env=None):
    args = ["login", *map(str, args)]
    read_end, write_end = os.pipe()
    with tempfile.TemporaryDirectory() as name, open(write_end, "w") as typed:
        folder = Path(name)
        with open(read_end) as stdin, open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            options = {"env": daemon.env | (env or {}), "cwd": "/", "stdin": stdin, "stdout": stdout, "stderr": stderr}
            if forking.can_fork(options["env"]):
                process = forking.ForkedProcess(args, **options)
            else:
                process = subprocess.Popen([*daemon.program, *args], **options)
        command = LoginCommand(process, folder, typed)
        try:
            eventually(lambda: "Waiting." in command.stderr or process.poll() is not None, PATIENCE_SEC)
            assert "Waiting." in command.stderr, command.stderr
            yield command
            assert "Traceback" not in command.stderr, command.stderr
        finally:
            process.kill()
            process.wait()
