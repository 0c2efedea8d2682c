"""Assembles the daemon and runs it until it is told to stop."""

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import uvloop

from boxd.backends.choice import choose_backend
from boxd.daemon.notify import Notifier
from boxd.daemon.output import start_logging
from boxd.daemon.policy import Policy
from boxd.daemon.running import RunningDaemon, StopSignals
from boxd.daemon.wiring import wire
from boxd.errors import ConflictError, DiskFullError, InvalidConfigError, is_disk_full
from boxd.model.home import Home
from boxd.store import Store

# Nearly all of them wait on the engine or the disk.
_THREADS = 64


def serve(home: Home, on_ready: Callable[[], None] | None = None) -> None:
    """With `on_ready` this is a personal daemon: it tells who started it, and exits when it is no longer wanted."""
    policy = Policy(home)
    start_logging(policy, home.socket.with_name("daemon.log") if on_ready else None)
    # Sandboxes read the daemon's trees as other users. The state directory is what keeps the host's users out.
    os.umask(0o022)
    _stop_passing_on_signal_settings()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        with _claim(home), contextlib.closing(Store(home.state / "boxd.db")) as store:
            uvloop.run(_run(home, policy, store, on_ready))
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError() from None
        raise


def _stop_passing_on_signal_settings() -> None:
    """A child inherits a signal that is ignored or blocked, as under nohup, but not a handler."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@contextlib.contextmanager
def _claim(home: Home) -> Iterator[None]:
    """One daemon to a home."""
    try:
        home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.state.chmod(0o700)
        lock = (home.state / "lock").open("w")
    except OSError as error:
        raise InvalidConfigError(
            f"Cannot keep state in {home.state}: {error.strerror}.", "Set BOXD_HOME to a directory that you own."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"A daemon is already running at {home.socket}.", "Use that one, or stop it with `boxd shutdown`."
            ) from None
        try:
            yield
        finally:
            home.socket.unlink(missing_ok=True)


async def _run(home: Home, policy: Policy, store: Store, on_ready: Callable[[], None] | None) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    signals = StopSignals()
    signals.install()
    with contextlib.closing(Notifier()) as notifier:
        parts = wire(home, store, await choose_backend(home, policy), policy)
        await RunningDaemon(home, policy, parts, notifier, signals).run(on_ready)
