"""The bundles that a daemon has stored, each under the SHA-256 of its archive."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import AsyncIterable, Callable, Collection
from pathlib import Path

from boxd.errors import DiskFullError, InstallFailedError, InvalidRequestError, is_disk_full
from boxd.files import sync_tree
from boxd.marketplace.bundles.download import download_error, fetch_bundle
from boxd.marketplace.bundles.manifest import read_bundle
from boxd.marketplace.entries.records import ServerEntry
from boxd.model.bundle import ARCHIVE, DIGEST, FILES
from boxd.model.config import MEGABYTE, Config
from boxd.policy.bundle_archive import too_large_error, unpack_bundle
from boxd.policy.bundles import missing_bundle_error
from boxd.registry.servers import Servers
from boxd.store.database import sync_directory
from boxd.supervisor.process_table import ProcessTable
from boxd.tasks import in_thread
from boxd.telemetry.monitor import Monitor

DOWNLOAD_TIMEOUT_SEC = 600
# A bundle is stored before its server is saved, and a person may be answering questions in between.
KEPT_UNUSED_SEC = 3600


class Bundles:
    """Stores bundles, reads their manifests, and removes those that no server has.

    A bundle is unpacked in a draft, which is then renamed. So a folder that is named by a digest is always complete.
    """

    def __init__(
        self, directory: Path, config: Callable[[], Config], servers: Servers, processes: ProcessTable, monitor: Monitor
    ) -> None:
        self._directory = directory
        self._config = config
        self._servers = servers
        self._processes = processes
        self._monitor = monitor
        # The names of the drafts that are being written.
        self._drafts: set[str] = set()
        # One bundle is unpacked at a time, and none while some are removed.
        self._changing = asyncio.Lock()

    async def add(self, content: AsyncIterable[bytes], *, size: int = 0, sha256: str | None = None) -> str:
        """Store an archive, and return its digest. One that is refused leaves nothing behind.

        `size` is the length that was announced for it. With `sha256`, any other archive is refused unopened.
        """
        max_mb = self._config().limits.max_project_mb
        if size > max_mb * MEGABYTE:
            raise too_large_error(max_mb)

        draft = self._directory / _draft_name()
        self._drafts.add(draft.name)
        try:
            await in_thread(draft.mkdir, parents=True)
            digest = await _write_archive(content, draft / ARCHIVE, max_mb)
            if sha256 and digest != sha256:
                raise InstallFailedError(
                    f"The bundle's SHA-256 is {digest}, and its entry says {sha256}.",
                    "It is not the file that was published. Tell its author. Nothing was stored.",
                )
            async with self._changing:
                await in_thread(self._keep, draft, digest, max_mb)
        except OSError as error:
            if is_disk_full(error):
                raise DiskFullError() from None
            raise
        finally:
            self._drafts.discard(draft.name)
            await in_thread(_remove, draft)

        self._monitor.record_change("bundle_stored", bundle=digest)
        return digest

    async def download(self, url: str, sha256: str | None) -> str:
        """Store the bundle at an address, unless it is stored already, and return its digest."""
        digest = (sha256 or "").lower()
        if not DIGEST.fullmatch(digest):
            raise InvalidRequestError(
                "The entry gives no valid SHA-256 for its bundle, so a download could not be checked.",
                "If you trust the bundle, download it yourself and run `boxd install FILE`.",
            )
        async with self._changing:
            if await in_thread(self._renew, digest):
                return digest

        config = self._config()
        try:
            async with (
                asyncio.timeout(DOWNLOAD_TIMEOUT_SEC),
                contextlib.aclosing(fetch_bundle(url, config, config.registry.url)) as content,
            ):
                return await self.add(content, sha256=digest)
        except TimeoutError:
            raise download_error(f"it took more than {DOWNLOAD_TIMEOUT_SEC} s") from None

    async def entry(self, digest: str) -> ServerEntry:
        """Read a stored bundle's manifest. The entry has one option, of the kind "bundle"."""
        if not DIGEST.fullmatch(digest):
            raise InvalidRequestError("That is not the digest of a bundle.", "Give its SHA-256, in lower case.")
        async with self._changing:
            if not await in_thread(self._renew, digest):
                raise missing_bundle_error(digest)
        return await in_thread(read_bundle, self._directory / digest / FILES, digest)

    async def collect(self) -> int:
        """Remove the bundles that no server has and that are not new, and return how many those were."""
        # No server is saved meanwhile, so none comes to name a bundle that is being removed.
        async with self._changing, self._servers.editing:
            # A damaged record may name any bundle, and may yet be repaired.
            if self._servers.has_damaged():
                return 0
            specs = [*self._servers.all_specs(), *(process.server.spec for process in self._processes)]
            count = await in_thread(self._remove_all_but, {spec.box.bundle for spec in specs})
        if count:
            self._monitor.record_change("bundles_removed", bundles=count)
        return count

    def _renew(self, digest: str) -> bool:
        """Tell whether a bundle is stored, and if so let it count as new again."""
        if not (self._directory / digest / FILES).is_dir():
            return False
        os.utime(self._directory / digest)
        return True

    def _keep(self, draft: Path, digest: str, max_mb: int) -> None:
        if self._renew(digest):
            # Only a backup reads the stored archive again, and this mends one that it has found damaged.
            sync_tree(draft)
            (draft / ARCHIVE).replace(self._directory / digest / ARCHIVE)
            return
        unpack_bundle(draft / ARCHIVE, draft / FILES, max_mb)
        # This refuses a bundle that could never be installed.
        read_bundle(draft / FILES, digest)

        sync_tree(draft)
        _remove(self._directory / digest)
        draft.rename(self._directory / digest)
        sync_directory(self._directory)

    def _remove_all_but(self, used: Collection[str | None]) -> int:
        count = 0
        for folder in list(self._directory.glob("*")):
            if not DIGEST.fullmatch(folder.name):
                # It is a draft, which a crash may have left.
                if folder.name not in self._drafts:
                    _remove(folder)
            elif folder.name not in used and time.time() - folder.stat().st_mtime > KEPT_UNUSED_SEC:
                # Half a bundle must never stand under its digest.
                _remove(folder.rename(self._directory / _draft_name()))
                count += 1
        return count


def _remove(folder: Path) -> None:
    # What cannot be removed now is tried again by the next `collect`.
    shutil.rmtree(folder, ignore_errors=True)


def _draft_name() -> str:
    return f"draft-{uuid.uuid4().hex}"


async def _write_archive(content: AsyncIterable[bytes], path: Path, max_mb: int) -> str:
    """Write a stream to a new file, and return its SHA-256."""
    digest = hashlib.sha256()
    size = 0
    with await in_thread(lambda: path.open("xb")) as file:
        async for piece in content:
            size += len(piece)
            if size > max_mb * MEGABYTE:
                raise too_large_error(max_mb)
            digest.update(piece)
            await in_thread(file.write, piece)
    return digest.hexdigest()
