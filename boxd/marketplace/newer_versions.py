"""Asks the registry whether the installed servers have newer versions."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from boxd.errors import BoxdError, NotFoundError
from boxd.marketplace.registry_client import RegistryClient
from boxd.marketplace.registry_records import EntryStatus, RegistryRecord
from boxd.marketplace.version_order import VersionStep, version_step
from boxd.model.origin import ServerOrigin
from boxd.registry.servers import Servers
from boxd.tasks import in_thread


@dataclass(frozen=True)
class VersionReport:
    """How one installed server stands in the registry. With an `error`, the rest may be unknown or out of date."""

    server: str
    origin: ServerOrigin
    # The latest version that is not deleted, and what it is beside the installed one.
    latest: str | None = None
    step: VersionStep = "unknown"
    # Those of the installed version.
    status: EntryStatus | None = None
    status_message: str = ""
    error: str | None = None


class NewerVersions:
    """Finds newer versions, and remembers them so that a list of the servers need not wait for the registry.

    They are kept in `file`, since a personal daemon exits when it is idle. That is only a cache, which may be lost.
    """

    def __init__(self, registry: RegistryClient, servers: Servers, file: Path) -> None:
        self._registry = registry
        self._servers = servers
        self._file = file
        # What the last check found, by the entries' names.
        self._latest: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            self._latest = msgspec.json.decode(file.read_bytes(), type=dict[str, str])

    def known_for(self, origin: ServerOrigin | None) -> str | None:
        """Return the newer version that the last check found for a server, if it found one."""
        if origin is None or origin.source != "registry":
            return None
        latest = self._latest.get(origin.name, origin.version)
        return latest if version_step(origin.version, latest) == "newer" else None

    async def check(self) -> list[VersionReport]:
        """Report on each server that was installed from the registry, in the order of their names."""
        origins = {name: spec.origin for name, spec in self._servers.saved().items()}
        reports = await asyncio.gather(
            *(self._check(name, origin) for name, origin in origins.items() if origin and origin.source == "registry")
        )
        unchecked = {report.origin.name for report in reports if report.error}
        self._latest = {name: version for name, version in self._latest.items() if name in unchecked}
        self._latest |= {report.origin.name: report.latest for report in reports if report.latest}
        with contextlib.suppress(OSError):
            await in_thread(self._file.write_bytes, msgspec.json.encode(self._latest))
        return reports

    async def _check(self, server: str, origin: ServerOrigin) -> VersionReport:
        try:
            latest = await self._registry.get(origin.name, refresh=True)
            installed: RegistryRecord | None = latest.record
            if latest.record.version != origin.version:
                installed = await self._installed_record(origin, refresh=latest.stale is None)
        except BoxdError as error:
            return VersionReport(server, origin, error=error.message)

        version = None if latest.record.status == "deleted" else latest.record.version
        return VersionReport(
            server,
            origin,
            latest=version,
            step=version_step(origin.version, version) if version else "unknown",
            status=installed.status if installed else None,
            status_message=installed.status_message if installed else "",
            error=latest.stale.reason if latest.stale else None,
        )

    async def _installed_record(self, origin: ServerOrigin, *, refresh: bool) -> RegistryRecord | None:
        """Some registries keep only the latest version."""
        try:
            return (await self._registry.get(origin.name, origin.version, refresh=refresh)).record
        except NotFoundError:
            return None
