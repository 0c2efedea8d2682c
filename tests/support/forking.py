"""Runs `python -m boxd` in a child of `tests.support.fork_server`, which saves the time of the imports."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

FORK_SERVER = Path(__file__).with_name("fork_server.py")
# Python and the C library read these as a process starts, so a forked child cannot be given other values.
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")


def _settings_read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


_SERVERS_ENV = dict(os.environ)


def can_fork(env):
    """Whether a forked child with these variables would behave as a new interpreter does."""
    if os.environ.get("TEST_NEW_INTERPRETERS"):
        return False
    return _settings_read_at_start(env) == _settings_read_at_start(_SERVERS_ENV)


@functools.cache
def _fork_server():
    """The socket that takes requests. The first call starts the server."""
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", FORK_SERVER, str(theirs.fileno())],
            env=_SERVERS_ENV,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )

    @atexit.register
    def stop():
        ours.close()
        server.wait()

    return ours


class ForkedProcess:
    """A running `boxd` command, with the part of `subprocess.Popen`'s interface that the tests use."""

    def __init__(self, args, *, env, cwd, stdin, stdout, stderr):
        self.args = ["boxd", *args]
        self.returncode = None
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            socket.send_fds(_fork_server(), [b"."], [file.fileno() for file in (theirs, stdin, stdout, stderr)])
        self._connection.send({"args": args, "env": env, "cwd": os.path.abspath(cwd)})
        self.pid = self._connection.recv()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._connection.recv()
            self._connection.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(args, *, env, cwd, input="", timeout=None):
    """Like `subprocess.run` with `capture_output` and `text`. The command's stdio is files, and not pipes."""
    with (
        tempfile.TemporaryFile("w+") as stdin,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        stdin.write(input or "")
        stdin.seek(0)
        process = ForkedProcess(args, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())
