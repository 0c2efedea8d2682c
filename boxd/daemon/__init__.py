"""Assembles the daemon and runs it until it is told to stop."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import uvloop

from boxd import __version__
from boxd.api.app import make_app
from boxd.api.services import Services
from boxd.backends.choice import choose_backend
from boxd.console import console_routes
from boxd.daemon.idle_exit import IdleExit
from boxd.daemon.listeners import Listeners
from boxd.daemon.notify import Notifier
from boxd.daemon.output import start_logging
from boxd.daemon.policy import Policy
from boxd.errors import BoxdError, ConflictError, DiskFullError, InvalidConfigError, is_disk_full
from boxd.langbot import LangBot
from boxd.langbot.shells import Shells
from boxd.model.home import Home
from boxd.policy.narrowing import may_narrow
from boxd.store import Store
from boxd.supervisor.runtime import Runtime
from boxd.tasks import Tasks

logger = logging.getLogger("boxd")

# Nearly all of them wait on the engine or the disk.
_THREADS = 64
# For stopping the processes and the sessions, once the calls have had their time.
_STOPPING_SEC = 60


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
    loop, notifier, tasks = asyncio.get_running_loop(), Notifier(), Tasks()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    draining, stopping = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, lambda: (stopping if draining.is_set() else draining).set())

    runtime = Runtime(home, store, await choose_backend(home, policy), policy)
    langbot = LangBot(runtime, Shells(runtime, home.state / "shells"))
    reload = partial(_reload, policy, runtime, langbot)
    loop.add_signal_handler(signal.SIGHUP, lambda: tasks.spawn(reload()))
    services = Services(runtime, store, home.config, reload, stopping.set)
    services.revocations.append(langbot.dismiss)
    listeners = Listeners(services, policy)
    app = make_app(services, langbot.router, *console_routes(listeners.local_url))
    retirement = IdleExit(home, runtime, reload)
    where = listeners.open(retirement.watching(app) if on_ready else app, home)

    logger.info("boxd %s is listening on %s; its policy is %s", __version__, where, home.config)
    runtime.monitor.changed("daemon_started", version=__version__, backend=runtime.backend.name)
    notifier.say(ready=1, status=f"Using {runtime.backend.name}")
    tasks.spawn(notifier.feed_the_watchdog())
    ends: list[asyncio.Task[object]] = [
        tasks.spawn(stopping.wait()),
        tasks.spawn(_drain(draining, runtime, notifier, listeners)),
    ]
    if on_ready:
        ends.append(tasks.spawn(retirement.due()))
        on_ready()
    try:
        await asyncio.wait([*ends, *listeners.serving.values()], return_when=asyncio.FIRST_COMPLETED)
    finally:
        notifier.say(stopping=1, extend_timeout_usec=_STOPPING_SEC * 10**6)
        await tasks.close()
        await services.close()
        await langbot.close()
        await listeners.close()
        await runtime.backend.close()
        runtime.monitor.changed("daemon_stopped")
        notifier.close()


async def _reload(policy: Policy, runtime: Runtime, langbot: LangBot) -> list[str]:
    old = policy()
    try:
        waiting = policy.reload()
    except BoxdError as error:
        logger.warning("The policy stays as it was. %s %s", error.message, error.hint)
        runtime.monitor.refused(error.code, error.message)
        raise
    runtime.monitor.changed("policy_reloaded")
    if old.langbot != policy().langbot:
        langbot.dismiss_all()
    if may_narrow(old, policy()):  # Otherwise a server whose project has moved since would be stopped for nothing.
        await runtime.enforce_policy()
    runtime.warm.wake(all_of_them=True)
    return waiting


async def _drain(asked: asyncio.Event, runtime: Runtime, notifier: Notifier, listeners: Listeners) -> None:
    await asked.wait()
    seconds = runtime.config().limits.shutdown_timeout_sec
    logger.info("Stopping. The calls that are running have %g s to finish", seconds)
    notifier.say(stopping=1, extend_timeout_usec=int((seconds + _STOPPING_SEC) * 10**6))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await runtime.drain()
            while any(server.has_unsent_data for server in listeners.serving):
                await asyncio.sleep(0.05)
