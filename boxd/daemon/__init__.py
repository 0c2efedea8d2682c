"""The daemon as an operating-system process: it takes its home, makes its parts, and serves until it is told to stop.

`serve` is the entry point. wiring.py makes the parts, running.py runs them behind the sockets of listeners.py, and
reconciler.py acts on each change. config_in_force.py holds the config, output.py sets up the log, search_path.py keeps
servers' files off the PATH, notify.py reports to systemd, and idle_exit.py ends a personal daemon.
"""

import asyncio
import contextlib
import functools
import os
import resource
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvloop

from boxd.backends.registry import choose_backend
from boxd.backup.swapping import finish_restore
from boxd.daemon.config_in_force import ConfigInForce
from boxd.daemon.notify import Notifier
from boxd.daemon.output import start_logging
from boxd.daemon.running import RunningDaemon, StopSignals
from boxd.daemon.search_path import drop_mount_roots_from_path
from boxd.daemon.wiring import wire
from boxd.errors import DiskFullError, is_disk_full
from boxd.files import give_up_spare_room
from boxd.model.home import Home
from boxd.store import Store
from boxd.store.database import DATABASE_NAME
from boxd.store.home_lock import HomeLock
from boxd.tasks import MAX_THREADS

_SIGNALS_NOT_TO_IGNORE = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)

# After each system call, the event loop waits up to this long for a busy thread to let go of Python's interpreter.
# At the default of 5 ms, a pass with twenty calls would hold every client for a tenth of a second.
_THREAD_SWITCH_SEC = 0.0005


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
    if on_ready:
        # After a restore it listens a second time, and by then nobody waits to hear of that.
        on_ready = functools.cache(on_ready)

    # Only a daemon that has started can be told to free a full disk.
    give_up_spare_room(home.state)
    try:
        with HomeLock(home) as lock, contextlib.closing(Notifier()) as notifier:
            # A restore changes all that the parts remember, so they are stopped and made anew. The process stays.
            is_restoring = True
            while is_restoring:
                lock.take()
                has_restored = finish_restore(home.state)
                with contextlib.closing(Store(home.state / DATABASE_NAME, lock.take)) as store:
                    is_restoring = uvloop.run(_run(home, config, store, notifier, on_ready, has_restored=has_restored))
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError() from None
        raise


async def _run(
    home: Home,
    config: ConfigInForce,
    store: Store,
    notifier: Notifier,
    on_ready: Callable[[], None] | None,
    *,
    has_restored: bool,
) -> bool:
    """Serve until it is time to stop, and tell whether that is only for a restore."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    sys.setswitchinterval(_THREAD_SWITCH_SEC)
    signals = StopSignals()
    signals.install()

    choice = await choose_backend(home, config)
    parts = wire(home, store, choice, config)
    if has_restored:
        parts.services.monitor.record_change("backup_restored")
    await RunningDaemon(home, config, parts, notifier, signals).run(on_ready)
    return signals.is_only_for_a_restore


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
