"""A daemon's life on its event loop: listening, reloading, draining and stopping."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from pathlib import Path

from boxd import __version__
from boxd.api.app import make_app
from boxd.backup.swapping import is_decided
from boxd.console import console_routes
from boxd.daemon.config_in_force import ConfigInForce
from boxd.daemon.full_collections import collect_when_quiet
from boxd.daemon.idle_exit import IdleExit
from boxd.daemon.listeners import Listeners
from boxd.daemon.notify import Notifier
from boxd.daemon.search_path import drop_mount_roots_from_path
from boxd.daemon.wiring import Parts
from boxd.errors import BoxdError, ConflictError
from boxd.model.home import Home
from boxd.registry.changes import ConfigReloaded
from boxd.tasks import Tasks, first_of, is_done_within

logger = logging.getLogger("boxd")

# For stopping the processes and the sessions, once the calls have had their time.
_STOPPING_SEC = 60
# A socket does not tell when its buffer has emptied, so a drain looks this often.
_UNSENT_DATA_LOOK_SEC = 0.05
_MICROSECONDS = 10**6


class StopSignals:
    """The requests to stop. SIGTERM asks for a drain. SIGINT, or a second SIGTERM, stops the daemon at once."""

    def __init__(self) -> None:
        self.drain = asyncio.Event()
        self.stop = asyncio.Event()
        self.restore = asyncio.Event()

    @property
    def is_only_for_a_restore(self) -> bool:
        """Whether the daemon is to start again once it has stopped."""
        return self.restore.is_set() and not self.stop.is_set() and not self.drain.is_set()

    def install(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self.stop.set)
        loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self) -> None:
        if self.drain.is_set():
            self.stop.set()
        self.drain.set()


class RunningDaemon:
    """The daemon's parts behind their sockets. It is also the `DaemonControls` of the API."""

    def __init__(
        self, home: Home, config: ConfigInForce, parts: Parts, notifier: Notifier, signals: StopSignals
    ) -> None:
        self._home = home
        self._config = config
        self._parts = parts
        self._notifier = notifier
        self._signals = signals
        self._monitor = parts.services.monitor
        self._listeners = Listeners(parts.services.sign_ins, config)
        self._tasks = Tasks()

    @property
    def config_file(self) -> Path:
        return self._home.config

    @property
    def url(self) -> str | None:
        return self._listeners.url

    async def run(self, on_ready: Callable[[], None] | None) -> None:
        """Serve until it is time to stop, and then stop everything. With `on_ready` it is a personal daemon."""
        parts = self._parts
        backend = parts.services.choice.backend
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: self._tasks.spawn(self.reload()))
        parts.start()

        app = make_app(parts.services, self, parts.langbot.router, *console_routes(self._listeners.local_url))
        idle_exit = IdleExit(self._home, parts, self.reload) if on_ready else None
        addresses = self._listeners.open(idle_exit.watch_requests(app) if idle_exit else app, self._home)

        # A full collection holds the loop while it visits every object. Most are modules and records, which stay.
        gc.freeze()

        for record in parts.store.damaged():
            error = record.error()
            logger.warning("%s %s", error.message, error.hint)
        logger.info("boxd %s is listening on %s; its policy is %s", __version__, addresses, self._home.config)
        self._monitor.record_change("daemon_started", version=__version__, backend=backend.name)
        self._notifier.send(ready=1, status=f"Using {backend.name}")
        self._tasks.spawn(self._notifier.feed_the_watchdog())
        self._tasks.spawn(collect_when_quiet())
        if on_ready:
            on_ready()

        reasons_to_stop = [self._until_told_to_stop(), self._until_drained(), self._listeners.until_one_ends()]
        reasons_to_stop.append(self._until_told_to_restore())
        if idle_exit:
            reasons_to_stop.append(idle_exit.wait_until_due())
        try:
            await first_of(*reasons_to_stop)
        finally:
            if not self._signals.is_only_for_a_restore:
                self._notifier.send(stopping=1, extend_timeout_usec=_STOPPING_SEC * _MICROSECONDS)
            await self._tasks.close()
            await parts.close()
            await self._listeners.close()
            await backend.aclose()
            self._monitor.record_change("daemon_stopped")
            gc.unfreeze()

    def local_url(self) -> str:
        return self._listeners.local_url()

    async def reload(self) -> list[str]:
        old = self._config()
        try:
            waiting_keys = self._config.reload()
        except BoxdError as error:
            logger.warning("The policy stays as it was. %s %s", error.message, error.hint)
            self._monitor.record_refusal(error.code, error.message)
            raise
        drop_mount_roots_from_path(self._config().allowed_mount_roots)
        self._monitor.record_change("policy_reloaded")
        await self._parts.changes.publish(ConfigReloaded(old, self._config())).wait()
        return waiting_keys

    def shut_down(self) -> None:
        self._signals.stop.set()

    def take_up_restore(self) -> None:
        if not is_decided(self._home.state):
            raise ConflictError(
                "No backup is ready to be restored.", "Run `boxd restore FILE` on the daemon's machine."
            )
        self._monitor.record_change("restore_asked")
        self._signals.restore.set()

    async def _until_told_to_restore(self) -> None:
        await self._signals.restore.wait()

    async def _until_told_to_stop(self) -> None:
        await self._signals.stop.wait()

    async def _until_drained(self) -> None:
        await self._signals.drain.wait()
        seconds = self._config().limits.shutdown_timeout_sec
        logger.info("Stopping. The calls that are running have %g s to finish", seconds)
        self._notifier.send(stopping=1, extend_timeout_usec=int((seconds + _STOPPING_SEC) * _MICROSECONDS))
        await is_done_within(seconds, self._drain())

    async def _drain(self) -> None:
        await self._parts.drain()
        while self._listeners.has_unsent_data:
            await asyncio.sleep(_UNSENT_DATA_LOOK_SEC)
