"""Tells whether the daemon could save an edit and start a server now."""

import asyncio
import logging
import math

from boxd import clock
from boxd.backends import Backend
from boxd.errors import BackendUnavailableError, BoxdError, DiskFullError, NotReadyError, as_boxd_error
from boxd.provision.disk_watch import DiskWatch
from boxd.store import Store
from boxd.tasks import is_done_within

logger = logging.getLogger("boxd")

# Anyone may ask, so the backend's answer is used for this long.
_BACKENDS_ANSWER_SEC = 1
_BACKEND_TIMEOUT_SEC = 10
_WHERE_TO_LOOK = "The daemon's output has the cause, and `boxd doctor` tells more."


class Readiness:
    """The check behind /readyz. It says nothing about any tenant's share, and its errors name no path."""

    def __init__(self, store: Store, backend: Backend, disk: DiskWatch) -> None:
        self._store = store
        self._backend = backend
        self._disk = disk
        self._checking = asyncio.Lock()
        self._backend_asked_at = -math.inf
        self._backend_works = False
        self._last_logged = ""

    async def require(self) -> None:
        """Raise an error that anyone may read, unless the daemon is ready."""
        # One check at a time, so that many callers cannot queue up before the saves in the store's thread.
        async with self._checking:
            await self._require_state()
            if clock.now() - self._backend_asked_at >= _BACKENDS_ANSWER_SEC:
                self._backend_works = await self._ask_backend()
                self._backend_asked_at = clock.now()
        if not self._backend_works:
            raise BackendUnavailableError("The backend cannot open sandboxes.", _WHERE_TO_LOOK)
        self._last_logged = ""

    async def _require_state(self) -> None:
        try:
            self._backend.storage.mend()
            self._disk.require_room()
            await self._store.check_writable()
        except (OSError, BoxdError) as error:
            self._log(str(error))
            if isinstance(as_boxd_error(error), DiskFullError):
                raise NotReadyError("The disk that holds boxd's state is full.", "Free some space.") from None
            raise NotReadyError("boxd's state cannot be written.", _WHERE_TO_LOOK) from None

    async def _ask_backend(self) -> bool:
        try:
            if await is_done_within(_BACKEND_TIMEOUT_SEC, self._backend.health()):
                return True
            self._log(f"The backend has not answered in {_BACKEND_TIMEOUT_SEC} s.")
        except (OSError, BoxdError) as error:
            self._log(str(error))
        return False

    def _log(self, cause: str) -> None:
        if cause != self._last_logged:
            self._last_logged = cause
            logger.warning("The daemon is not ready: %s", cause)
