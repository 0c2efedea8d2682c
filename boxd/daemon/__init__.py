"""Assembles the daemon and runs it until it is told to stop."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import uvloop

from boxd import __version__
from boxd.api.app import make_app
from boxd.api.context import Services
from boxd.api.server import WebServer, tcp_listener, unix_listener
from boxd.daemon.personal import Retirement
from boxd.errors import ConflictError, InvalidConfigError
from boxd.runtime.runtime import Runtime
from boxd.sandbox.choice import choose_backend
from boxd.spec.config import Config
from boxd.spec.home import Home
from boxd.store import Store

logger = logging.getLogger("boxd")

# Nearly all of them wait on the engine or the disk.
_THREADS = 64
_FIXED_AT_START = ("backend", "listen", "socket_group", "limits.max_message_mb", "limits.client_timeout_sec")


class _Policy:
    """The config in force."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._config = home.load_config()

    def __call__(self) -> Config:
        return self._config

    def reload(self) -> None:
        old, new = self._config, self._home.load_config()
        for key in _FIXED_AT_START:
            if attrgetter(key)(old) != attrgetter(key)(new):
                logger.warning("%s changes only when the daemon is restarted", key)
        fixed = {"max_message_mb": old.limits.max_message_mb, "client_timeout_sec": old.limits.client_timeout_sec}
        self._config = new.model_copy(
            update={"listen": old.listen, "backend": old.backend, "limits": new.limits.model_copy(update=fixed)}
        )
        logger.info("Read %s again", self._home.config)


def serve(home: Home, on_ready: Callable[[], None] | None = None) -> None:
    """With `on_ready` this is a personal daemon: it tells who started it, and exits when it is no longer wanted."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    policy = _Policy(home)
    # Sandboxes read the daemon's trees as other users. The state directory is what keeps the host's users out.
    os.umask(0o022)
    _stop_passing_on_signal_settings()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _claim(home), contextlib.closing(Store(home.state / "boxd.db")) as store:
        uvloop.run(_run(home, policy, store, on_ready))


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


async def _run(home: Home, policy: _Policy, store: Store, on_ready: Callable[[], None] | None) -> None:
    loop, stopping, config = asyncio.get_running_loop(), asyncio.Event(), policy()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)

    runtime = Runtime(home.state, store, await choose_backend(home, policy), policy)
    listeners: list[socket.socket] = [tcp_listener(config.listen)] if config.listen else []
    listeners.append(unix_listener(home.socket, config.socket_group))
    app = make_app(Services(runtime, store, home.config, policy.reload, stopping.set))
    retirement = Retirement(home, runtime, policy.reload)
    server = WebServer(retirement.watching(app) if on_ready else app, config.limits)
    serving = asyncio.create_task(server.serve(listeners))
    serving.add_done_callback(lambda _: stopping.set())
    tcp = " and on {}:{}".format(*listeners[0].getsockname()[:2]) if config.listen else ""
    logger.info("boxd %s is listening on %s%s; its policy is %s", __version__, home.socket, tcp, home.config)
    waits: list[asyncio.Task[object]] = [asyncio.create_task(stopping.wait())]
    if on_ready:
        waits.append(asyncio.create_task(retirement.due()))
        on_ready()
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
        await runtime.close()
        server.should_exit = True
        await serving
        await runtime.backend.close()
