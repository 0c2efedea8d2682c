"""The daemon as an operating-system process: it takes its home, makes its parts, and serves until it is told to stop.

`serve` is the entry point. wiring.py makes the parts, running.py runs them behind the sockets of listeners.py, and
reconciler.py acts on each change. config_in_force.py holds the config, output.py sets up the log, search_path.py keeps
servers' files off the PATH, notify.py reports to systemd, and idle_exit.py ends a personal daemon.
"""

import asyncio
import contextlib
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TextIO

import uvloop

from boxd.backends.registry import choose_backend
from boxd.daemon.config_in_force import ConfigInForce
from boxd.daemon.notify import Notifier
from boxd.daemon.output import start_logging
from boxd.daemon.running import RunningDaemon, StopSignals
from boxd.daemon.search_path import drop_mount_roots_from_path
from boxd.daemon.wiring import wire
from boxd.errors import ConflictError, DiskFullError, InvalidConfigError, is_disk_full
from boxd.model.home import Home
from boxd.store import Store

# Nearly all threads only wait for the engine or the disk, so there are many more of them than there are cores.
_MAX_THREADS = 64
_SIGNALS_NOT_TO_IGNORE = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)


def serve(home: Home, on_ready: Callable[[], None] | None = None) -> None:
    """Run a daemon in this process, and return when it has stopped.

    With `on_ready` it is a personal daemon, which a client has started. It calls `on_ready` once it is listening, logs
    to a file, and exits when it is no longer used.
    """
    config = ConfigInForce(home)
    log_file = home.socket.with_name("daemon.log") if on_ready else None
    start_logging(config, log_file)

    # Sandboxes read the daemon's trees as other users. It is the state directory that keeps the host's users out.
    os.umask(0o022)
    drop_mount_roots_from_path(config().allowed_mount_roots)
    _reset_inherited_signals()
    _raise_open_file_limit()

    try:
        with _lock_home(home), contextlib.closing(Store(home.state / "boxd.db")) as store:
            uvloop.run(_run(home, config, store, on_ready))
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError() from None
        raise


async def _run(home: Home, config: ConfigInForce, store: Store, on_ready: Callable[[], None] | None) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    signals = StopSignals()
    signals.install()

    with contextlib.closing(Notifier()) as notifier:
        choice = await choose_backend(home, config)
        parts = wire(home, store, choice, config)
        await RunningDaemon(home, config, parts, notifier, signals).run(on_ready)


def _reset_inherited_signals() -> None:
    """Keep the signals that the daemon's parent has ignored or blocked, as nohup does, from being so in sandboxes.

    A child inherits that a signal is ignored or blocked, but it does not inherit a handler. So a handler that does
    nothing takes the place of ignoring.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in _SIGNALS_NOT_TO_IGNORE:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _raise_open_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


@contextlib.contextmanager
def _lock_home(home: Home) -> Iterator[None]:
    """Be the only daemon of a home while the block runs, and remove the home's socket afterwards."""
    with _open_lock_file(home) as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"A daemon is already running at {home.socket}.", "Use that one, or stop it with `boxd shutdown`."
            ) from None

        try:
            yield
        finally:
            home.socket.unlink(missing_ok=True)


def _open_lock_file(home: Home) -> TextIO:
    """Make the state directory, private to the daemon's user, and open the lock file in it."""
    try:
        home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.state.chmod(0o700)
        return (home.state / "lock").open("w")
    except OSError as error:
        raise InvalidConfigError(
            f"Cannot keep state in {home.state}: {error.strerror}.", "Set BOXD_HOME to a directory that you own."
        ) from None
